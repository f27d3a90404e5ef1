"""`selected_attention` against the reference."""

from functools import partial

import numpy as np
import pytest

from checking import (
    HUGE_PAGE,
    assert_close,
    assert_same_bits,
    check,
    guarded,
    ints,
    judge,
    normal,
    offsets,
    run,
)
from device_views import padded, shifted, stepped, transposed

from .batches import LAYOUTS, Batch

FUNCTION = "selected_attention"
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def check_batch(rng, batch, slots=4, **options):
    operands, where = batch.draw(rng)
    indices = batch.draw_indices(rng, slots, options.get("block_size", 64))
    return check(FUNCTION, *operands, indices, **where, **options)


@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
@pytest.mark.parametrize("causal", [True, False])
def test_block_sizes(arch, rng, block_size, causal):
    batch = Batch(queries=(70,), keys=(171,), group=8, dim=64)
    check_batch(rng, batch, block_size=block_size, causal=causal)


@pytest.mark.parametrize("group", [1, 2, 3, 7, 9, 16, 20, 33, 64])
def test_groups(arch, rng, group):
    check_batch(rng, Batch(queries=(26,), keys=(150,), group=group, kv_heads=2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_nan_in_unused_rows(arch, rng, layout):
    batch = Batch((13, 1, 0, 24), (77, 200, 5, 17), layout, kv_heads=2, dim=64)
    check_batch(rng, batch)


@pytest.mark.parametrize("page_size", [1, 3, 24, 64, 256])
def test_page_sizes(arch, rng, page_size):
    check_batch(rng, Batch((3,), (150, 17), "paged", page_size=page_size))


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 1), (20, 36), (72, 72), (136, 64), (64, 128)])
def test_other_head_dims(arch, rng, dim, value_dim):
    check_batch(rng, Batch(queries=(5,), dim=dim, value_dim=value_dim))


@pytest.mark.parametrize("tokens", [1, 2, 4])
@pytest.mark.parametrize("group", [4, 16, 64])
def test_decoding_shares_a_token_among_warps(arch, rng, tokens, group):
    check_batch(rng, Batch((tokens,), (1000, 64, 1, 0), "padded", group=group), slots=12)


def test_counts_hide_the_later_slots(arch, rng):
    batch = Batch()
    operands, _ = batch.draw(rng)
    indices = batch.draw_indices(rng, slots=5)
    counts = rng.choice(ints(INT_MIN, -1, 0, 1, 2, 4, 5, 6, INT_MAX), indices.shape[:-1])
    check(FUNCTION, *operands, indices, counts)


def test_order_repeats_and_bad_indices_change_no_bit(arch, rng):
    batch = Batch()
    operands, _ = batch.draw(rng)
    indices = batch.draw_indices(rng)
    bad = np.broadcast_to(ints(-1, INT_MIN, INT_MAX, 2**26, 5), (*indices.shape[:-1], 5))
    noisy = rng.permuted(np.concatenate([indices, bad, indices], axis=-1), axis=-1)
    assert_same_bits(check(FUNCTION, *operands, noisy).out, run(FUNCTION, *operands, indices).out)


@pytest.mark.parametrize("group", [4, 16])
def test_an_empty_selection_gives_zeros_and_leaves_its_neighbours(arch, rng, group):
    batch = Batch(queries=(100,), keys=(100,), group=group, dim=64)
    operands, _ = batch.draw(rng)
    indices = np.zeros((1, 100, 1, 2), np.int32)
    whole = run(FUNCTION, *operands, indices)
    empty = [3, 4, 9]
    indices[0, empty, 0] = [[-1, -1], [7, 99], [1, 1]]  # none, past the end, in the future
    result = check(FUNCTION, *operands, indices)
    assert not result.out[0, empty].any() and np.isneginf(result.lse[0][:, empty]).all()
    assert_same_bits(np.delete(result.out, empty, 1), np.delete(whole.out, empty, 1))


def test_blocks_that_nobody_chose_may_hold_nan(arch, rng):
    (q, k, v), _ = Batch(keys=(160,)).draw(rng)
    for block in (1, 2, 4, 7):
        k[0, block * 16 : block * 16 + 16] = v[0, block * 16 : block * 16 + 16] = np.nan
    indices = rng.choice(ints(0, 3, 5, 6, 8, 9), (1, 30, 1, 3))
    check(FUNCTION, q, k, v, indices, block_size=16)


def test_blocks_far_apart_and_many_slots(arch, rng):
    """The union is formed 512 blocks at a time, from 192 indices at a time."""
    (q, k, v), _ = Batch(queries=(12,), keys=(16 * 2100 + 5,), dim=16).draw(rng)
    blocks = ints(0, 511, 512, 513, 1023, 1024, 1700, 2099, 2100, 2101, *[-1] * 40)
    check(FUNCTION, q, k, v, rng.choice(blocks, (1, 12, 1, 70)), block_size=16)


def test_every_block_is_dense_attention(arch, rng):
    (q, k, v), _ = Batch(queries=(90,), keys=(70,), group=2, dim=64).draw(rng)
    indices = np.broadcast_to(ints(2, 0, 1), (1, 90, 1, 3))
    result = run(FUNCTION, q, k, v, indices, block_size=32)
    judge(result, "attention", q, k, v, causal=True)
    assert not result.out[0, :20].any()


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.4])
@pytest.mark.parametrize("tokens", [1, 12])
def test_scales(arch, rng, scale, tokens):
    check_batch(rng, Batch(queries=(tokens,), dim=64), scale=scale)


@pytest.mark.parametrize("keys", [1, 70])
def test_huge_equal_scores_give_the_mean(arch, rng, keys):
    q, k = (np.full((1, rows, 1, 64), 133120, "bfloat16") for rows in (1, keys))
    v = normal(rng, k.shape, "bfloat16")
    result = run(FUNCTION, q, k, v, ints(0, 1).reshape(1, 1, 1, 2))
    assert_close(result.out, v.astype(np.float64).mean(1, keepdims=True), "bfloat16")


def test_a_very_low_score_is_not_a_mask(arch):
    q, k, v = (np.full((1, 1, 1, 64), value, "float16") for value in (-64, 128, 1))
    assert (run(FUNCTION, q, k, v, np.zeros((1, 1, 1, 1), np.int32), scale=1.0).out == 1).all()


@pytest.mark.parametrize(
    "shape",
    [(0, 3, 9, 2), (2, 0, 9, 2), (2, 3, 0, 2), (2, 3, 9, 0)],
    ids=["batch", "queries", "keys", "slots"],
)
def test_nothing_to_attend_to(arch, rng, shape):
    batch, queries, keys, slots = shape
    q, k = (normal(rng, (batch, rows, 2, 64), "float16") for rows in (queries, keys))
    result = check(FUNCTION, q, k, k, np.zeros((batch, queries, 2, slots), np.int32))
    assert not result.out.any()


def test_packed_rows_with_no_keys_or_no_sequence_are_zeros(arch, rng):
    batch = Batch((3, 5), (0, 5), "packed", dim=64)
    operands, where = batch.draw(rng)
    out = check(FUNCTION, *operands, np.zeros((10, 1, 1), np.int32), **where).out
    assert [bool(row.any()) for row in out] == [False] * 3 + [True] * 5 + [False] * 2


def test_wrong_lengths_and_pages_are_clamped(arch, rng):
    batch = Batch((2,), (32,) * 3, "batched", dim=64)
    (q, k, v), _ = batch.draw(rng)
    indices, lengths = batch.draw_indices(rng, block_size=16), ints(INT_MAX, INT_MIN, 40)
    check(FUNCTION, q, k, v, indices, block_size=16, seqused_k=lengths)
    table = ints(HUGE_PAGE, -5, 0, 0, 1, INT_MIN).reshape(3, 2)
    check(FUNCTION, q, k, v, indices, block_size=16, seqused_k=lengths, page_table=table)
    packed = [array.reshape(-1, *array.shape[2:]) for array in (q, k, v, indices)]
    starts = {"cu_seqlens_q": ints(-4, 2, INT_MAX), "cu_seqlens_k": ints(INT_MIN, 50, 900)}
    check(FUNCTION, *packed, block_size=16, **starts)


def test_a_table_of_just_enough_entries(arch, rng):
    batch = Batch((1,), (17,), "paged", dim=64)
    operands, where = batch.draw(rng)
    where["page_table"] = where["page_table"][:, :2].copy()
    check(FUNCTION, *operands, np.zeros((1, 1, 1, 1), np.int32), **where)


@pytest.mark.parametrize(
    "view", [transposed, padded, shifted, stepped, partial(stepped, axis=1, step=-1)]
)
def test_views(arch, rng, view):
    batch = Batch((7,), (90, 90), kv_heads=2, group=3, dim=64)
    arrays = (*batch.draw(rng)[0], batch.draw_indices(rng))
    counts = rng.integers(0, 5, (2, 7, 2), np.int32)
    results = {
        "out": view(guarded((2, 7, 6, 64), "bfloat16")),
        "lse": view(guarded((2, 6, 7), "float32")),
    }
    result = check(FUNCTION, *map(view, (*arrays, counts)), **results)
    assert_same_bits(result.out, run(FUNCTION, *arrays, counts).out)


def test_broadcast_keys_and_indices(arch, rng):
    (q, k, v), _ = Batch((7,), (90, 90), kv_heads=2, dim=64).draw(rng)
    k, v = (np.broadcast_to(array[:1, :, :1], array.shape) for array in (k, v))
    check(FUNCTION, q, k, v, np.broadcast_to(ints(1, 0), (2, 7, 2, 2)))


def test_a_sequence_has_the_same_bits_in_any_batch(arch, rng):
    batch = Batch((5, 14, 1), (90, 200, 130), "packed", dim=64, spare_rows=0)
    (q, k, v), where = batch.draw(rng)
    indices = batch.draw_indices(rng)
    together = run(FUNCTION, q, k, v, indices, **where).out
    alone = {"cu_seqlens_q": offsets(14), "cu_seqlens_k": offsets(200)}
    result = run(FUNCTION, q[5:19], k[90:290], v[90:290], indices[5:19], **alone)
    assert_same_bits(result.out, together[5:19])


def test_results_are_allocated(arch, rng):
    check_batch(rng, Batch(dim=64), out=None, lse=None)
    check_batch(rng, Batch(dim=64, layout="packed"), out=None, return_lse=False)
