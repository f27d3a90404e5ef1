"""Gathers the rows of small pages by cp.async, since TMA issues small boxes too slowly.

With 16-bit keys, one warp gathers K and one V. With FP8 those two convert, and the loader gathers.
A gathering warp never waits for its copies: the warp that passes the slot on does.
"""

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from aot_build.declaration import Parameters

from ...common.arrays import address_in
from ...common.mask import KeyBlocks, Mask, Span
from ...common.paging import locate_key
from ...common.parameters import Group, strided
from ...common.rows import RowLoader
from ...hardware import mbarrier, memory
from ...hardware.warp import uniform
from .config import Config, SharedStorage
from .tile import Tile, await_tile, read_tile

GATHERED: Group = {
    **strided("k", "batch", "row", "head"),
    **strided("v", "batch", "row", "head"),
    "key_width": "i32",
    "value_width": "i32",
}


@cute.jit
def gather_blocks(config: Constexpr, p: Parameters, shared: SharedStorage, name: Constexpr) -> None:
    number, iteration = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        tile = Tile(*map(uniform, read_tile(shared, number)))
        while blocks > 0:
            blocks -= 1
            key = KeyBlocks(tile.first_key, config.tile_keys).key(blocks)
            gather_block(config, p, shared, name, iteration, tile, key)
            iteration += 1
        number += 1
        blocks = await_tile(shared, number)
    memory.await_copies()


def gather_block(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    name: str,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    """Each lane finds one key in every 32, before the slot is free. Keys outside become zeros."""
    buffer, width = shared.loaded(name), p.key_width if name == "k" else p.value_width
    item_bytes = config.loaded_bytes
    lane, start, end = cute.arch.lane_idx(), tile.key_start + key, tile.key_start + tile.key_end
    found = [
        locate_key(p, tile.key_batch, start + first + lane, end)
        for first in range(0, config.tile_keys, 32)
    ]
    addresses = [
        address_in(p, name, item_bytes, batch=page, row=row, head=tile.kv_head)
        for page, row in found
    ]
    live = Span(Mask.of(p).keys_of(tile.position, tile.key_end).first, tile.key_end).shifted(-key)
    # On an H100 the shorter runs gained 21% with FP8, and lost 4% at a 16-bit head dim of 256.
    run_bytes = 64 if config.converts or buffer.tile.boxes == 1 else 128
    loader = RowLoader(buffer.tile, lane, most_run_bytes=run_bytes)
    buffer.pipeline.wait_empty(iteration)
    is_whole = live.holds(0, config.tile_keys) & (item_bytes * width == buffer.tile.row_bytes)
    is_whole &= not config.converts  # Beside the converters, a second copy of the code spills.
    _copy(loader, buffer.slot_address(iteration), addresses, is_whole, live, item_bytes * width)
    mbarrier.arrive_after_copies(shared.landed[name].full_barrier(iteration))


@cute.jit
def _copy(
    loader: RowLoader,
    target: Int32,
    addresses: list[Int64],
    is_whole: Boolean,
    live: Span,
    row_bytes: Int32,
) -> None:
    """A whole block needs no predicates, which are a third of the instructions."""
    if is_whole:
        loader.copy(target, loader.gathered(addresses), whole_lines=True)
    else:
        loader.copy(target, loader.gathered(addresses, live), row_bytes, whole_lines=True)


def publish_gathered(shared: SharedStorage, name: str, iteration: Int32) -> None:
    """Passes rows that need no conversion on to wgmma. One warp calls it."""
    shared.landed[name].wait_full(iteration)
    shared.loaded(name).pipeline.publish(iteration)
