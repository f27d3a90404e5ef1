"""Gathers the rows of small pages by cp.async, since TMA issues small boxes too slowly.

A gathering warp never waits for its copies: the warp that passes the slot on does. It shares its
scheduler with a warp of each consumer, and so each of its instructions delays them.
"""

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common.arrays import address_in
from ...common.mask import Mask, Span
from ...common.paging import locate_key
from ...common.parameters import Group, strided
from ...common.rows import RowLoader
from ...hardware import mbarrier, ptx
from .config import Config, SharedStorage
from .tile import Tile

GATHERED: Group = {
    **strided("k", "batch", "row", "head"),
    **strided("v", "batch", "row", "head"),
    "key_width": "i32",
    "value_width": "i32",
    "is_near": "i32",  # whether each head's rows span under 2^32 vectors
}


@cute.jit
def gather_block(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    name: Constexpr,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    """Each lane finds one key in every 32, before the slot is free."""
    buffer, width = shared.loaded(name), p.key_width if const_expr(name == "k") else p.value_width
    live = Span(Mask.of(p).keys_of(tile.position, tile.key_end).first, tile.key_end).shifted(-key)
    is_whole = live.holds(0, config.tile_keys) & (p.is_near != 0)
    if is_whole & (config.loaded_bytes * width == buffer.tile.row_bytes):
        _gather_whole(config, p, shared, name, iteration, tile, key)
    else:
        _gather_part(config, p, shared, name, iteration, tile, key, live, width)
    mbarrier.arrive_after_copies(shared.landed[name].full_barrier(iteration))


def _row_loader(config: Config, shared: SharedStorage, name: str) -> RowLoader:
    """On Hopper, shorter runs gained 21% with FP8, and lost 2% to 5% with wide 16-bit rows."""
    tile = shared.loaded(name).tile
    run_bytes = 64 if config.converts or tile.boxes == 1 else 128
    return RowLoader(tile, cute.arch.lane_idx(), most_run_bytes=run_bytes)


def _gather_whole(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    name: str,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    """The usual block, with no predicates and with offsets of 32 bits."""
    buffer, loader = shared.loaded(name), _row_loader(config, shared, name)
    page_vectors, row_vectors = (
        Int32(getattr(p, f"{name}_{axis}_stride") * config.loaded_bytes >> 4)
        for axis in ("batch", "row")
    )
    found = []
    for first in range(0, config.tile_keys, 32):
        own = first + loader.nearby_row()
        if first + 32 > config.tile_keys:
            own = ptx.minimum(own, config.tile_keys - 1)
        found.append(locate_key(p, tile.key_batch, tile.key_start + key + own, None))
    offsets = [page * page_vectors + row * row_vectors for page, row in found]
    base = address_in(p, name, config.loaded_bytes, head=tile.kv_head)
    buffer.pipeline.wait_empty(iteration)
    rows = loader.gathered_nearby(base, offsets)
    loader.copy_vectors(buffer.slot_address(iteration), rows, whole_lines=True)


def _gather_part(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    name: str,
    iteration: Int32,
    tile: Tile,
    key: Int32,
    live: Span,
    width: Int32,
) -> None:
    """Any other block. Keys outside `live`, and columns from `width` on, become zeros."""
    buffer, loader = shared.loaded(name), _row_loader(config, shared, name)
    lane, start, end = cute.arch.lane_idx(), tile.key_start + key, tile.key_start + tile.key_end
    found = [
        locate_key(p, tile.key_batch, start + first + lane, end)
        for first in range(0, config.tile_keys, 32)
    ]
    addresses = [
        address_in(p, name, config.loaded_bytes, batch=page, row=row, head=tile.kv_head)
        for page, row in found
    ]
    buffer.pipeline.wait_empty(iteration)
    rows, row_bytes = loader.gathered(addresses, live), config.loaded_bytes * width
    loader.copy(buffer.slot_address(iteration), rows, row_bytes, whole_lines=True)


def publish_gathered(shared: SharedStorage, name: str, iteration: Int32) -> None:
    """Passes rows that need no conversion on to wgmma. One warp calls it."""
    shared.landed[name].wait_full(iteration)
    shared.loaded(name).pipeline.publish(iteration)
