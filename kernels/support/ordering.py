"""Orders a forward call's work items by what its masks leave them (common/work_order.py).

It is launched twice. First a warp estimates each item's cost. Then one thread block sorts them.

Longest first would balance best, but would scatter each head's tiles in time, and its keys would
not stay in L2. So an item moves forward only as far as it must to end well before the call does.
No result depends on the order.
"""

from dataclasses import dataclass
from functools import reduce

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from aot_build.declaration import Declaration, Parameters

from ..common.mask import MASK, Mask, position_offset
from ..common.parameters import TILING
from ..common.patterns import PATTERNS, hull, is_block_kept, mask_index, read_range
from ..common.work_order import WORK_ORDER, rank_address, split_item
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from ..hardware.warp import across_warp, first_lane, running_sums

_THREADS, _THREAD_ITEMS = 1024, 4
_COST_KEYS = 64  # Costs count runs of this many keys.
_TILE_COST = 2  # of starting and storing a tile
_LEAD = 2.0  # An item starts at least this many times its own length before the end.
_LOADS = 4  # that a lane has in flight
# In shared memory: a count for each bin, and three words for each warp.
_TOTALS, _PEAKS, _COUNTS = (4 * (_THREADS + 32 * i) for i in range(3))


@dataclass(frozen=True)
class Config:
    arch: str


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            **WORK_ORDER,
            **{
                name: kind
                for name, kind in TILING.items()
                if name not in ("sequence_table", "records")
            },
            **MASK,
            **PATTERNS,
            "sorts": "i32",  # 0 in the first launch, which leaves the costs where the items will be
            "resident_blocks": "i32",  # thread blocks of the forward kernel that run at once
        },
        threads=_THREADS,
        shared_bytes=_COUNTS + 4 * 32,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"most_items": _THREADS * _THREAD_ITEMS},
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    place = Int32(cute.arch.block_idx()[0]) * (_THREADS // 32) + (cute.arch.thread_idx()[0] >> 5)
    if p.sorts != 0:
        _sort(p)
    elif p.first_ordered + place < p.work_items:
        cost = _estimate(p, p.first_ordered + place)
        memory.store(rank_address(p, place), cost, where=first_lane())


@cute.jit
def _estimate(p: Parameters, item: Int32) -> Int32:
    """From 32 of the tile's tokens, and the row of `block_mask` of its first token and head."""
    batch, head_set, tile = split_item(p, item)
    kv_head, member = ptx.divide(head_set, ptx.ceil_divide(p.group, p.tile_heads))
    head, first = kv_head * p.group + member * p.tile_heads, tile * p.tile_tokens
    lane = cute.arch.lane_idx()
    token = first + (lane * ptx.minimum(p.query_rows - first, p.tile_tokens) >> 5)
    position = token + position_offset(p, p.query_rows, p.key_rows)
    keys = hull([Mask.of(p).keys_of(position, p.key_rows).within(read_range(p, batch, token))])
    length = ptx.maximum(keys.end - keys.first, 0)
    if p.block_mask != 0:
        kept, key = Int32(0), (mask_index(p, keys.first) + lane) * p.mask_block
        while key < keys.end:
            for _ in cutlass.range_constexpr(_LOADS):
                kept += Int32(is_block_kept(p, batch, head, first, key, key < keys.end))
                key += 32 * p.mask_block
        length = across_warp("add", kept) * p.mask_block
    return ptx.minimum(ptx.ceil_divide(length, _COST_KEYS), 2**18) + _TILE_COST


def _sort(p: Parameters) -> None:
    """A counting sort with a bin for each thread, by how many items should follow each item."""
    shared, thread = memory.shared_base(), Int32(cute.arch.thread_idx()[0])
    count = p.work_items - p.first_ordered
    places = [thread + i * _THREADS for i in range(_THREAD_ITEMS)]
    costs = [memory.load_bytes(rank_address(p, at), 4, at < count)[0] for at in places]
    memory.store(shared + 4 * thread, Int32(0))
    totals = _by_warp(shared + _TOTALS, across_warp("add", sum(costs[1:], costs[0])))
    peaks = _by_warp(shared + _PEAKS, across_warp("max", reduce(ptx.maximum, costs)))
    cute.arch.barrier()

    total, peak = across_warp("add", memory.load(totals)), across_warp("max", memory.load(peaks))
    lead = _LEAD * Float32(p.resident_blocks * count) * ptx.reciprocal(Float32(total))
    scale = _THREADS * ptx.reciprocal(cute.arch.fmax(Float32(count), lead * Float32(peak)))
    bins, ranks = [], []
    for at, cost in zip(places, costs, strict=True):
        following = cute.arch.fmax(Float32(count - at), lead * Float32(cost))
        bins.append(shared + 4 * ptx.maximum(_THREADS - 1 - ptx.truncate(following * scale), 0))
        ranks.append(_join_bin(bins[-1], at < count))
    cute.arch.barrier()

    size = memory.load(shared + 4 * thread)
    end = running_sums([size])[0]
    counts = _by_warp(shared + _COUNTS, across_warp("max", end))
    cute.arch.barrier()
    earlier = select(cute.arch.lane_idx() < thread >> 5, memory.load(counts), 0)
    memory.store(shared + 4 * thread, across_warp("add", earlier) + end - size)
    cute.arch.barrier()

    for at, own_bin, rank in zip(places, bins, ranks, strict=True):
        target = rank_address(p, memory.load(own_bin) + rank)
        memory.store(target, p.first_ordered + at, where=at < count)
    memory.store(p.work_order, Int32(0), where=thread == 0)


def _by_warp(words: Int32, value: Int32) -> Int32:
    """Stores each warp's value. Lane n gets the address of warp n's."""
    memory.store(words + 4 * (cute.arch.thread_idx()[0] >> 5), value, where=first_lane())
    return words + 4 * cute.arch.lane_idx()


@cute.jit
def _join_bin(address: Int32, exists: Boolean) -> Int32:
    rank = Int32(0)
    if exists:
        rank = memory.atomic_increment(address)
    return rank
