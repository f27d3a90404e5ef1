"""The order of work items whose costs depend on masks in arrays. support/ordering.py writes it.

In their natural order, the items are each head set's tiles in turn, last tile first. Only the end
of an order decides its balance, so only the ranks from `first_ordered` on are looked up. The array
is int32: a counter, which starts at 0, and then the item of each of those ranks.
"""

from cutlass import Int32, Int64

from aot_build.declaration import Parameters

from ..hardware import memory, ptx
from ..hardware.ptx import select
from .parameters import Group

WORK_ORDER: Group = {
    "work_order": "address",  # null if there is none
    "first_ordered": "i32",
    "work_items": "i32",
}


def rank_address(p: Parameters, place: Int32) -> Int64:
    """Where the item of rank `first_ordered + place` lies."""
    return p.work_order + Int64(place + 1) * 4


def item_of(p: Parameters, rank: Int32) -> Int32:
    is_ordered = (rank >= p.first_ordered) & (rank < p.work_items)
    listed = memory.load_bytes(rank_address(p, rank - p.first_ordered), 4, is_ordered)[0]
    return select(is_ordered, listed, rank)


def split_item(p: Parameters, item: Int32) -> tuple[Int32, Int32, Int32]:
    """Returns an item's batch entry, head set and tile, by the TILING parameters."""
    tiles = ptx.ceil_divide(p.query_rows, p.tile_tokens)
    stream, from_end = ptx.divide(item, tiles)
    return *ptx.divide(stream, p.head_sets), tiles - 1 - from_end
