"""`key_ranges` and `block_mask` as a tile of keys meets them: by steps, and then by weights.

A tile's candidates are the steps that it would take without these masks, numbered in their order.
It visits those in which a query may see one of its keys. For `key_ranges`, that is judged by each
block of queries' bounds, which the preprocess writes: the least span that holds all its ranges, and
the span that they have in common.
"""

from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from aot_build.declaration import Parameters

from ..common.mask import UNBOUNDED, Mask, Span
from ..common.parameters import Group
from ..common.patterns import PATTERNS, hull, is_block_kept, overlap, read_range, touched_blocks
from ..hardware import memory, ptx
from ..hardware.fragments import THREAD_ROWS, row_length
from ..hardware.ptx import select
from ..hardware.warp import ballot, first_lane
from .tile import Sides, Step, Tile

BOUNDS_BYTES = 16
# The bounds are numbered as one head's blocks are in the statistics.
PARAMETERS: Group = {**PATTERNS, "range_bounds": "address"}


class Scan(NamedTuple):
    """A bit for each of 32 candidates, from a multiple of 32 on."""

    visited: Int32
    partial: Int32  # whether the masks may hide some of its weights


def are_given(p: Parameters) -> Boolean:
    return (p.key_ranges != 0) | (p.block_mask != 0)


@cute.jit
def write_bounds(p: Parameters, block: Int32, batch: Int32, first_row: Int32, rows: Int32) -> None:
    """A warp writes those of a block, which has `rows` rows in use from `first_row` of q on."""
    any_first, any_end, all_first, all_end = Int32(UNBOUNDED), Int32(0), Int32(0), Int32(UNBOUNDED)
    for start in range(0, rows, 32):
        row = ptx.minimum(start + cute.arch.lane_idx(), rows - 1)
        span = read_range(p, batch, first_row + row)
        any_first, any_end = hull([Span(any_first, any_end), span])
        all_first, all_end = overlap(span.within(Span(all_first, all_end)))
    address = p.range_bounds + Int64(block) * BOUNDS_BYTES
    memory.store(address, any_first, any_end, all_first, all_end, where=first_lane())


def candidate(sizes: Sides, p: Parameters, tile: Tile, number: Int32) -> Step:
    blocks, member = ptx.divide(number, p.set_heads)
    return Step.at(tile.top_row - blocks * sizes.tile_rows)._replace(member=member)


def scan(sizes: Sides, p: Parameters, tile: Tile, first: Int32) -> Scan:
    """A warp tests the candidates from `first` on."""
    step = candidate(sizes, p, tile, first + cute.arch.lane_idx())
    first_key = tile.number * sizes.tile_keys
    is_visited, is_whole = _meets(sizes, p, tile, step, Span(first_key, first_key + tile.keys))
    return Scan(ballot(is_visited), ballot(~is_whole))


@cute.jit
def tiles_before(sizes: Constexpr, p: Parameters, tile: Tile, step: Step) -> Int32:
    """One more than the number of the last earlier tile that visits the step, or 0 if none does."""
    end, found = tile.number, Int32(0)
    while (found == 0) & (end > 0):
        first_key = ptx.maximum(end - 32 + cute.arch.lane_idx(), 0) * sizes.tile_keys
        found = ballot(
            _meets(sizes, p, tile, step, Span(first_key, first_key + sizes.tile_keys))[0]
        )
        end = select(found != 0, end - 31 + ptx.floor_log2(found), end - 32)
        # Without a block mask, the tiles that visit a step follow each other with no gap.
        end = select((found == 0) & (p.block_mask == 0), Int32(0), end)
    return ptx.maximum(end, 0)


def _meets(
    sizes: Sides, p: Parameters, tile: Tile, step: Step, keys: Span
) -> tuple[Boolean, Boolean]:
    """Whether the tile that has these keys visits a step, and whether the masks keep all of it."""
    queries = Mask.of(p).queries_of_any(keys.first, keys.end - 1, tile.offset, tile.query_length)
    rows = Span(step.row, ptx.minimum(step.row + sizes.tile_rows, tile.query_length))
    is_candidate = _is_filled(rows.within(queries))

    block = tile.first_block + ptx.divide(ptx.maximum(step.row, 0), sizes.tile_rows)[0]
    address, has_ranges = p.range_bounds + Int64(block) * BOUNDS_BYTES, p.key_ranges != 0
    bounds = memory.load_bytes(address, BOUNDS_BYTES, is_candidate & has_ranges)
    # A tile's side is at most two of the mask's blocks, so its corners lie in all of them.
    a, b, c, d = (
        is_block_kept(p, tile.batch, tile.first_head + step.member, row, key, is_candidate)
        for row in (rows.first, rows.end - 1)
        for key in (keys.first, keys.end - 1)
    )
    is_in_range = ~has_ranges | _is_filled(keys.within(Span(*bounds[:2])))
    is_in_all = ~has_ranges | ((bounds[2] <= keys.first) & (keys.end <= bounds[3]))
    return is_in_range & (a | b | c | d), is_in_all & a & b & c & d


def _is_filled(span: Span) -> Boolean:
    return span.first < span.end


def hide(p: Parameters, tile: Tile, head: Int32, row: Int32, keys: Span, rows: cute.Tensor) -> None:
    """Zeroes the hidden weights of a warp's first 16 of `keys`, for the queries from `row` on.

    Of each 64 queries a lane reads two, and makes a word of the keys that they see.
    """
    lane, columns = cute.arch.lane_idx(), 4 * row_length(rows)
    words = []
    for first in range(0, columns, 64):
        query = row + first + (2 * lane & columns - 1)
        halves = [
            touched_blocks(
                read_range(
                    p, tile.batch, tile.query_start + query + i, query + i < tile.query_length
                ),
                keys.first,
                1,
            )
            for i in (0, 1)
        ]
        exists = (query < tile.query_length) & _is_filled(keys)
        is_kept = is_block_kept(p, tile.batch, head, query, keys.first, exists)
        words.append(select(is_kept, ptx.permute_bytes(halves[0], halves[1], 0x5410), 0))
    for pair in range(row_length(rows) // 2):
        word = Int32(cute.arch.shuffle_sync(words[pair // 8], pair % 8 * 4 + (lane & 3)))
        word >>= lane >> 2
        for i in (0, 1):
            for r in THREAD_ROWS:
                is_seen = word & 1 << (16 * i + 8 * r) != 0
                rows[r, 2 * pair + i] = select(is_seen, rows[r, 2 * pair + i], Float32(0.0))
