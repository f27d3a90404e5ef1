"""The list of the blocks that `key_ranges` and `block_mask` leave, and the warp that makes it.

It is a ring in shared memory, with an entry for each iteration, so its size is fixed. The lister
runs a few blocks ahead of the loader. Consumers wait for no entry: its keys land after it is
written. The loader frees it when it reuses the block's slot of V.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common.mask import UNBOUNDED, KeyBlocks, Mask, Span
from ...common.patterns import is_block_kept, mask_index, overlap, read_range, touched_blocks
from ...hardware import memory, ptx
from ...hardware.ptx import select
from ...hardware.warp import any_bits, ballot, first_lane, uniform
from .config import ENTRY_BYTES, Config, SharedStorage
from .tile import Tile, await_tile, read_tile

_NEEDS_MASK, _IS_LAST = 1 << 30, -(1 << 31)
_HALF = 64  # keys; the smallest mask_block
_SECOND_HALVES = -0x55555556


class Entry(NamedTuple):
    """A line is the tile's rows that share a row of `block_mask`. A tile has at most 16."""

    mark: Int32  # the block's first key, with the two flags above
    halves: Int32  # bits 2n and 2n + 1: whether line n keeps the first 64 keys, and the rest


def key_of(mark: Int32) -> Int32:
    return mark & (UNBOUNDED - 1)


def needs_mask(mark: Int32) -> Boolean:
    return (mark & _NEEDS_MASK) != 0


def is_last(mark: Int32) -> Boolean:
    return mark < 0


def read_entry(shared: SharedStorage, iteration: Int32) -> Entry:
    address = _address(shared, iteration)
    return Entry(memory.load(address), memory.load(address + 4))


def _address(shared: SharedStorage, iteration: Int32) -> Int32:
    return shared.entries + shared.entry_pipeline.slot(iteration) * ENTRY_BYTES


def keys_of_token(p: Parameters, tile: Tile, token: Int32) -> Span:
    """What the mask and its range leave one of the tile's tokens. An unused one has no keys."""
    own = read_range(p, tile.batch, tile.first_row + token, token < tile.used_tokens)
    return Mask.of(p).keys_of(tile.position + token, tile.key_end).within(own)


def lane_tokens(config: Config) -> list[Int32]:
    """The tokens of a tile that a lane answers for."""
    return [first + cute.arch.lane_idx() for first in range(0, config.tile_rows, 32)]


def line_of(p: Parameters, tile: Tile, token: Int32, head: Int32) -> Int32:
    """A row's line, given its token and its head within the tile."""
    row = mask_index(p, tile.token + token) - mask_index(p, tile.token)
    row = select(p.block_mask_row_stride != 0, row, 0)
    return select(p.block_mask_head_stride != 0, row * tile.heads + head, row) & 15


def kept_columns(halves: Int32, line: Int32) -> Span:
    """The columns of a block that `block_mask` leaves a line."""
    own = halves >> 2 * line
    first = select((own & 1) != 0, Int32(0), _HALF)
    return Span(first, select((own & 2) != 0, Int32(UNBOUNDED), _HALF))


@cute.jit
def list_blocks(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
    number, iteration = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        iteration = _list_tile(config, p, shared, number, iteration)
        shared.tile_wanted.release(number)
        number += 1
        blocks = await_tile(shared, number)


@cute.jit
def _list_tile(
    config: Constexpr, p: Parameters, shared: SharedStorage, number: Int32, iteration: Int32
) -> Int32:
    """Returns the next iteration. An entry is held back until it is known whether it is the last.

    A tile with no visible block still takes one, of zeros and wholly masked.
    """
    tile = read_tile(shared, number)
    spans = [keys_of_token(p, tile, token) for token in lane_tokens(config)]
    clear = _common_keys(config, tile, spans)
    mark, halves, is_held = tile.first_key | _NEEDS_MASK, Int32(0), Boolean(False)
    start = uniform(tile.blocks)
    while start > 0:
        start -= 32
        found = _survey(config, p, read_tile(shared, number), spans, clear, start)
        visible = ballot(found.halves != 0)
        while visible != 0:
            if is_held:
                _publish(shared, iteration, Entry(mark, halves))
                iteration += 1
            lane = ptx.floor_log2(visible)
            visible ^= Int32(1) << lane
            mark = Int32(cute.arch.shuffle_sync(found.mark, lane))
            halves, is_held = Int32(cute.arch.shuffle_sync(found.halves, lane)), Boolean(True)
    _publish(shared, iteration, Entry(mark | _IS_LAST, halves))
    return iteration + 1


def _common_keys(config: Config, tile: Tile, spans: list[Span]) -> Span:
    common = Span(Int32(0), Int32(UNBOUNDED))
    for token, span in zip(lane_tokens(config), spans, strict=True):
        narrowed = zip(common.within(span), common, strict=True)
        common = Span(*(select(token < tile.used_tokens, *pair) for pair in narrowed))
    return overlap(common)


def _survey(
    config: Config, p: Parameters, tile: Tile, spans: list[Span], clear: Span, start: Int32
) -> Entry:
    """Each lane's entry for one of the 32 blocks from `start` on. A hidden one has no halves."""
    blocks, lane = KeyBlocks(tile.first_key, config.tile_keys), cute.arch.lane_idx()
    touched = Int32(0)
    for span in spans:
        touched |= touched_blocks(span, blocks.key(start), config.tile_keys)
    is_touched = ((any_bits(touched) >> lane & 1) != 0) & (start + lane >= 0)
    key = blocks.key(start + lane)
    halves, is_whole = _read_halves(config, p, tile, key, is_touched)
    flag = select(is_whole & clear.holds(key, config.tile_keys), Int32(0), _NEEDS_MASK)
    # A first half that no line keeps is not loaded: the block then starts at its second.
    is_moved = (halves & ~_SECOND_HALVES) == 0
    halves = select(is_moved, halves >> 1 & ~_SECOND_HALVES, halves)
    return Entry(select(is_moved, key + _HALF, key) | flag, halves)


@cute.jit
def _read_halves(
    config: Constexpr, p: Parameters, tile: Tile, key: Int32, wanted: Boolean
) -> tuple[Int32, Boolean]:
    """Returns an entry's `halves`, and whether every line keeps the whole block."""
    last_row = mask_index(p, tile.token + ptx.maximum(tile.used_tokens - 1, 0))
    rows = select(p.block_mask_row_stride != 0, last_row - mask_index(p, tile.token) + 1, 1)
    heads = select(p.block_mask_head_stride != 0, tile.heads, 1)
    halves, is_whole, bit = Int32(0), Boolean(True), Int32(1)
    for row in cutlass.range(rows, unroll=1):
        for head in cutlass.range(heads, unroll=1):
            line = (tile.batch, tile.first_head + head, tile.token + row * p.mask_block)
            is_kept = is_block_kept(p, *line, key, wanted)
            halves, is_whole = halves | select(is_kept, bit, 0), is_whole & is_kept
            if const_expr(config.tile_keys > _HALF):
                is_kept = is_block_kept(
                    p, *line, key + _HALF, wanted & (key + _HALF < tile.key_end)
                )
                halves, is_whole = halves | select(is_kept, bit << 1, 0), is_whole & is_kept
            bit <<= 2
    return halves, is_whole


def _publish(shared: SharedStorage, iteration: Int32, entry: Entry) -> None:
    shared.entry_pipeline.wait_empty(iteration)
    memory.store(_address(shared, iteration), *entry, where=first_lane())
    shared.entry_pipeline.publish(iteration)


@cute.jit
def follow_list(shared: SharedStorage, take: Constexpr[Callable[..., None]]) -> None:
    """Calls `take(iteration, tile, key)` for each block. The tile's keys end where the kept do."""
    number, iteration = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        tile, mark = Tile(*map(uniform, read_tile(shared, number))), Int32(0)
        while ~is_last(mark):
            shared.entry_pipeline.wait_full(iteration)
            mark, halves = map(uniform, read_entry(shared, iteration))
            take(iteration, _ending_with(tile, key_of(mark), halves), key_of(mark))
            iteration += 1
        number += 1
        blocks = await_tile(shared, number)


def _ending_with(tile: Tile, key: Int32, halves: Int32) -> Tile:
    end = ptx.minimum(tile.key_end, select(halves != 0, key + _HALF, key))
    return tile._replace(key_end=select((halves & _SECOND_HALVES) != 0, tile.key_end, end))


def release_entry(config: Config, shared: SharedStorage, iteration: Int32) -> None:
    """Once V's slot for `iteration` is free, nobody reads the entry of its last use."""
    shared.entry_pipeline.release(iteration - config.stages, where=iteration >= config.stages)
