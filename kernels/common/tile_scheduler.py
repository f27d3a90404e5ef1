"""The order in which the thread blocks of a persistent grid take their tiles.

Sequences of one length need no counter. Under a causal mask a tile's cost rises with its index, so
the order pairs tile i of one head set with tile n - 1 - i of the next: every pair costs the same,
and few heads are live in L2. The last few head sets are dealt out singly, longest first, back and
forth across the grid. The planner says where that tail begins.

For example, two thread blocks take head sets A to D, of 2 tiles each, with C and D as the tail:

    thread block 0:  A1 B0  C1  D0
    thread block 1:  A0 B1  D1  C0

Ragged sequences go through the sequence table, with a counter. So do sequences of one length whose
masks are arrays, through work_order.py.
"""

from typing import NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute, select_

from aot_build.declaration import Parameters

from ..hardware import memory, ptx
from .parameters import Group
from .sequences import COUNTER_WORD, TILES_WORD, Sequence, find_record, read_record
from .split_table import read_splits
from .work_order import item_of, split_item

ORDER: Group = {
    "sequence_tiles": "i32",  # n, the tiles of one head set of one sequence
    "paired_rounds": "i32",  # in which every thread block takes a pair
    "paired_sets": "i32",  # counted over the whole batch; even
    "tail_sets": "i32",  # 0 if all tiles cost the same: then they are taken in plain order
    "cached_keys": "i32",  # how many keys of one KV head may be live in L2
}


class Tiling(NamedTuple):
    """How ragged sequences are cut into work items."""

    tile_tokens: Int32
    group_sets: Int32  # the head sets that read one KV head
    cached_keys: Int32  # how many keys of one KV head may be live in L2


class Work(NamedTuple):
    exists: Boolean
    sequence: Sequence
    tile: Int32
    head_set: Int32

    @staticmethod
    def none() -> "Work":
        return Work(Boolean(False), Sequence.empty(), Int32(0), Int32(0))


@cute.jit
def uniform_work(p: Parameters, number: Int32) -> Work:
    """Returns the thread block's `number`th tile."""
    block, grid, n = cute.arch.block_idx()[0], cute.arch.grid_dim()[0], p.sequence_tiles
    is_second = (number & 1) == 1
    pair = (number >> 1) * grid + block
    whole_pairs = (p.paired_sets >> 1) * n
    head_set, tile, exists = Int32(0), Int32(0), Boolean(True)
    if p.tail_sets == 0:
        head_set, tile = ptx.divide(number * grid + block, n)
        exists = head_set < p.records * p.head_sets
    elif pair < whole_pairs:
        head_set, tile = ptx.divide(pair, n)
        head_set = 2 * head_set + (number & 1)
        tile = Int32(select_(is_second, tile, n - 1 - tile))
    else:
        # The tail's longest and shortest tiles fill up the last round of pairs.
        tail, borrowed = p.tail_sets * n, p.paired_rounds * grid - whole_pairs
        rank = pair - whole_pairs
        if (number >> 1) < p.paired_rounds:
            rank = Int32(select_(is_second, tail - 1 - rank, rank))
        else:
            seat = Int32(select_(is_second, grid - 1 - block, block))
            rank = borrowed + (number - 2 * p.paired_rounds) * grid + seat
            exists = rank < tail - borrowed
        tile, head_set = ptx.divide(rank, p.tail_sets)
        tile, head_set = n - 1 - tile, p.paired_sets + head_set
    batch, head_set = ptx.divide(head_set, p.head_sets)
    return Work(exists, _whole_sequence(p, batch), tile, head_set)


def ordered_work(p: Parameters, number: Int32) -> Work:
    """Claims the next item of the WORK_ORDER. A whole warp calls it."""
    rank = _claim(p.work_order, number)
    batch, head_set, tile = split_item(p, item_of(p, rank))
    return Work(rank < p.work_items, _whole_sequence(p, batch), tile, head_set)


def _whole_sequence(p: Parameters, batch: Int32) -> Sequence:
    zero = Int32(0)
    return Sequence(batch, zero, p.query_rows, p.query_rows, batch, zero, p.key_rows)


def claim_item(p: Parameters, number: Int32) -> Int32:
    """The next work item of the table. A whole warp calls it."""
    return _claim(p.sequence_table + COUNTER_WORD * 4, number)


@cute.jit
def _claim(counter: Int64, number: Int32) -> Int32:
    item = Int32(cute.arch.block_idx()[0])
    if number > 0:
        if cute.arch.lane_idx() == 0:
            item = memory.atomic_increment(counter)
        item = Int32(cute.arch.shuffle_sync(item, 0)) + cute.arch.grid_dim()[0]
    return item


@cute.jit
def ragged_work(
    p: Parameters, tiling: Tiling, item: Int32, record: Int32, has_splits: Constexpr = False
) -> tuple[Work, Int32]:
    """An item's tile, and its record, from which the search for a later item may start.

    A sequence is taken in sections of head sets whose keys fit in L2, each longest tile first.
    With a split table, `tile` runs over the tiles of each split in turn.
    """
    table_tile = ptx.divide(item, p.head_sets)[0]
    exists = table_tile < memory.load(p.sequence_table + TILES_WORD * 4)
    record = find_record(p.sequence_table, p.records, table_tile, record)
    first_tile, sequence = read_record(p.sequence_table, record)
    n = ptx.maximum(ptx.ceil_divide(sequence.query_rows, tiling.tile_tokens), 1)
    if const_expr(has_splits):
        n *= read_splits(p, record)[0]
    item -= first_tile * p.head_sets
    place = place_in_sections(tiling, item, p.head_sets, n, sequence.key_length)
    return Work(exists, sequence, *place), record


def place_in_sections(
    tiling: Tiling, item: Int32, sets: Int32, tiles: Int32, keys: Int32
) -> tuple[Int32, Int32]:
    """An item's tile and head set, among `sets` that have `tiles` tiles and `keys` keys each."""
    kv_heads = ptx.divide(tiling.cached_keys, keys + 1)[0]
    section_sets = ptx.minimum(ptx.clamp(kv_heads, 1, 64) * tiling.group_sets, sets)
    section, rank = ptx.divide(item, section_sets * tiles)
    first_set = section * section_sets
    tile, head_set = ptx.divide(rank, ptx.clamp(sets - first_set, 1, section_sets))
    return tiles - 1 - tile, first_set + head_set
