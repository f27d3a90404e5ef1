"""The warp that walks the union of a tile's selections, in ascending order, and loads it once.

A table in shared memory has a word for each block, with a bit for each token that chose it. That
drops repeated indices too, and makes a result independent of the order of its slots.
"""

import cutlass
from cutlass import Constexpr, Int32, cute

from aot_build.declaration import Parameters

from ..common import ptx
from ..support.instructions import select
from ..support.items import load_entry
from .instructions import across_warp, ballot, count_bits, uniform
from .layout import TABLE_BLOCKS, Shared
from .loader import Step, end_tile, load_step
from .tiles import Tile

_ENTRIES_IN_FLIGHT = 8  # of block_indices, in each lane


@cute.jit
def produce(config: Constexpr, p: Parameters, shared: Shared, tile: Tile) -> None:
    item = Int32(0)
    if p.compressed_rows >= 0:
        item = _load_run(config, p, shared, tile, item, Step(Int32(0), tile.key_end, Int32(-1)))
    else:
        item = _load_union(config, p, shared, tile)
    end_tile(config, shared, item)


@cute.jit
def _load_union(config: Constexpr, p: Parameters, shared: Shared, tile: Tile) -> Int32:
    item, base = Int32(0), Int32(0)
    blocks = ptx.ceil_divide(tile.key_end, p.block_size)
    while base < blocks:
        following = _mark_blocks(p, shared, tile, base, blocks)
        for first in cutlass.range(0, ptx.minimum(blocks - base, TABLE_BLOCKS), 32, unroll=1):
            tokens = ptx.load(shared.table + (first + cute.arch.lane_idx()) * 4)
            pending = ballot(tokens != 0)
            while pending != 0:
                lane = count_bits(~pending & (pending - 1))
                pending &= pending - 1
                key = uniform((base + first + lane) * p.block_size)
                keys = ptx.minimum(tile.key_end - key, p.block_size)
                block = Step(key, keys, Int32(cute.arch.shuffle_sync(tokens, lane)))
                item = _load_run(config, p, shared, tile, item, block)
        base = following
    return item


@cute.jit
def _load_run(
    config: Constexpr, p: Parameters, shared: Shared, tile: Tile, item: Int32, run: Step
) -> Int32:
    for offset in cutlass.range(0, run.keys, config.step_keys, unroll=1):
        keys = ptx.minimum(run.keys - offset, config.step_keys)
        load_step(config, p, shared, tile, item, Step(run.first_key + offset, keys, run.tokens))
        item += 1
    return item


@cute.jit
def _mark_blocks(p: Parameters, shared: Shared, tile: Tile, base: Int32, blocks: Int32) -> Int32:
    """Fills the table from block `base` on. Returns the first chosen block past the table."""
    lane, zero = cute.arch.lane_idx(), Int32(0)
    cute.arch.sync_warp()
    for word in cutlass.range_constexpr(0, TABLE_BLOCKS, 128):
        ptx.store(shared.table + (word + lane * 4) * 4, zero, zero, zero, zero)
    cute.arch.sync_warp()
    following = blocks
    for first in cutlass.range(0, tile.tokens * p.slots, 32 * _ENTRIES_IN_FLIGHT, unroll=1):
        beyond = _mark_entries(p, shared, tile, first + lane, base, blocks)
        following = ptx.minimum(following, beyond)
    cute.arch.sync_warp()
    return across_warp("min", following)


def _mark_entries(
    p: Parameters, shared: Shared, tile: Tile, first: Int32, base: Int32, blocks: Int32
) -> Int32:
    entries = []
    for i in range(_ENTRIES_IN_FLIGHT):
        token, slot = ptx.divide(first + 32 * i, p.slots)
        place = {"batch": tile.batch, "row": tile.first_row + token, "head": tile.kv_head}
        exists = token < tile.tokens
        block = load_entry(p, "block_indices", exists, **place, slot=slot)
        count = load_entry(p, "block_counts", exists & (p.block_counts != 0), **place)
        entries.append((token, slot, exists, block, count))
    beyond = blocks
    for token, slot, exists, block, count in entries:
        is_counted = exists & ((slot < count) | (p.block_counts == 0))
        is_chosen = is_counted & (block >= base) & (block < blocks)
        fits = block - base < TABLE_BLOCKS
        word = shared.table + (block - base) * 4
        ptx.asm("@$2 red.shared.or.b32 [$0], $1;", [], word, Int32(1) << token, is_chosen & fits)
        beyond = select(is_chosen & ~fits, ptx.minimum(beyond, block), beyond)
    return beyond
