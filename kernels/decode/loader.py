"""Fills a slot with a block of K and V.

On Hopper, TMA loads the blocks whose keys are all wanted. The others, and all blocks on Ampere or
with small pages, go through cp.async, which puts zeros in place of keys that may hold NaN.
"""

from itertools import product
from typing import NamedTuple

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ..common.arrays import address_in
from ..common.mask import Span
from ..common.paging import locate_slot, prefetch_pages
from ..common.parameters import Group, strided
from ..common.rows import RowLoader
from ..common.warmup import warm_cache
from ..hardware import mbarrier, tma
from ..hardware.ptx import select
from ..hardware.target import target_of
from .config import Config, SharedStorage

FILLING_ARRIVALS = 32  # one from each lane of the producer

CACHE: Group = {**strided("k", "batch", "row", "head"), **strided("v", "batch", "row", "head")}
MAPS: Group = {
    "k_map": "tensor_map",  # (dim, row, head, batch or page)
    "v_map": "tensor_map",
    "box_rows": "i32",  # they divide a block and a page; 0 for no TMA
    "read_once": "i32",  # so L2 should evict the keys before anything else
}


class Block(NamedTuple):
    cache_row: Int32
    kv_head: Int32
    first_key: Int32
    wanted: Span  # the slots that some query of the request sees


@cute.jit
def prefetch_cache(config: Constexpr, p: Parameters) -> None:
    """Fetches what the first loads will need, while the producers still read the lengths.

    The consumers call it, before their wait for the kernel before.
    """
    if const_expr(target_of(config).has_tma):
        if p.box_rows != 0:
            tma.prefetch_descriptor(p.k_map)
            tma.prefetch_descriptor(p.v_map)
    warp = cute.arch.block_idx()[0] * config.consumer_warps + cute.arch.warp_idx()
    prefetch_pages(p, warp, p.key_batches, p.key_rows)
    thread, widths = warp * 32 + cute.arch.lane_idx(), (p.head_dim, p.out_dim)
    warm_cache(p, thread, widths, config.head_dim, config.cache_item_bytes)


@cute.jit
def load_block(
    config: Constexpr, p: Parameters, shared: SharedStorage, iteration: Int32, block: Block
) -> None:
    if const_expr(target_of(config).has_tma):
        if (p.box_rows != 0) & block.wanted.holds(block.first_key, config.block_keys):
            _load_boxes(config, p, shared, iteration, block)
        else:
            _copy_rows(config, p, shared, iteration, block)
    else:
        _copy_rows(config, p, shared, iteration, block)


def _locate(p: Parameters, block: Block, offset: Int32, rows: int) -> tuple[Int32, Int32]:
    """A key's place in the cache, if it is among the block's first `rows`."""
    end = select(offset < rows, block.wanted.end, 0)
    return locate_slot(p, block.cache_row, block.first_key + offset, end)


@cute.jit
def _load_boxes(
    config: Constexpr, p: Parameters, shared: SharedStorage, iteration: Int32, block: Block
) -> None:
    """Each lane loads the block's rows in one page, which it finds before the slot is free."""
    lane = cute.arch.lane_idx()
    offset = lane * p.box_rows
    page, row = _locate(p, block, offset, config.block_keys)
    barrier = shared.pipeline.expect(iteration, 2 * config.tile.size)
    cute.arch.sync_warp()
    if offset < config.block_keys:
        target = shared.slot_address(iteration) + offset * config.tile.span
        _load_columns(config, p, (row, block.kv_head, page), target, barrier)
    mbarrier.arrive_many(barrier, FILLING_ARRIVALS - 1, lane == 0)
    cute.arch.sync_warp()


def _load_columns(
    config: Config, p: Parameters, corner: tuple[Int32, ...], target: Int32, barrier: Int32
) -> None:
    columns = range(0, config.head_dim, config.tile.span // config.cache_item_bytes)
    policy = tma.cache_policy(evicts_first=p.read_once != 0)
    for index, (tensor_map, column) in enumerate(product((p.k_map, p.v_map), columns)):
        place = target + index * config.tile.box_bytes
        tma.load_box(tensor_map, (column, *corner), place, barrier, policy=policy)


def _copy_rows(
    config: Config, p: Parameters, shared: SharedStorage, iteration: Int32, block: Block
) -> None:
    """Each lane finds one key in every 32. Neighbouring lanes then copy a span of its row."""
    tile, lane, size = config.tile, cute.arch.lane_idx(), config.cache_item_bytes
    found = [_locate(p, block, first + lane, tile.rows) for first in range(0, tile.rows, 32)]
    loader, live = RowLoader(tile, lane), block.wanted.shifted(-block.first_key)
    shared.pipeline.wait_empty(iteration)
    for name, width, offset in (("k", p.head_dim, 0), ("v", p.out_dim, tile.size)):
        addresses = [
            address_in(p, name, size, batch=page, row=row, head=block.kv_head)
            for page, row in found
        ]
        rows = loader.gathered(addresses, live)
        loader.copy(shared.slot_address(iteration) + offset, rows, width * size, whole_lines=True)
    mbarrier.arrive_after_copies(shared.pipeline.full_barrier(iteration))
