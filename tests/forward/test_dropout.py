"""Dropout in the forward kernels. The reference drops the same weights, so it judges them."""

import numpy as np
import pytest

from aot_attention.reference._dropout import keep_factors
from checking import check, normal

from .operands import Heads

SEED = 0xFEDCBA9876543210


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (101, None)}], ids=str)
def test_dropout(arch, rng, dim, options):
    operands = Heads(3, 1, dim).batched(rng, 70, 290, 2)
    check("attention", *operands, dropout=0.25, seed=SEED, **options)


@pytest.mark.parametrize("rate", [0.001, 0.5, 0.99])
def test_exactly_the_references_weights_are_dropped(arch, rng, rate):
    """With equal scores and one-hot values, a column of the output is one key's weight."""
    q, k, v = Heads(2, 1, 256).batched(rng, 140, 256)
    v[0, :, 0] = np.eye(256)
    out = check("attention", np.zeros_like(q), k, v, dropout=rate, seed=SEED).out
    factors = keep_factors(rate, SEED, 0, slice(0, 2), slice(0, 140), slice(0, 256))
    assert np.array_equal(out[0].swapaxes(0, 1) != 0, factors != 0)


@pytest.mark.parametrize("page_size", [None, 32, 5])
def test_packed_sequences(arch, rng, page_size):
    lengths, options = ((5, 0, 140), (300, 20, 150)), {"window": (77, 0)}
    if page_size:
        operands, options["page_table"] = Heads(2).paged(rng, *lengths, page_size)
    else:
        operands = Heads(2).packed(rng, *lengths)
    check("attention_varlen", *operands, dropout=0.1, seed=3, **options)


def test_a_seed_in_an_array_is_the_same_seed(arch, rng):
    operands, words = Heads().batched(rng, 30, 140), np.array([SEED], np.uint64).view(np.uint32)
    first, second = (check("attention", *operands, dropout=0.5, seed=s).out for s in (SEED, words))
    assert first.tobytes() == second.tobytes()


def test_the_lse_is_that_without_dropout(arch, rng):
    operands, bias = Heads().batched(rng, 30, 300), normal(rng, (30, 300), "float32")
    dropped = check("attention", *operands, bias=bias, dropout=0.5, seed=1).lse
    np.testing.assert_allclose(dropped, check("attention", *operands, bias=bias).lse, rtol=1e-6)


def test_a_block_that_is_exponentiated_again_is_dropped_again(arch, rng):
    """The first keys, which are taken last, score far above the others."""
    q, k, v = Heads().batched(rng, 30, 300)
    k[:, :40] *= 8
    check("attention", q, k, v, dropout=0.5, seed=1)
