"""The warp that loads keys, values and bias, a block at a time, from a tile's last block back."""

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common.mask import KeyBlocks, Mask
from ...common.paging import locate_key
from ...hardware import memory, ptx
from ...hardware.ptx import select
from ...hardware.shared_memory import Buffer
from ...hardware.tma import RowRun, load_rows
from ...hardware.warp import uniform
from .block_list import release_entry
from .config import Config, SharedStorage
from .gather import gather_block, publish_gathered
from .modifiers import load_bias
from .tile import Tile, await_tile, read_tile, skew_of

_LOOKAHEAD_BLOCKS = 3  # the time that choosing the next tile and loading its queries may take


@cute.jit
def load_blocks(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
    number, iteration = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        tile = Tile(*map(uniform, read_tile(shared, number)))
        wanted_at = ptx.minimum(blocks, _LOOKAHEAD_BLOCKS)
        while blocks > 0:
            shared.tile_wanted.release(number, where=blocks == wanted_at)
            blocks -= 1
            key = KeyBlocks(tile.first_key, config.tile_keys).key(blocks)
            if p.box_rows != 0:
                _load_block(config, p, shared, iteration, tile, key)
            else:
                _take_small_pages(config, p, shared, iteration, tile, key)
            iteration += 1
        number += 1
        blocks = await_tile(shared, number)
    if const_expr(config.converts):
        memory.await_copies()


@cute.jit
def load_listed_block(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    """The loader's step where it follows block_list.py."""
    if p.box_rows != 0:
        _load_block(config, p, shared, iteration, tile, key)
    else:
        _take_small_pages(config, p, shared, iteration, tile, key)
    release_entry(config, shared, iteration)


def _load_block(
    config: Config, p: Parameters, shared: SharedStorage, iteration: Int32, tile: Tile, key: Int32
) -> None:
    # Looking the page up before the wait for a free slot hides the table's latency.
    run = _first_run(p, tile, key)
    _load(config, p, "k", shared.k_loaded, iteration, tile, key, run)
    if config.modifiers:
        load_bias(config, p, shared, iteration, tile, key)
    _load(config, p, "v", shared.v_loaded, iteration, tile, key, run)


def _take_small_pages(
    config: Config, p: Parameters, shared: SharedStorage, iteration: Int32, tile: Tile, key: Int32
) -> None:
    """gather.py says which warp has which part. No paged call has a bias."""
    for name in "kv":
        if config.converts:
            gather_block(config, p, shared, name, iteration, tile, key)
        else:
            publish_gathered(shared, name, iteration)


@cute.jit
def _first_run(p: Parameters, tile: Tile, key: Int32) -> RowRun:
    """What one box holds: the whole block or, for each lane, a part that lies in one page."""
    run = RowRun(tile.key_start + key, tile.key_end - key, tile.kv_head, tile.key_batch)
    if p.page_table != 0:
        run = _paged_run(p, tile, key + cute.arch.lane_idx() * p.box_rows)
    return run


def _paged_run(p: Parameters, tile: Tile, key: Int32) -> RowRun:
    """A run before the window is zeros, since its page may have been freed."""
    first = Mask.of(p).keys_of(tile.position, tile.key_end).first
    end = select(key + p.box_rows > first, tile.key_end, 0)
    page, row = locate_key(p, tile.key_batch, tile.key_start + key, tile.key_start + end)
    return RowRun(row, end - key, tile.kv_head, page)


@cute.jit
def _load(
    config: Constexpr,
    p: Parameters,
    name: Constexpr,
    buffer: Buffer,
    iteration: Int32,
    tile: Tile,
    key: Int32,
    run: RowRun,
) -> None:
    barrier = buffer.pipeline.expect(iteration, buffer.tile.size)
    if p.page_table == 0:
        with cute.arch.elect_one():
            _load_run(config, p, name, buffer, run, buffer.slot_address(iteration), barrier)
    else:
        cute.arch.sync_warp()
        row = cute.arch.lane_idx() * p.box_rows
        while row < config.tile_keys:
            target = buffer.slot_address(iteration) + row * buffer.tile.span
            _load_run(config, p, name, buffer, run, target, barrier)
            row += 32 * p.box_rows
            if row < config.tile_keys:
                run = _paged_run(p, tile, key + row)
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
