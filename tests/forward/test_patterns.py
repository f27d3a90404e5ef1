"""Masks in arrays: key_ranges and block_mask."""

import numpy as np
import pytest

from aot_attention import Unsupported
from aot_attention._launch import driver as _driver
from checking import FP8, Prepared, check, ints, judge, normal

from .operands import Heads, random_ranges, slopes


def documents(*lengths):
    ends = np.cumsum(lengths)
    return np.repeat(np.stack([ends - lengths, ends], -1), lengths, 0).astype(np.int32)


def random_blocks(rng, batch, heads, queries, keys, side):
    return rng.random((batch, heads, -(-queries // side), -(-keys // side))) < 0.5


def prefix_lm(prefix, length):
    ends = np.maximum(np.arange(length) + 1, prefix)
    return np.stack([0 * ends, ends], -1).astype(np.int32)


@pytest.mark.parametrize(
    ("ranges", "options"),
    [
        (prefix_lm(270, 400), {}),
        (documents(30, 290, 1, 79), {"causal": True}),
        (documents(130, 270), {"chunk": 200, "window": (150, 20)}),
        (ints(-(2**31), 2**31 - 1), {"causal": True}),
        (ints(2**31 - 1, -(2**31)), {}),
    ],
    ids=["prefix", "documents", "with a chunk and a window", "everything", "nothing"],
)
def test_ranges(arch, rng, ranges, options):
    check("attention", *Heads().batched(rng, 400, 400), key_ranges=ranges, **options)


@pytest.mark.parametrize("dim", [64, 128, 160, 256])
def test_ranges_in_no_order_with_used_lengths(arch, rng, dim):
    used = {"seqused_q": ints(70, 13), "seqused_k": ints(200, 290)}
    ranges = random_ranges(rng, 2, 70, keys=290)
    check("attention", *Heads(3, 1, dim).batched(rng, 70, 290, 2), key_ranges=ranges, **used)


@pytest.mark.parametrize("page_size", [None, 64, 3])
def test_packed_ranges_count_from_the_start_of_each_sequence(arch, rng, page_size):
    lengths = (5, 0, 140, 30), (300, 20, 150, 0)
    options = {"key_ranges": random_ranges(rng, 175, keys=200), "causal": True}
    if page_size:
        operands, options["page_table"] = Heads(2).paged(rng, *lengths, page_size)
    else:
        operands = Heads(2).packed(rng, *lengths)
    check("attention_varlen", *operands, **options)


@pytest.mark.parametrize("side", [64, 128])
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True), (256, True)])
def test_block_masks(arch, rng, side, dim, causal):
    mask = random_blocks(rng, 1, 2, 200, 530, side)
    operands = Heads(2, 2, dim).batched(rng, 200, 530)
    check("attention", *operands, block_mask=mask, mask_block=side, causal=causal)


@pytest.mark.parametrize("pack_gqa", [None, True])
@pytest.mark.parametrize(
    ("heads", "mask_heads", "queries"), [(3, 1, 150), (3, 3, 150), (16, 16, 9), (7, 7, 70)]
)
def test_block_masks_with_packed_heads(arch, rng, heads, mask_heads, queries, pack_gqa):
    mask = random_blocks(rng, 1, mask_heads, queries, 250, 64)
    operands = Heads(heads).batched(rng, queries, 250)
    check("attention", *operands, block_mask=mask, mask_block=64, pack_gqa=pack_gqa)


@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 1, 1, 5), (2, 3, 5)], ids=str)
def test_block_masks_broadcast(arch, rng, shape):
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 != 1
    check("attention", *Heads(2).batched(rng, 140, 300, 2), block_mask=mask, mask_block=64)


@pytest.mark.parametrize("bias_dtype", ["bool", "bfloat16", "float32"])
def test_every_option_at_once(arch, rng, bias_dtype):
    bias = normal(rng, (140, 400), "float32" if bias_dtype == "bool" else bias_dtype)
    options = {
        "block_mask": random_blocks(rng, 1, 2, 140, 400, 64),
        "mask_block": 64,
        "key_ranges": random_ranges(rng, 140, keys=400),
        "bias": bias > -0.5 if bias_dtype == "bool" else bias,
        "alibi_slopes": slopes(rng, 2),
        "sinks": normal(rng, 2, "float32"),
    }
    operands = Heads(2).batched(rng, 140, 400)
    check("attention", *operands, softcap=9.0, causal=True, dropout=0.2, seed=7, **options)


@pytest.mark.parametrize("side", [64, 128])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_hidden_blocks_are_not_loaded(arch, rng, side, softcap):
    """The gaps are longer than the 32 blocks that a warp searches at once.

    With a softcap, Hopper's blocks have 128 keys whatever the mask's have.
    """
    blocks = 9000 // side
    q, k, v = Heads().batched(rng, 20, blocks * side)
    mask = np.isin(np.arange(blocks), (0, 3, 6, 7, blocks - 2))
    hidden = ~np.repeat(mask, side)
    options = {"block_mask": mask, "mask_block": side, "softcap": softcap}
    dirty = [np.where(hidden[:, None, None], np.nan, x).astype(x.dtype) for x in (k, v)]
    judge(Prepared("attention", q, *dirty, **options).run(), "attention", q, k, v, **options)


def test_blocks_between_ranges_are_not_loaded(arch, rng):
    q, k, v = Heads().batched(rng, 20, 5000)
    ranges = np.tile(ints(7, 100, 4800, 4950).reshape(2, 2), (10, 1))
    dirty = [x.copy() for x in (k, v)]
    for x in dirty:
        x[:, :7] = x[:, 256:4600] = x[:, 4950:] = np.nan
    result = Prepared("attention", q, *dirty, key_ranges=ranges).run()
    judge(result, "attention", q, k, v, key_ranges=ranges)


def test_splits(eager_splits, rng):
    options = {
        "block_mask": random_blocks(rng, 1, 1, 9, 1500, 128),
        "key_ranges": random_ranges(rng, 9, keys=1500),
    }
    plan = check("attention", *Heads().batched(rng, 9, 1500), dropout=0.3, seed=1, **options).plan
    assert any(name.startswith("forward_combine") for name in plan.kernels)


def test_tiles_are_ordered_when_they_do_not_all_run_at_once(arch, rng):
    """A few multiprocessors take several tiles each, so the list of blocks wraps around."""
    mask = random_blocks(rng, 2, 2, 500, 400, 128)
    with _driver.override(multiprocessors=2):
        plan = check("attention", *Heads(2, 2).batched(rng, 500, 400, 2), block_mask=mask).plan
    assert [name.split("-")[0] for name in plan.kernels[:2]] == ["work_order"] * 2


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("side", [64, 128])
def test_a_tile_is_a_block_of_the_mask(arch, rng, dim, side):
    options = {"block_mask": random_blocks(rng, 1, 1, 256, 256, side), "mask_block": side}
    [kernel] = check("attention", *Heads(dim=dim).batched(rng, 256, 256), **options).kernels
    assert (kernel.size("tile_rows"), kernel.size("tile_keys")) == (side, side)


def test_a_long_tile_starts_early_and_the_others_keep_their_order(arch, rng):
    """Batch entries are tiles here. The last one sees 60 times the keys of the others."""
    ranges = np.tile(ints(0, 16), (40, 1, 1))
    ranges[-1] = 0, 960
    with _driver.override(multiprocessors=2):
        call = Prepared("attention", *Heads().batched(rng, 1, 960, 40), key_ranges=ranges)
        call.run()
    order = call.kwargs["workspace"].numpy().view(np.int32)[1:41].tolist()
    assert sorted(order) == list(range(40))
    assert order.index(39) < 22
    order.remove(39)
    assert order[:30] == list(range(30))


def test_a_workspace_with_no_room_for_the_order_gives_the_same_bits(arch, rng):
    operands, ranges = Heads().batched(rng, 9, 200, 7), random_ranges(rng, 7, 9, keys=200)
    with _driver.override(multiprocessors=2):
        ordered = check("attention", *operands, key_ranges=ranges)
        plain = check("attention", *operands, key_ranges=ranges, workspace=np.zeros(16, np.uint8))
    assert (len(ordered.plan.kernels), len(plain.plan.kernels)) == (3, 1)
    assert ordered.out.tobytes() == plain.out.tobytes()


def test_a_rows_bits_ignore_its_neighbours_ranges(arch, rng):
    operands, ranges = Heads().packed(rng, (40,), (600,)), random_ranges(rng, 40, keys=600)
    ranges[17] = 150, 480
    alone = np.where(np.arange(40)[:, None] == 17, ranges, 0)
    first, second = (
        check("attention_varlen", *operands, key_ranges=each, num_splits=1).out[17]
        for each in (ranges, alone)
    )
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
def test_fp8_is_refused(arch, rng):
    with pytest.raises(Unsupported, match="key_ranges or a block_mask"):
        check("attention", *Heads(dtype=FP8).batched(rng, 9, 9), key_ranges=ints(0, 5))
