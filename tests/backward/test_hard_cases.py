"""Inputs that have broken other libraries' backward passes."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import aot_attention
from aot_attention._launch import driver as _driver
from checking import assert_same_bits, ints, normal, offsets
from device_views import stepped, transposed
from forward.operands import Heads

from .gradients import Case, check


def test_causal_sequences_of_one_key(arch, rng):
    gradients = check(*Heads().packed(rng, [76, 34, 146], [1, 1, 1]), causal=True).gradients
    assert not gradients.q[:75].any()


def test_keys_of_a_sequence_with_no_queries_get_zeros(arch, rng):
    gradients = check(*Heads(2, 1).packed(rng, [20, 0, 9], [30, 140, 0])).gradients
    assert not gradients.k[30:].any()
    assert not gradients.v[30:].any()
    assert not gradients.q[20:].any()


def test_rows_outside_every_sequence_get_zeros(arch, rng):
    q, k, v, _, _ = Heads(2, 2).packed(rng, [246], [246])
    starts, outside = 3 + offsets(100, 141), [0, 1, 2, 244, 245]
    grad_out, grad_lse = normal(rng, q.shape, q.dtype), normal(rng, (2, 246), "float32")
    for array in (q, k, v, grad_out):
        array[outside] = np.nan
    options = {"grad_out": grad_out, "grad_lse": grad_lse, "sinks": normal(rng, 2, "float32")}
    for gradient in check(q, k, v, starts, starts, causal=True, **options).gradients[:3]:
        assert not gradient[outside].any()


@pytest.mark.parametrize(
    ("dim", "value_dim", "softcap"),
    [(64, 64, None), (96, 96, None), (192, 128, None), (256, 256, None), (256, 256, 9.0)],
)
def test_packed_sequences_end_anywhere_in_a_band(arch, rng, dim, value_dim, softcap):
    """Two tiles add to the short bands, and the rows of the next sequence follow with no gap."""
    operands = Heads(1, 1, dim, value_dim).packed(rng, [7, 16, 83, 41], [130, 3, 129, 20])
    check(*operands, softcap=softcap)


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("dim", "value_dim"), [(24, 24), (72, 72), (184, 128), (200, 200)])
def test_one_tile_of_keys_writes_every_row_of_grad_q(arch, rng, dim, value_dim):
    """The rows that are not in use, or that see no key, get zeros beside those that it writes."""
    operands = Heads(1, 1, dim, value_dim).batched(rng, 200, 50, 2)
    gradients = check(*operands, causal=True, seqused_q=ints(197, 21)).gradients
    assert not gradients.q[0, :147].any()
    assert not gradients.q[1, 21:].any()


def test_nan_stays_in_its_own_sequence(arch, rng):
    q, k, v, *starts = Heads().packed(rng, [40, 30, 50], [50, 20, 60])
    grad_out = normal(rng, q.shape, q.dtype)
    clean = Case(q, k, v, *starts, grad_out=grad_out, deterministic=True).run().gradients
    q[40:70] = grad_out[40:70] = k[50:70] = v[50:70] = np.nan
    dirty = Case(q, k, v, *starts, grad_out=grad_out, deterministic=True).run().gradients
    for before, after, start in zip(clean[:3], dirty[:3], (40, 50, 50), strict=True):
        assert_same_bits(*(np.delete(x, slice(start, 70), axis=0) for x in (after, before)))


@pytest.mark.parametrize("starts", [(0, 400, 100, 300), (-9, 2**31 - 1, -(2**31), 150)])
def test_wrong_offsets_stay_inside_the_arrays_and_end(arch, rng, starts):
    """The results are unspecified. `run` checks the guards around every array that is written."""
    q, k, v, *right = Heads().packed(rng, [100, 100, 100], [100, 100, 100])
    case = Case(q, k, v, *right, deterministic=True)
    case.args = (*case.args[:6], ints(*starts), ints(*starts))
    assert case.run().gradients.q.shape == q.shape


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"),
    [(0, 5, 5, 2), (2, 0, 5, 2), (2, 5, 0, 2), (2, 5, 5, 0)],
)
def test_empty_arrays(arch, rng, batch, queries, keys, heads):
    operands = Heads(heads, heads).batched(rng, queries, keys, batch)
    extras = {"bias": normal(rng, (1, 1), "float32"), "sinks": normal(rng, heads, "float32")}
    for gradient in check(*operands, **extras).gradients:
        assert not gradient.any()


def test_packed_rows_with_no_sequences(arch, rng):
    q, k, v, _, _ = Heads().packed(rng, [20], [20])
    assert not any(x.any() for x in check(q, k, v, ints(0), ints(0)).gradients[:3])


def test_rows_before_the_first_key(arch, rng):
    gradients = check(*Heads().batched(rng, 300, 130), causal=True).gradients
    assert not gradients.q[0, :170].any()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_huge_score_keeps_its_weight_of_one(arch, rng, sign, dim):
    q = np.full((1, 1, 1, dim), 133120, "bfloat16")
    case = Case(q, (sign * q).astype(q.dtype), normal(rng, q.shape, q.dtype), scale=0.125)
    gradients = case.run().gradients
    assert_same_bits(gradients.v, case.args[0])
    assert all(np.isfinite(x.astype(np.float32)).all() for x in gradients[:3])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_most_negative_finite_bias(arch, rng, dtype):
    bias = np.zeros((1, 1, 1, 200), dtype)
    bias[..., :128] = ml_dtypes.finfo(dtype).min
    assert not check(*Heads().batched(rng, 20, 200), bias=bias).gradients.v[0, :128].any()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 70, 40), (3, 1, 1, 40), (70, 40), (2, 70, 1), ()])
def test_a_bias_gradient_is_summed_over_broadcast_axes(arch, rng, shape, deterministic):
    operands, bias = Heads(2, 1, 128).batched(rng, 70, 40, 3), normal(rng, shape or 1, "float32")
    grad_lse = normal(rng, (3, 2, 70), "float32")  # or a bias of whole rows would get zeros
    check(*operands, bias=bias.reshape(shape), grad_lse=grad_lse, deterministic=deterministic)


def test_a_bias_with_no_gradient_needs_no_sums(arch, rng):
    operands, bias = Heads().batched(rng, 70, 2000), normal(rng, (70, 2000), "bfloat16")
    result = check(*operands, bias=bias, return_grad_bias=False)
    assert result.gradients.bias is None
    assert result.plan.workspace_bytes < bias.nbytes


@pytest.mark.parametrize(
    "layout",
    [transposed, stepped, lambda x: np.broadcast_to(x[:1, :1, :1, :1], x.shape)],
    ids=["transposed", "stepped", "all strides 0"],
)
def test_layouts_of_the_output_gradient(arch, rng, layout):
    q, k, v = Heads(2, 2).batched(rng, 40, 50, 2)
    check(q, k, v, grad_out=layout(normal(rng, q.shape, q.dtype)))


def test_keys_broadcast_over_heads_and_batch(arch, rng):
    q, k, v = Heads(2, 2).batched(rng, 40, 50, 2)
    check(q, *(np.broadcast_to(x[:1, :, :1], x.shape) for x in (k, v)))


@pytest.mark.parametrize("arch", ["sm_86"], indirect=True)
@pytest.mark.parametrize("dim", [64, 72, 136, 256])
def test_every_head_dim_fits_99_kib(arch, rng, dim):
    result = check(*Heads(dim=dim).batched(rng, 70, 140), causal=True)
    assert result.main_kernel.shared_bytes <= 99 * 1024


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("keys", [380, 500])
def test_head_sets_take_turns_in_runs_of_tiles(arch, rng, keys, deterministic):
    """Groups of two heads come in runs of three tiles, of which the last may be short."""
    operands = Heads(6, 3).batched(rng, 150, keys)
    with _driver.override(multiprocessors=4):
        result = check(*operands, causal=True, deterministic=deterministic)
    assert not any(name.startswith("backward_total") for name in result.plan.kernels)


@pytest.mark.parametrize(("length", "is_split"), [(1024, False), (8192, True)])
def test_a_wave_of_causal_tiles_is_split_only_if_they_are_long(arch, length, is_split):
    def array(*shape, dtype="bfloat16"):
        return SimpleNamespace(shape=(8192 // length, *shape), dtype=dtype)

    q, k, lse = array(length, 9, 64), array(length, 3, 64), array(9, length, dtype="float32")
    with _driver.override(multiprocessors=132):
        function = aot_attention.attention_backward
        plan = aot_attention.explain(function, q, q, k, k, q, lse, causal=True, device=0)
    assert any(name.startswith("backward_total") for name in plan.kernels) == is_split


def test_a_group_is_split_only_when_tiles_are_few(arch, rng):
    operands = Heads(4, 1).batched(rng, 40, 140)
    for multiprocessors, totals in ((1, 0), (2, 2), (100, 2)):
        with _driver.override(multiprocessors=multiprocessors):
            kernels = check(*operands).plan.kernels
        assert sum(name.startswith("backward_total") for name in kernels) == totals
