import copy
from functools import partial

import numpy as np
import pytest

import aot_attention
from aot_attention import InvalidArgument, Unsupported, reference
from checking import FP8, HUGE_PAGE, guarded, ints, normal, offsets, upload
from device_views import padded, shifted, stepped, transposed

INT32_MAX = 2**31 - 1


def tokens(shape, dims=(16, 24), dtype="float16"):
    rng = np.random.default_rng(0)
    return [normal(rng, (*shape, dim), dtype) for dim in dims]


def caches(shape, dims=(16, 24), dtype="float16"):
    return [guarded((*shape, dim), dtype) for dim in dims]


def check(k, v, k_cache, v_cache, **options):
    """Returns how many of the cache's rows, of all heads, were written."""
    arrays = [upload(array) for array in (k, v, k_cache, v_cache)]
    returned = aot_attention.append_kv(*arrays, **{n: upload(x) for n, x in options.items()})
    assert returned[0] is arrays[2]
    assert returned[1] is arrays[3]
    expected = reference.append_kv(k, v, k_cache, v_cache, **options)
    for cache, values in zip(returned, expected, strict=True):
        actual = cache.numpy().astype(np.float32)
        np.testing.assert_array_equal(actual, values.astype(cache.dtype).astype(np.float32))
    return int((~np.isnan(actual)).any(axis=(2, 3)).sum())


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        ("float16", "float16"),
        ("bfloat16", "bfloat16"),
        ("float16", FP8),
        ("bfloat16", FP8),
        (FP8, FP8),
    ],
)
@pytest.mark.parametrize("dims", [(64, 40), (13, 1)])
def test_contiguous_cache(arch, dtype, cache_dtype, dims):
    new, old = tokens((3, 2, 3), dims, dtype), caches((3, 7, 3), dims, cache_dtype)
    assert check(*new, *old, cache_seqlens=ints(0, 5, 2)) == 6


@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("packed", [False, True])
def test_paged_cache(arch, page_size, packed):
    pages = -(-19 // page_size)
    table = np.random.default_rng(1).permutation(4 * pages).astype("int32").reshape(4, pages)
    new = tokens((12, 2) if packed else (4, 3, 2))
    options = {"cache_seqlens": ints(14, 3, 0, 16), "page_table": table}
    options["cu_seqlens"] = offsets(5, 0, 6, 1) if packed else None
    assert check(*new, *caches((4 * pages, page_size, 2)), **options) == 12


def test_packed_rows_outside_every_sequence_are_not_written(arch):
    options = {"cache_seqlens": ints(1, 2, 0), "cu_seqlens": ints(2, 3, 3, 7)}
    assert check(*tokens((9, 1)), *caches((3, 8, 1)), **options) == 5
    options["cu_seqlens"] = ints(-5, 3, 3, INT32_MAX)
    assert check(*tokens((9, 1)), *caches((3, 8, 1)), **options) == 9


def test_disordered_offsets_stay_inside_the_caches(arch):
    arrays = [upload(array) for array in (*tokens((9, 1)), *caches((4, 2, 1)))]
    bounds = upload(ints(7, -INT32_MAX, INT32_MAX, 4, 2))
    aot_attention.append_kv(*arrays, cache_seqlens=upload(ints(0, 1, 0, 1)), cu_seqlens=bounds)
    written = arrays[2].numpy()  # checks the guards
    assert np.isin(written[~np.isnan(written)], arrays[0].numpy()).all()


def test_a_cache_may_have_rows_to_spare(arch):
    assert check(*tokens((2, 1, 1)), *caches((5, 4, 1)), cache_seqlens=ints(3, 0)) == 2


def test_cache_batch_idx(arch):
    options = {"cache_seqlens": ints(1, 0, 2, 0), "cache_batch_idx": ints(4, -1, 0, 5)}
    assert check(*tokens((4, 2, 1)), *caches((5, 4, 1)), **options) == 4
    table = np.arange(10, dtype="int32")[::-1].reshape(5, 2)
    assert check(*tokens((4, 2, 1)), *caches((10, 2, 1)), page_table=table, **options) == 4


def test_writes_past_the_capacity_are_dropped(arch):
    lengths = ints(4, 3, -2, INT32_MAX, -INT32_MAX - 1)
    assert check(*tokens((5, 3, 2)), *caches((5, 4, 2)), cache_seqlens=lengths) == 2
    table = np.arange(10, dtype="int32").reshape(5, 2)
    old = caches((10, 2, 2))
    assert check(*tokens((5, 3, 2)), *old, cache_seqlens=lengths, page_table=table) == 2


def test_writes_through_bad_pages_are_dropped(arch):
    table = np.array([[2, -1], [HUGE_PAGE, 0], [3, 1]], "int32")
    old = caches((3, 2, 1))
    assert check(*tokens((3, 2, 1)), *old, cache_seqlens=ints(1, 1, 1), page_table=table) == 3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_to_fp8(arch, dtype):
    """Each FP8 value, each tie, the neighbours of both, and what lies out of range."""
    exact = np.arange(0x7F, dtype="uint8").view(FP8).astype("float32")
    beyond = [464, 480, 6e4, 1e-7]
    bits = (
        np.concatenate([exact[1:], (exact[1:] + exact[:-1]) / 2, beyond]).astype(dtype).view("u2")
    )
    values = np.concatenate([bits - 1, bits, bits + 1]).view(dtype)
    k = np.append(values, np.array([0, np.inf, np.nan], dtype)).reshape(1, 1, 1, -1)
    old = [np.ones(k.shape, FP8), np.ones(k.shape, FP8)]
    check(k, -k, *old, cache_seqlens=ints(0))


@pytest.mark.parametrize("cache_dtype", [FP8, "bfloat16"])
def test_scales(arch, cache_dtype):
    new, old = tokens((5, 2), dtype="bfloat16"), caches((3, 4, 2), dtype=cache_dtype)
    scales = np.array([[0.003, 0.1], [7, -0.5], [1, 0.37]], "float32")
    options = {"cache_seqlens": ints(0, 1, 2), "cu_seqlens": offsets(2, 1, 2)}
    for k_scale, v_scale in [
        (0.1, 3.0),
        (0.7, 0.001),
        (-0.7, -2),
        (scales, None),
        (2.0, scales[0]),
        (scales[:, :1], transposed(scales, 0, 1)),
    ]:
        check(*new, *old, k_scale=k_scale, v_scale=v_scale, **options)


@pytest.mark.parametrize("cache_dtype", ["float16", FP8])
@pytest.mark.parametrize(
    "layout",
    [shifted, stepped, padded, lambda x: stepped(x, 0, -1), lambda x: transposed(x, 0, -1)],
)
def test_any_layout(arch, cache_dtype, layout):
    arrays = map(layout, [*tokens((2, 2, 2)), *caches((4, 2, 2), dtype=cache_dtype)])
    table = layout(np.array([[3, 0], [1, 2]], "int32"))
    assert check(*arrays, cache_seqlens=layout(ints(1, 2)), page_table=table) == 4


def columns(array, start, end):
    """A slice of a device array's last axis."""
    view = copy.copy(array)
    view.shape = (*array.shape[:-1], end - start)
    view._address += start * array.dtype.itemsize
    return view


def test_latent_and_rope_caches_in_one_array(arch):
    latent, rope = tokens((2, 1, 1), (512, 64), "bfloat16")
    storage = upload(guarded((3, 4, 1, 576), "bfloat16"))
    first, second = columns(storage, 0, 512), columns(storage, 512, 576)
    options = {"cache_seqlens": upload(ints(3, 1)), "page_table": upload(ints(2, 0)[:, None])}
    aot_attention.append_kv(upload(latent), upload(rope), first, second, **options)
    expected = np.full(storage.shape, np.nan, "float32")
    expected[[2, 0], [3, 1]] = np.concatenate([latent, rope], axis=-1)[:, 0]
    np.testing.assert_array_equal(storage.numpy().astype("float32"), expected)


@pytest.mark.parametrize(("new", "old"), [((0, 2), (0, 4)), ((2, 0), (2, 4)), ((2, 2), (2, 0))])
def test_nothing_to_write(arch, new, old):
    lengths = np.zeros(new[0], "int32")
    assert check(*tokens((*new, 1)), *caches((*old, 1)), cache_seqlens=lengths) == 0


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


ALL_FP8 = {
    **{name: zeros(2, 3, 2, 8, dtype=FP8) for name in "kv"},
    **{name: guarded((2, 5, 2, 8), FP8) for name in ("k_cache", "v_cache")},
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": zeros(6, 2, 8)}, InvalidArgument, "k has shape .* with cu_seqlens"),
        ({"cu_seqlens": ints(0, 3, 6)}, InvalidArgument, "k has shape .* with cu_seqlens"),
        ({"k": zeros(2, 3, 2, 8, dtype="f4")}, Unsupported, "k is float32: cast it"),
        ({"v": zeros(2, 3, 2, 8, dtype="bfloat16")}, InvalidArgument, "v must be float16"),
        ({"v": zeros(2, 4, 2, 8)}, InvalidArgument, "may differ only in their last axis"),
        ({"v": zeros(2, 3, 2, 16)}, InvalidArgument, "v .* and v_cache .* must agree"),
        ({"v_cache": zeros(2, 6, 2, 8)}, InvalidArgument, "k_cache .* and v_cache .* may differ"),
        ({"v_cache": zeros(2, 5, 2, 8, dtype="f4")}, InvalidArgument, "v_cache must be float16"),
        ({"k_cache": zeros(2, 5, 8)}, InvalidArgument, "k_cache must have shape"),
        ({"cache_seqlens": None}, InvalidArgument, "cache_seqlens must be an array"),
        ({"cache_seqlens": ints(0)}, InvalidArgument, r"cache_seqlens must have shape \(2,\)"),
        ({"cache_seqlens": zeros(2, dtype="i8")}, InvalidArgument, "cache_seqlens .*int"),
        ({"cache_batch_idx": ints(0)}, InvalidArgument, "cache_batch_idx must have shape"),
        ({"page_table": zeros(1, 1, dtype="i4")}, InvalidArgument, "page_table has a batch of 1"),
        ({"k_scale": zeros(3, dtype="f4")}, InvalidArgument, "k_scale .* does not broadcast"),
        ({**ALL_FP8, "v_scale": 2.0}, Unsupported, "leave out k_scale and v_scale"),
        ({"k_scale": 0}, InvalidArgument, "k_scale is 0.0, but append_kv divides by it"),
        ({"k_scale": 0.0}, InvalidArgument, "k_scale is 0.0, but append_kv divides by it"),
        ({"v_scale": -0.0}, InvalidArgument, "v_scale is -0.0, but append_kv divides by it"),
        ({"v_scale": -1e-46}, InvalidArgument, "v_scale is -1e-46, but append_kv divides by it"),
        ({"k_scale": np.float32(1e-40)}, InvalidArgument, r"k_scale .* at least 2\^-126"),
        ({"k_scale": np.nan}, InvalidArgument, "k_scale must be finite"),
        ({"v_scale": 1e39}, InvalidArgument, "v_scale must be finite"),
    ],
)
def test_bad_input(changes, error, message):
    given = [*tokens((2, 3, 2), (8, 8)), *caches((2, 5, 2), (8, 8)), ints(0, 0)]
    named = dict(zip(("k", "v", "k_cache", "v_cache", "cache_seqlens"), given, strict=True))
    arrays = {name: upload(value) for name, value in (named | changes).items()}
    with pytest.raises(error, match=message):
        aot_attention.append_kv(**arrays)
    assert arrays["k_cache"].is_untouched()


def test_a_zero_scale_is_refused_by_a_warm_call_and_by_explain():
    arrays = [upload(x) for x in (*tokens((1, 2, 1)), *caches((1, 4, 1), dtype=FP8))]
    append = partial(aot_attention.append_kv, *arrays, cache_seqlens=upload(ints(0)))
    append(k_scale=0.5)
    for call in (append, partial(aot_attention.explain, append.func, *arrays, **append.keywords)):
        with pytest.raises(InvalidArgument, match=r"k_scale is 0\.0"):
            call(k_scale=0.0)
