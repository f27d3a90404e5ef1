import numpy as np
import pytest

import aot_attention
from aot_attention import InvalidArgument, Unsupported, reference
from checking import FP8, assert_same_bits, guarded, ints, normal, offsets, upload
from device_views import stepped

DIMS = (24, 13)


def operands(rng, tokens, pages, dtype="bfloat16", cache_dtype="bfloat16"):
    new = [normal(rng, (tokens, 2, dim), dtype) for dim in DIMS]
    return *new, *(guarded((*pages, 2, dim), cache_dtype) for dim in DIMS)


def check(*arrays, **scales):
    """Returns the slots that were written."""
    given = [upload(array) for array in arrays]
    returned = aot_attention.store_kv(*given, **{n: upload(x) for n, x in scales.items()})
    assert returned[0] is given[2]
    assert returned[1] is given[3]
    for cache, values in zip(returned, reference.store_kv(*arrays, **scales), strict=True):
        actual = cache.numpy().astype(np.float32)
        np.testing.assert_array_equal(actual, values.astype(cache.dtype).astype(np.float32))
    return np.flatnonzero(~np.isnan(actual).all(axis=(2, 3))).tolist()


@pytest.mark.parametrize("slot_dtype", ["int32", "int64"])
@pytest.mark.parametrize("pages", [(48, 1), (16, 3), (3, 16)])
def test_slots_outside_the_cache_are_skipped(arch, rng, slot_dtype, pages):
    slots = np.array([47, -1, 0, 48, 17, -(2**31), 2**31 - 1, 16], slot_dtype)
    assert check(*operands(rng, 8, pages), stepped(slots, 0, -2)) == [0, 16, 17, 47]


def test_every_bit_of_an_int64_slot_counts(arch, rng):
    slots = np.array([2**32 + 1, 2 - 2**32, 3 - 2**63, 2**31, 5], np.int64)
    assert check(*operands(rng, 5, (2, 4)), slots) == [5]


@pytest.mark.parametrize("slots", [(), (6, 2)])
def test_tokens_past_the_slots_are_padding(arch, rng, slots):
    assert check(*operands(rng, 5, (2, 4)), ints(*slots), k_scale=2.0) == sorted(slots)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("scale", [0.003, np.float32([0.02]), np.float32([0.001, 0.5])])
def test_fp8_with_scales(arch, rng, dtype, scale):
    arrays = operands(rng, 3, (2, 4), dtype, FP8)
    assert check(*arrays, ints(7, 0, 3), k_scale=scale, v_scale=0.1) == [0, 3, 7]


def test_it_stores_what_append_kv_does(arch, rng):
    k, v, *caches = (upload(x) for x in operands(rng, 5, (4, 3), cache_dtype=FP8))
    others = [upload(x) for x in operands(rng, 5, (4, 3), cache_dtype=FP8)[2:]]
    places = {"cache_seqlens": ints(2, 1), "cu_seqlens": offsets(3, 2)}
    places["page_table"] = ints(3, 0, 1, 2).reshape(2, 2)
    aot_attention.append_kv(k, v, *caches, **{n: upload(x) for n, x in places.items()}, k_scale=0.1)
    aot_attention.store_kv(k, v, *others, upload(ints(11, 0, 1, 4, 5)), k_scale=0.1)
    for appended, stored in zip(caches, others, strict=True):
        assert_same_bits(stored.numpy(), appended.numpy())


@pytest.mark.parametrize("dtypes", [(FP8, "bfloat16"), ("bfloat16", FP8)])
def test_only_one_cache_may_be_fp8(arch, rng, dtypes):
    k, v, *_ = operands(rng, 3, (2, 4))
    caches = [guarded((2, 4, 2, dim), dtype) for dim, dtype in zip(DIMS, dtypes, strict=True)]
    assert check(k, v, *caches, ints(7, 0, 3), k_scale=0.25) == [0, 3, 7]


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 512), ("float16", 128)])
def test_a_scale_for_each_128_values(arch, rng, dtype, dim):
    k, v = normal(rng, (9, 2, dim), dtype), normal(rng, (9, 2, 64), dtype)
    k[..., -128:] *= np.exp2(rng.integers(-14, 12, (9, 2, 1))).astype(dtype)
    k[:6, 0, :128] = 0
    k[1:6, 0, 77] = [448, 450, -896, np.inf, np.nan]
    caches = guarded((3, 4, 2, dim), FP8), guarded((3, 4, 2, 64), dtype)
    arrays = k, v, *caches, ints(3, 0, 11, 4, 7, 8, -1, 12, 1)
    scales = guarded((3, 4, 2, dim // 128), "float32")
    actual = aot_attention.store_kv(*map(upload, arrays), k_scale_cache=upload(scales))
    for cache, values in zip(
        actual, reference.store_kv(*arrays, k_scale_cache=scales), strict=True
    ):
        np.testing.assert_array_equal(cache.numpy().astype(np.float64), values)
    assert actual[2].numpy().reshape(12, 2, -1)[[0, 11, 4], 0, 0].tolist() == [1, 2, 2]


def zeros(*shape, dtype="bfloat16"):
    return np.broadcast_to(np.zeros((), dtype), shape)


HUGE = {f"{name}_cache": zeros(2**16, 2**15, 2, dim) for name, dim in zip("kv", DIMS, strict=True)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": zeros(1, 3, 2, 24)}, InvalidArgument, r"k must have shape \(tokens, kv_heads"),
        ({"v": zeros(4, 2, 13)}, InvalidArgument, "may differ only in their last axis"),
        ({"k_cache": zeros(8, 2, 24)}, InvalidArgument, r"k_cache must have shape \(pages"),
        ({"slots": None}, InvalidArgument, "slots must be an array"),
        ({"slots": ints(0, 1, 2, 3)}, InvalidArgument, "slots has 4 entries, but k has only 3"),
        ({"slots": zeros(3, dtype="u4")}, InvalidArgument, "slots must be int32 or int64"),
        ({"k_scale": zeros(3, dtype="f4")}, InvalidArgument, "k_scale .* does not broadcast"),
        ({"v_scale": 0.0}, InvalidArgument, "v_scale is 0.0, but store_kv divides by it"),
        ({"k_scale_cache": zeros(2, 4, 2, 1, dtype="f4")}, InvalidArgument, "a multiple of 128"),
        ({"k_scale_cache": zeros(1, dtype="f4"), "k_scale": 2.0}, InvalidArgument, "out k_scale"),
        (HUGE, Unsupported, r"k_cache has 2147483648 slots; it must have under 2\^31"),
    ],
)
def test_bad_input(changes, error, message):
    given = {"k": zeros(3, 2, 24), "v": zeros(3, 2, 13), "slots": ints(0, 1, 2)}
    given |= {"k_cache": zeros(2, 4, 2, 24), "v_cache": zeros(2, 4, 2, 13)}
    with pytest.raises(error, match=message):
        aot_attention.explain(aot_attention.store_kv, **given | changes, device="sm_90")
