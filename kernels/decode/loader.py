"""Fills a slot with a block of K and V, by TMA or by cp.async. Keys past the end become zeros."""

from typing import Any, NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters

from ..common import ptx, tma
from ..common.paging import locate_key
from ..common.parameters import Group, strided
from ..support.instructions import select
from .layout import Config, Shared

_VECTOR_BYTES = 16
_EVICT_FIRST = 0x12F0000000000000  # what createpolicy.fractional.L2::evict_first returns

CACHE: Group = {**strided("k", "batch", "row", "head"), **strided("v", "batch", "row", "head")}
MAPS: Group = {
    "k_map": "tensor_map",  # (dim, row, head, end, batch or page): see tma.clipped_rows
    "v_map": "tensor_map",
    "box_rows": "i32",  # they divide a block and a page; 0 to use cp.async
    "early_blocks": "i32",  # to prefetch while the kernel before still runs; 0 if that needs a load
}


class Block(NamedTuple):
    cache_row: Int32
    kv_head: Int32
    first_key: Int32
    key_end: Int32  # of the request


def filling_arrivals(config: Config, p: Parameters) -> Int32:
    """One for TMA, and one from each lane for cp.async."""
    return select(p.box_rows != 0, Int32(1), 32) if config.is_hopper else Int32(32)


@cute.jit
def load_block(config: Constexpr, p: Parameters, shared: Shared, item: Int32, block: Block) -> None:
    if const_expr(config.is_hopper):
        if p.box_rows != 0:
            _load_boxes(config, p, shared, item, block)
        else:
            _copy_rows(config, p, shared, item, block)
    else:
        _copy_rows(config, p, shared, item, block)


@cute.jit
def _locate(p: Parameters, block: Block, key: Int32, is_wanted: Boolean) -> tuple[Int32, Int32]:
    """A key's index on the cache's first two axes."""
    page, row = block.cache_row, key
    if p.page_table != 0:
        page, row = locate_key(p, block.cache_row, key, select(is_wanted, block.key_end, 0))
    return page, row


@cute.jit
def _load_boxes(
    config: Constexpr, p: Parameters, shared: Shared, item: Int32, block: Block
) -> None:
    """Each lane loads the block's rows in one page, which it finds before the slot is free."""
    offset = cute.arch.lane_idx() * p.box_rows
    key, is_wanted = block.first_key + offset, offset < config.block_keys
    page, start = _locate(p, block, key, is_wanted)
    row, end = tma.clipped_rows(start, block.key_end - key, p.box_rows)
    barrier = shared.ring.expect(item, 2 * config.tile.size)
    cute.arch.sync_warp()
    if is_wanted:
        target = shared.slot_address(item) + offset * config.tile.span
        corner = (row, block.kv_head, end, page)
        _load_columns(config, p.k_map, corner, target, barrier)
        _load_columns(config, p.v_map, corner, target + config.tile.size, barrier)
    cute.arch.sync_warp()


def prefetch_block(config: Config, p: Parameters, block: Block) -> None:
    """Into L2, from a cache that is not paged. One lane calls it."""
    row, end = tma.clipped_rows(block.first_key, block.key_end - block.first_key, p.box_rows)
    for tensor_map in (p.k_map, p.v_map):
        for column in range(0, config.head_dim, config.tile.span // config.cache_item_bytes):
            tma.prefetch_box(tensor_map, (column, row, block.kv_head, end, block.cache_row))


def _load_columns(
    config: Config, tensor_map: Any, corner: tuple[Int32, ...], target: Int32, barrier: Int32
) -> None:
    tile = config.tile
    for box in range(tile.boxes):
        column = box * tile.span // config.cache_item_bytes
        if not config.evict_first:
            tma.load_box(tensor_map, (column, *corner), target + box * tile.box_bytes, barrier)
            continue
        text = (
            "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
            f".L2::cache_hint [$0], [$1, {ptx.registers(4, 5)}], [$2], $3;"
        )
        descriptor = Int64(tensor_map.get_ptr().toint())
        operands = (target + box * tile.box_bytes, descriptor, barrier, Int64(_EVICT_FIRST))
        ptx.asm(text, [], *operands, column, *corner)


def _copy_rows(config: Config, p: Parameters, shared: Shared, item: Int32, block: Block) -> None:
    """Each lane finds one key in every 32. Neighbouring lanes then copy a span of its row."""
    tile, lane, size = config.tile, cute.arch.lane_idx(), config.cache_item_bytes
    found = [
        _locate(p, block, block.first_key + first + lane, lane < tile.rows - first)
        for first in range(0, tile.rows, 32)
    ]
    row_lanes = tile.span // _VECTOR_BYTES
    own_row, own_byte = lane >> (row_lanes.bit_length() - 1), (lane & row_lanes - 1) * _VECTOR_BYTES
    shared.ring.wait_empty(item)
    for name, width, offset in (("k", p.head_dim, 0), ("v", p.out_dim, tile.size)):
        addresses = [_row_address(p, name, size, page, row, block.kv_head) for page, row in found]
        slot = shared.slot_address(item) + offset
        for first in range(0, tile.rows, 32 // row_lanes):
            source = _from_lane(addresses[first // 32], first % 32 + own_row) + Int64(own_byte)
            target = slot + tile.offset(own_row + first % 8, own_byte) + first // 8 * 8 * tile.span
            is_live = own_row + first < block.key_end - block.first_key
            for box in range(tile.boxes):
                is_wanted = is_live & (own_byte + box * tile.span < width * size)
                _copy(target + box * tile.box_bytes, source + box * tile.span, is_wanted)
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [], shared.ring.full_barrier(item))


def _row_address(p: Parameters, name: str, size: int, *indices: Int32) -> Int64:
    strides = [getattr(p, f"{name}_{axis}_stride") for axis in ("batch", "row", "head")]
    terms = [Int64(index) * stride for index, stride in zip(indices, strides, strict=True)]
    return getattr(p, name) + sum(terms[1:], terms[0]) * size


def _from_lane(address: Int64, lane: Int32) -> Int64:
    text = """{ .reg .b32 low, high; mov.b64 {low, high}, $1;
    shfl.sync.idx.b32 low, low, $2, 31, -1; shfl.sync.idx.b32 high, high, $2, 31, -1;
    mov.b64 $0, {low, high}; }"""
    return ptx.asm(text, [Int64], address, lane)[0]


def _copy(target: Int32, source: Int64, is_wanted: Boolean) -> None:
    """An unwanted vector is not read, and becomes zeros."""
    text = "{ .reg .pred skip; not.pred skip, $2; cp.async.cg.shared.global [$0], [$1], 16, skip; }"
    ptx.asm(text, [], target, source, is_wanted)
