"""Loads a block of keys, values or bias by TMA, in one box or in one for each page."""

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common.mask import Mask
from ...common.paging import locate_key
from ...common.warmup import warm_cache
from ...hardware.ptx import select
from ...hardware.shared_memory import Buffer
from ...hardware.tma import RowRun, cache_policy, load_rows
from .config import Config, SharedStorage
from .modifiers import load_bias
from .tile import Tile, skew_of


def prefetch_keys(config: Config, p: Parameters, warp: Int32) -> None:
    """The consumers call it, while the scheduler looks for their first tile."""
    thread = (cute.arch.block_idx()[0] * config.consumer_warps + warp) * 32 + cute.arch.lane_idx()
    warm_cache(p, thread, (p.key_width, p.value_width), config.head_dim, config.loaded_bytes)


@cute.jit
def load_unpaged(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    run = RowRun(tile.key_start + key, tile.key_end - key, tile.kv_head, tile.key_batch)
    _load_whole(config, p, "k", shared.k_loaded, iteration, tile, run)
    if const_expr(config.modifiers):
        load_bias(config, p, shared, iteration, tile, key)
    _load_whole(config, p, "v", shared.v_loaded, iteration, tile, run)


@cute.jit
def _load_whole(
    config: Constexpr,
    p: Parameters,
    name: Constexpr,
    buffer: Buffer,
    iteration: Int32,
    tile: Tile,
    run: RowRun,
) -> None:
    barrier = buffer.pipeline.expect(iteration, buffer.tile.size)
    with cute.arch.elect_one():
        _load_run(config, p, name, buffer, tile, run, buffer.slot_address(iteration), barrier)


def load_pages(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    names: str,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    """Loads "k", "v" or "kv". No paged call has a bias."""
    # Looking the page up before the wait for a free slot hides the table's latency.
    run = _paged_run(p, tile, key + cute.arch.lane_idx() * p.box_rows)
    for name in names:
        _load_boxes(config, p, name, shared.loaded(name), iteration, tile, run)


def _paged_run(p: Parameters, tile: Tile, key: Int32) -> RowRun:
    """A run before the window is zeros, since its page may have been freed."""
    first = Mask.of(p).keys_of(tile.position, tile.key_end).first
    end = select(key + p.box_rows > first, tile.key_end, 0)
    page, row = locate_key(p, tile.key_batch, tile.key_start + key, tile.key_start + end)
    return RowRun(row, end - key, tile.kv_head, page)


@cute.jit
def _load_boxes(
    config: Constexpr,
    p: Parameters,
    name: Constexpr,
    buffer: Buffer,
    iteration: Int32,
    tile: Tile,
    run: RowRun,
) -> None:
    """Each lane loads a run of the block that lies in one page."""
    barrier = buffer.pipeline.expect(iteration, buffer.tile.size)
    cute.arch.sync_warp()
    row = cute.arch.lane_idx() * p.box_rows
    if row < config.tile_keys:
        target = buffer.slot_address(iteration) + row * buffer.tile.span
        _load_run(config, p, name, buffer, tile, run, target, barrier)
    cute.arch.sync_warp()


def _load_run(
    config: Config,
    p: Parameters,
    name: str,
    buffer: Buffer,
    tile: Tile,
    run: RowRun,
    target: Int32,
    barrier: Int32,
) -> None:
    layout = buffer.tile
    columns = layout.span // config.loaded_bytes
    skew = skew_of(config, p, run.head)
    policy = cache_policy(evicts_first=tile.streams_keys != 0)
    for box in range(layout.boxes):
        place = target + box * layout.box_bytes
        load_rows(p, name, box * columns - skew, run, place, barrier, policy)
