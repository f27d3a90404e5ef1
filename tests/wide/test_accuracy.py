"""Float32 results where rounding adds up: long sums, large scores, tanh and extreme magnitudes."""

import numpy as np
import pytest

from backward import gradients
from checking import check, normal
from forward.operands import Heads
from model_like import ModelLike

LENGTHS = [4096, pytest.param(131072, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("keys", LENGTHS)
def test_a_mean_in_v_survives_a_long_row(arch, rng, keys):
    """Summed in the tensor cores alone, it would lose 4e-5 over 4,096 keys."""
    q, k, v, *starts = Heads(dim=32, dtype="float32").packed(rng, [4], [keys])
    check("attention_varlen", q, k, v + 3, *starts, num_splits=1)


@pytest.mark.parametrize("queries", [2048, pytest.param(65536, marks=pytest.mark.gpu)])
def test_a_mean_in_grad_out_survives_many_queries(arch, rng, queries):
    q, k, v = Heads(dim=32, dtype="float32").batched(rng, queries, 9)
    gradients.check(q, k, v, grad_out=normal(rng, q.shape, "float32") + 3)


@pytest.mark.parametrize("dim", [64, 256])
def test_peaked_scores_with_outliers(arch, rng, dim):
    shape = Heads(dim=dim, dtype="float32", data=ModelLike(sink=6, spread=4, outliers=8))
    operands = shape.batched(rng, 40, 100)
    check("attention", *operands, causal=True)
    gradients.check(*operands, causal=True)


@pytest.mark.parametrize("softcap", [2.0, 50.0, 1e4])
def test_the_softcap_keeps_all_its_bits(arch, rng, softcap):
    operands = Heads(dtype="float32", data=ModelLike(spread=3)).batched(rng, 30, 70)
    check("attention", *operands, softcap=softcap)
    gradients.check(*operands, softcap=softcap)


@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
def test_the_whole_range_of_float32(arch, rng, factor):
    q, k, v = Heads(dtype="float32").batched(rng, 20, 50)
    operands = (q * np.float32(factor), k / np.float32(factor), v * np.float32(factor))
    check("attention", *operands)
    gradients.check(*operands)
