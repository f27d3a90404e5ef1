"""Loads a block of keys, values or bias by TMA, in one box or in one for each page."""

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common.mask import Mask
from ...common.paging import locate_key
from ...hardware.ptx import select
from ...hardware.shared_memory import Buffer
from ...hardware.tma import RowRun, load_rows
from .config import Config, SharedStorage
from .modifiers import load_bias
from .tile import Tile, skew_of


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
    _load_whole(config, p, "k", shared.k_loaded, iteration, run)
    if const_expr(config.modifiers):
        load_bias(config, p, shared, iteration, tile, key)
    _load_whole(config, p, "v", shared.v_loaded, iteration, run)


@cute.jit
def _load_whole(
    config: Constexpr, p: Parameters, name: Constexpr, buffer: Buffer, iteration: Int32, run: RowRun
) -> None:
    barrier = buffer.pipeline.expect(iteration, buffer.tile.size)
    with cute.arch.elect_one():
        _load_run(config, p, name, buffer, run, buffer.slot_address(iteration), barrier)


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
        _load_boxes(config, p, name, shared.loaded(name), iteration, run)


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
    run: RowRun,
) -> None:
    """Each lane loads a run of the block that lies in one page."""
    barrier = buffer.pipeline.expect(iteration, buffer.tile.size)
    cute.arch.sync_warp()
    row = cute.arch.lane_idx() * p.box_rows
    if row < config.tile_keys:
        target = buffer.slot_address(iteration) + row * buffer.tile.span
        _load_run(config, p, name, buffer, run, target, barrier)
    cute.arch.sync_warp()


def _load_run(
    config: Config,
    p: Parameters,
    name: str,
    buffer: Buffer,
    run: RowRun,
    target: Int32,
    barrier: Int32,
) -> None:
    layout = buffer.tile
    columns = layout.span // config.loaded_bytes
    skew = skew_of(config, p, run.head)
    for box in range(layout.boxes):
        place = target + box * layout.box_bytes
        load_rows(p, name, box * columns - skew, run, place, barrier, p.key_policy)
