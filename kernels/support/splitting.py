"""Chooses how many splits each sequence gets, in the kernel that writes the split table.

Time is counted in steps, each one block of keys for one tile. The thread blocks take work items
longest first, so a call is slow only if it has too few items, or a few too many long ones.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from aot_build.declaration import Parameters

from ..common.parameters import Group
from ..common.sequences import Sequence, read_sequence
from ..hardware import memory, ptx
from ..hardware.ptx import as_float, as_word, select
from ..hardware.warp import across_warp, first_lane, float_sums

MOST_SEQUENCES = 2048  # that can be weighed against each other
_WARPS = 16
_SIZE_BYTES = 16
SHARED_BYTES = MOST_SEQUENCES * _SIZE_BYTES + _WARPS * 8
_LONG_SHARE = 0.6  # An item that takes this much of the longest one's time counts as long.
_TAIL_SHARE = 0.1  # of the longest item: what the shorter ones leave unbalanced at the end

SPLITTING: Group = {
    "split_table": "address",
    "most_splits": "i32",
    "by_batch": "i32",  # 0: a sequence's splits depend on its own lengths alone
    "slots": "i32",  # the room in the partial results
    "spare_tiles": "i32",  # how many tiles the splits may add to the sequence table
    "head_sets": "i32",
    "tile_heads": "i32",
    "tile_keys": "i32",
    "slot_vectors": "i32",  # heads * out_dim / 4
    "most_keys": "i32",  # that one tile sees under a window
    "is_causal": "i32",
    "resident_blocks": "i32",  # thread blocks that run at once
    "least_blocks": "i32",  # in a split
    "least_blocks_per_row": "f32",  # likewise for each row of a tile, if not by_batch
    "item_cost": "f32",
    "partial_row_cost": "f32",  # to write and merge one row of a split
    "combine_cost": "f32",
}


class Size(NamedTuple):
    tiles: Int32
    blocks: Int32  # of its longest tile
    rows: Int32  # tokens
    mean_blocks: Float32


def size_of(p: Parameters, sequence: Sequence) -> Size:
    keys = select(sequence.query_length > 0, sequence.key_length, 0)
    hidden = p.is_causal * ptx.clamp(sequence.query_length - p.tile_tokens, 0, keys) >> 1
    return Size(
        tiles=ptx.ceil_divide(sequence.query_rows, p.tile_tokens),
        blocks=ptx.ceil_divide(ptx.minimum(keys, p.most_keys), p.tile_keys),
        rows=sequence.query_rows,
        mean_blocks=Float32(ptx.minimum(keys - hidden, p.most_keys)) * _inverse(p.tile_keys),
    )


@cute.jit
def count_splits(p: Parameters, size: Size, longest: Int32) -> Int32:
    """`longest` is the most blocks in a split, as `choose_longest` returned it."""
    splits = ptx.ceil_divide(size.blocks, longest)
    if p.by_batch == 0:
        least = ptx.maximum(ptx.truncate(_tile_rows(p, size) * p.least_blocks_per_row), longest)
        per_tile = ptx.divide(p.resident_blocks, p.head_sets)[0]
        room = ptx.divide(per_tile, ptx.maximum(size.tiles, 1))[0]
        splits = ptx.minimum(ptx.divide(size.blocks, least)[0], room)
    return ptx.clamp(splits, 1, p.most_splits)


@cute.jit
def choose_longest(p: Parameters, shared: Int32) -> Int32:
    """Returns the most blocks that a split should have. Each of 16 warps tries one value."""
    thread, warp, lane = cute.arch.thread_idx()[0], cute.arch.warp_idx(), cute.arch.lane_idx()
    for index in cutlass.range(thread, p.sequences, 32 * _WARPS, unroll=1):
        sequence = read_sequence(p, index).longer_than(p.skipped_tokens)
        memory.store(shared + index * _SIZE_BYTES, *size_of(p, sequence))
    cute.arch.barrier()

    work, blocks = Float32(0.0), Int32(1)
    for index in cutlass.range(lane, p.sequences, 32, unroll=1):
        size = _read_size(shared, index)
        work += Float32(size.tiles) * (size.mean_blocks + p.item_cost)
        blocks = ptx.maximum(blocks, size.blocks)
    cute.arch.sync_warp()
    blocks = across_warp("max", blocks)
    share = float_sums(work)[0] * Float32(p.head_sets) * _inverse(p.resident_blocks)
    splits = _candidate(p, warp, Float32(blocks) * ptx.reciprocal(share))
    longest = ptx.maximum(ptx.ceil_divide(blocks, splits), p.least_blocks)
    time = _predict_time(p, shared, longest, may_split=longest < blocks)

    trials = shared + MOST_SEQUENCES * _SIZE_BYTES
    memory.store(trials + warp * 8, time, longest, where=first_lane())
    cute.arch.barrier()
    # Positive floats order as integers do. Among equals, the first has the fewest splits.
    time_bits, longest = memory.load_vector(trials + (lane & _WARPS - 1) * 8, Int32, 2)
    best = across_warp("min", time_bits & -_WARPS | lane & _WARPS - 1) & _WARPS - 1
    return Int32(cute.arch.shuffle_sync(longest, best))


def _candidate(p: Parameters, warp: Int32, shares: Float32) -> Int32:
    """Splits of the longest sequence, whose tiles each take `shares` of a thread block's time.

    Warp 0 tries none. The others try counts just around those that fill 1, 2, 3, 4 or 6 waves.
    """
    group, kind = ptx.divide(warp + 2, 3)
    filling = shares * Float32(group + Int32(group == 5))
    splits = ptx.truncate(select(kind == 0, filling * 0.85, filling))
    splits = ptx.minimum(splits, p.most_splits) + Int32(kind == 2)
    return select(warp == 0, Int32(1), ptx.clamp(splits, 1, p.most_splits))


@cute.jit
def _predict_time(p: Parameters, shared: Int32, longest: Int32, may_split: Boolean) -> Float32:
    """The long items come in whole waves, and the others even out. Infinite if there is no room."""
    work, long_work, long_items = Float32(0.0), Float32(0.0), Float32(0.0)
    slots, added_tiles, slowest = Float32(0.0), Float32(0.0), Float32(0.0)
    for index in cutlass.range(cute.arch.lane_idx(), p.sequences, 32, unroll=1):
        size = _read_size(shared, index)
        splits = ptx.clamp(ptx.ceil_divide(size.blocks, longest), 1, p.most_splits)
        partial = select(splits > 1, _tile_rows(p, size) * p.partial_row_cost, 0.0)
        items, fraction = Float32(size.tiles) * Float32(splits), _inverse(splits)
        own = items * (size.mean_blocks * fraction + p.item_cost + partial)
        own_longest = Float32(size.blocks) * fraction
        is_long = own_longest >= _LONG_SHARE * Float32(longest)
        work += own
        long_work += select(is_long, own, 0.0)
        long_items += select(is_long, items, 0.0)
        slots += select(splits > 1, Float32(size.rows) * Float32(splits), 0.0)
        added_tiles += items - Float32(size.tiles)
        slowest = cute.arch.fmax(slowest, own_longest + p.item_cost + partial)
    cute.arch.sync_warp()
    slowest = as_float(across_warp("max", as_word(slowest)))
    per_item = Float32(p.head_sets) * _inverse(p.resident_blocks)
    work, long_work, long_items, slots, added_tiles = float_sums(
        work, long_work, long_items, slots, added_tiles
    )
    long_items = cute.arch.fmax(long_items, Float32(1.0))
    waves = Float32(ptx.truncate(long_items * per_item + 0.999))
    time = work * per_item + _TAIL_SHARE * slowest
    time = cute.arch.fmax(time, waves * long_work * ptx.reciprocal(long_items))
    time = cute.arch.fmax(time, slowest) + select(may_split, p.combine_cost, 0.0)
    fits = (slots <= Float32(p.slots)) & (added_tiles <= Float32(p.spare_tiles))
    return select(fits, time, Float32.inf)


def _read_size(shared: Int32, index: Int32) -> Size:
    *counts, mean_blocks = memory.load_vector(shared + index * _SIZE_BYTES, Int32, 4)
    return Size(counts[0], counts[1], counts[2], as_float(mean_blocks))


def _tile_rows(p: Parameters, size: Size) -> Float32:
    return Float32(ptx.minimum(size.rows, p.tile_tokens) * p.tile_heads)


def _inverse(count: Int32) -> Float32:
    return ptx.reciprocal(Float32(count))
