"""Where the keys lie: lengths, pages, indices, layouts, and wrong values in all of them."""

import numpy as np
import pytest

from checking import FP8, HUGE_PAGE, assert_same_bits, check, guarded, ints, normal, run
from device_views import padded, shifted, stepped, transposed

from .batches import FUNCTION, Batch, families

_INT_MIN, _INT_MAX = -(2**31), 2**31 - 1


@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_nan_after_the_lengths(arch, rng, kv_dtype):
    Batch((32, 64, 96, 48), spare=32, kv_dtype=kv_dtype).check(rng)


@pytest.mark.parametrize("page_size", [1, 2, 4, 7, 8, 16, 24, 48, 64, 100, 256])
def test_page_sizes_with_a_table_of_no_spare_entry(arch, rng, page_size):
    Batch((17, 300, 13), kv_heads=2, page_size=page_size, spare=0).check(rng)


def test_a_table_of_exactly_two_entries(arch, rng):
    Batch((17,), page_size=16, spare=0).check(rng)


@pytest.mark.parametrize("page_size", [None, 1, 16, 64])
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_left_padding_may_hold_nan(arch, rng, page_size, align):
    batch = Batch((200, 90, 40, 5), tokens=3, page_size=page_size, leftpad=(67, 1, 39, 9))
    batch.check(rng, causal=True, align=align)


@pytest.mark.parametrize("page_size", [3, 16, 128])
def test_pages_wholly_before_the_window_are_not_read(arch, rng, page_size):
    (q, k, v), where = Batch((700, 333), tokens=2, page_size=page_size).draw(rng)
    options = {"causal": True, "window": (100, None)}
    expected = check(FUNCTION, q, k, v, **where, **options)
    for pages, length in zip(where["page_table"], where["cache_seqlens"], strict=True):
        freed = pages[: (length - 2 - 100) // page_size]
        k[freed] = v[freed] = np.nan
        freed[::2] = HUGE_PAGE
    assert_same_bits(run(FUNCTION, q, k, v, **where, **options).out, expected.out)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("tokens", [1, 40])
def test_cache_batch_idx(arch, rng, page_size, tokens):
    (q, k, v), where = Batch((70, 10, 150, 99), tokens=tokens, page_size=page_size).draw(rng)
    where |= {"cache_batch_idx": ints(2, 0, 2), "cache_seqlens": ints(150, 70, 60)}
    check(FUNCTION, q[:3], k, v, **where, causal=True)


@pytest.mark.parametrize("page_size", [None, 2, 16])
def test_wrong_lengths_indices_and_pages_are_clamped(arch, rng, page_size):
    q = normal(rng, (5, 2, 4, 64), "float16")
    k, v = (normal(rng, (3, page_size or 50, 2, 64), "float16") for _ in "kv")
    where = {
        "cache_seqlens": ints(_INT_MAX, -1, 51, _INT_MIN, 1000),
        "cache_batch_idx": ints(-1, 1, _INT_MAX, 0, _INT_MIN),
    }
    if page_size:
        where["page_table"] = ints([0, -1, 3, 1], [_INT_MAX, 2, _INT_MIN, HUGE_PAGE])
    check(FUNCTION, q, k, v, **where, causal=True)
    check(FUNCTION, q, k, v, **where, cache_leftpad=ints(_INT_MIN, 5, _INT_MAX, -1, 3))


def test_without_lengths_every_slot_is_a_key(arch, rng):
    for page_size in (None, 16):
        operands, where = Batch((320, 320), page_size=page_size, spare=0).draw(rng)
        check(FUNCTION, *operands, page_table=where.get("page_table"))


@pytest.mark.parametrize(
    ("q_shape", "cache_shape", "table_shape"),
    [
        ((0, 1, 4, 64), (0, 9, 2, 64), None),
        ((2, 0, 4, 64), (2, 9, 2, 64), None),
        ((2, 1, 4, 64), (2, 0, 2, 64), None),
        ((2, 1, 4, 64), (0, 16, 2, 64), (2, 3)),
        ((2, 1, 4, 64), (3, 16, 2, 64), (2, 0)),
    ],
    ids=["no requests", "no queries", "no capacity", "no pages", "no table entries"],
)
def test_empty_arrays(arch, rng, q_shape, cache_shape, table_shape):
    q, k = normal(rng, q_shape, "bfloat16"), normal(rng, cache_shape, "bfloat16")
    table = table_shape and np.zeros(table_shape, np.int32)
    lengths = np.full(len(q), 5, np.int32)
    assert not check(FUNCTION, q, k, k, cache_seqlens=lengths, page_table=table).out.any()


@pytest.mark.parametrize("num_splits", [None, 4])
def test_every_length_zero(arch, rng, num_splits):
    result = Batch((0, 0, 0), spare=600).check(rng, num_splits=num_splits)
    assert not result.out.any()
    assert (result.lse == -np.inf).all()


@pytest.mark.parametrize("page_size", [None, 4, 32])
@pytest.mark.parametrize("layout", [transposed, padded])
def test_caches_are_read_where_they_lie(arch, rng, page_size, layout):
    (q, k, v), where = Batch((90, 33), kv_heads=2, page_size=page_size).draw(rng)
    strided = {name: stepped(value, step=-2) for name, value in where.items()}
    assert "copy" not in families(check(FUNCTION, q, layout(k), layout(v), **strided))


def test_a_cache_broadcast_over_batch_and_heads(arch, rng):
    (_, k, v), _ = Batch((90,), spare=0).draw(rng)
    k, v = (np.broadcast_to(cache, (3, 90, 2, 64)) for cache in (k, v))
    check(FUNCTION, normal(rng, (3, 1, 4, 64), "bfloat16"), k, v)


@pytest.mark.parametrize("layout", [shifted, stepped, transposed])
def test_any_layout_of_queries_and_results(arch, rng, layout):
    (q, k, v), where = Batch((600, 33), tokens=2).draw(rng)
    out, lse = layout(guarded(q.shape, q.dtype)), layout(guarded((2, 4, 2), "float32"))
    check(FUNCTION, layout(q), k, v, **where, out=out, lse=lse)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 8), (72, 72), (136, 136), (192, 128), (64, 200), (248, 16)]
)
@pytest.mark.parametrize("page_size", [None, 3])
def test_head_dims(arch, rng, dim, value_dim, page_size):
    (q, k, v), where = Batch((300, 5), dim=dim, value_dim=value_dim, page_size=page_size).draw(rng)
    check(FUNCTION, padded(q), padded(k), padded(v), **where)
