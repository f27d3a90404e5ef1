"""How tiles of dQ reach dq_accum: from shared memory by a warp of their own, or from registers."""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute, range_constexpr

from aot_build.declaration import Parameters

from ...common.arrays import address_in
from ...hardware import memory, ptx, tma, wgmma
from ...hardware.formats import pack_pair
from ...hardware.pipeline import fence_after_acquire
from ...hardware.ptx import select
from .. import workspace
from ..output import store_query_gradient
from ..steps import Steps
from ..tile import Step, Tile, dq_rows, semaphore_of, semaphore_signal, semaphore_wait
from ..workspace import FRAGMENT_BYTES, ROWS, DqRows
from .config import DQ_ROWS, Config, SharedStorage
from .producers import await_tile, read_uniformly

_OWN_BARRIER = 5  # a named barrier, plus the consumer's index


@cute.jit
def add_dq_tiles(config: Constexpr, p: Parameters, shared: SharedStorage, consumer: Int32) -> None:
    """The first tile to reach a block stores its dQ. The others wait for that, and add theirs.
    If there are no others, it may write grad_q itself.

    A step is signalled during the next, since to wait for its completion and then for the signal's
    fence takes longer than the consumers' step. But in a fixed order, tiles with one head follow
    each other so closely that the delay cost 7%. With four heads it gained 12%.
    """
    pipeline, is_first_lane = shared.dq_tile_pipeline(consumer), cute.arch.lane_idx() == 0
    source = shared.dq_tiles + consumer * config.dq_tile_bytes
    signals_at_once = (p.deterministic != 0) & (p.set_heads == 1)
    down, across = config.dq_tile_of(consumer)
    steps, number, iteration = shared.steps_of(config, p), Int32(0), Int32(0)
    while await_tile(shared, number) >= 0:
        tile = read_uniformly(shared, number)
        shared.records.pipeline.release(number)
        step, end = Step.at(tile.top_row), iteration + tile.steps
        unsignalled = Int64(0)  # the semaphore of the step before, if a tile will wait for it
        while iteration != end:
            step = steps.current(step, iteration)
            semaphore = semaphore_of(config, p, tile, step, consumer)
            stores = step.row >= tile.follows_below
            if stores & (tile.stored_keys <= config.tile_keys) & (p.may_finish_dq != 0):
                pipeline.wait_full(iteration)
                _finish(config, p, tile, step, consumer, source)
                pipeline.release(iteration)
                memory.store(semaphore, Int32(workspace.IS_FINAL), where=is_first_lane)
            else:
                rows = dq_rows(config, p, tile, step).after(
                    down * (DQ_ROWS // ROWS), config.head_dim
                )
                semaphore_wait(semaphore, tile, step, steps.tiles_to_await(tile, step, Int32(1)))
                fence_after_acquire(~stores)
                pipeline.wait_full(iteration)
                _start_adding(config, rows, across * config.dq_columns, source, stores)
                if unsignalled != 0:
                    tma.await_bulk(pending=1)
                    semaphore_signal(unsignalled, tile.number, is_first_lane)
                unsignalled = select(stores | (p.deterministic != 0), semaphore, 0)
                tma.await_bulk(reads_only=True)
                pipeline.release(iteration)
                if signals_at_once:
                    tma.await_bulk()
                    semaphore_signal(semaphore, tile.number, is_first_lane)
                    unsignalled = Int64(0)
            step, iteration = step.following(p, config.tile_rows), iteration + 1
        if unsignalled != 0:
            tma.await_bulk()
            semaphore_signal(unsignalled, tile.number, is_first_lane)
        number += 1
    tma.await_bulk()


@cute.jit
def _finish(
    config: Constexpr, p: Parameters, tile: Tile, step: Step, consumer: Int32, source: Int32
) -> None:
    """Scales and rounds a tile of dQ into grad_q. A lane takes 4 of 16 columns, in two rows."""
    lane, (down, across) = cute.arch.lane_idx(), config.dq_tile_of(consumer)
    first_row, first_column = step.row + down * DQ_ROWS, across * config.dq_columns
    columns = ptx.minimum(p.dim - first_column, config.dq_columns)
    source += (lane >> 2) * 64 + (lane & 1) * 32 + (lane & 2) * (FRAGMENT_BYTES // 2)
    place = {"batch": tile.batch, "head": tile.first_head + step.member}
    end = ptx.minimum(tile.query_length, first_row + DQ_ROWS)
    for band_row in cutlass.range(first_row, end, ROWS, unroll=1):
        row, own = band_row + (lane >> 2), (lane & 3) * 4
        target = address_in(p, "grad_q", 2, row=tile.query_start + row, **place)
        target += Int64((first_column + own) * 2)
        for done in cutlass.range(0, columns, 16, unroll=1):
            start = source + done * (FRAGMENT_BYTES // 8)
            pairs = [memory.load_vector(start + 16 * i, Float32, 4) for i in (0, 1)]
            for r in range_constexpr(2):
                words = [
                    pack_pair(config.dtype, x[2 * r] * tile.scale, x[2 * r + 1] * tile.scale)
                    for x in pairs
                ]
                address = target + Int64(done * 2) + p.grad_q_row_stride * (16 * r)
                memory.store(address, *words, where=(row + 8 * r < end) & (done + own < columns))
        source += config.dq_columns * ROWS * 4


@cute.jit
def _start_adding(
    config: Constexpr, rows: DqRows, column: Int32 | int, source: Int32, stores: Boolean
) -> None:
    """The first lane gives TMA the whole bands. The warp itself adds a short one."""
    size, pitch = config.dq_columns * ROWS * 4, config.head_dim * ROWS * 4
    target = rows.address + Int64(column * (FRAGMENT_BYTES // 8))
    if cute.arch.lane_idx() == 0:
        if (rows.count >= DQ_ROWS) & ~stores:
            for band in range_constexpr(DQ_ROWS // ROWS):
                tma.add_bulk(target + band * pitch, source + band * size, size)
        else:
            for band in range_constexpr(DQ_ROWS // ROWS):
                if rows.count >= (band + 1) * ROWS:
                    _copy_band(target + band * pitch, source + band * size, size, stores)
        tma.commit_bulk()
    if (rows.count > 0) & (rows.count < DQ_ROWS) & (rows.count & ROWS - 1 != 0):
        _add_short_band(config, rows, column, source, stores)
    cute.arch.sync_warp()


@cute.jit
def _copy_band(target: Int64, source: Int32, size: Constexpr, stores: Boolean) -> None:
    if stores:
        tma.store_bulk(target, source, size)
    else:
        tma.add_bulk(target, source, size)


@cute.jit
def _add_short_band(
    config: Constexpr, rows: DqRows, column: Int32 | int, source: Int32, stores: Boolean
) -> None:
    band = ptx.divide(rows.count, ROWS)[0]
    own = workspace.short_band_rows(rows.after(band, config.head_dim), config.head_dim)
    source += band * (config.dq_columns * ROWS * 4) + cute.arch.lane_idx() * 16
    for done in cutlass.range(0, config.dq_columns, 8, unroll=1):
        fragment = memory.load_vector(source + done * (FRAGMENT_BYTES // 8), Float32, 4)
        _add_or_store(own, column + done, fragment, stores)


def _add_or_store(
    own: list[tuple[Int64, Boolean]], column: Int32, fragment: list[Float32], stores: Boolean
) -> None:
    added = [(address, exists & ~stores) for address, exists in own]
    workspace.add_to_short_band(added, column, fragment, words=2)
    for r, (address, exists) in enumerate(own):
        pair = fragment[2 * r : 2 * r + 2]
        memory.store(address + Int64(column * 4), *pair, where=exists & stores)


@cute.jit
def add_from_registers(
    config: Constexpr,
    p: Parameters,
    steps: Steps,
    tile: Tile,
    step: Step,
    consumer: Int32 | int,
    column: Int32 | int,
    results: Constexpr,
) -> None:
    """A consumer adds `results`, which lie side by side from `column` on."""
    thread = cute.arch.thread_idx()[0] % wgmma.THREADS
    if p.deterministic != 0:
        tiles = steps.tiles_to_await(tile, step, Int32(0))
        semaphore_wait(semaphore_of(config, p, tile, step, consumer), tile, step, tiles)
    rows = dq_rows(config, p, tile, step).after(thread >> 5, config.head_dim)
    if rows.count >= ROWS:
        _add_to_band(rows, column, results)
    elif rows.count > 0:
        _add_to_short_band(config, rows, column, results)
    if p.deterministic != 0:
        synchronize(consumer)
        semaphore_signal(semaphore_of(config, p, tile, step, consumer), tile.number, thread == 0)


def synchronize(consumer: Int32 | int) -> None:
    """Waits for the consumer's own four warps."""
    cute.arch.barrier(barrier_id=_OWN_BARRIER + consumer, number_of_threads=wgmma.THREADS)


def _fragments(results: list[cute.Tensor]) -> list[list[Float32]]:
    values = [result[i] for result in results for i in range(cute.size(result))]
    return [values[first : first + 4] for first in range(0, len(values), 4)]


def _add_to_band(rows: DqRows, column: Int32 | int, results: list[cute.Tensor]) -> None:
    own = rows.address + Int64(column * (FRAGMENT_BYTES // 8) + cute.arch.lane_idx() * 16)
    for index, fragment in enumerate(_fragments(results)):
        memory.atomic_add(own + index * FRAGMENT_BYTES, *fragment)


def _add_to_short_band(
    config: Config, rows: DqRows, column: Int32 | int, results: list[cute.Tensor]
) -> None:
    rows = rows._replace(address=rows.address + Int64(column * 4))
    own = workspace.short_band_rows(rows, config.head_dim)
    for index, fragment in enumerate(_fragments(results)):
        workspace.add_to_short_band(own, 8 * index, fragment, words=2)


@cute.jit
def finish_from_registers(
    config: Constexpr, p: Parameters, tile: Tile, step: Step, warp: Int32, result: cute.Tensor
) -> None:
    """A consumer's warp writes its part of grad_q, for a block that no other tile reaches."""
    column = (warp >> 2) * config.dq_columns
    store_query_gradient(config.dtype, p, tile, step, (warp & 3) * ROWS, column, result)
    is_first = (warp == 0) & (cute.arch.lane_idx() == 0)
    memory.store(semaphore_of(config, p, tile, step, 0), Int32(workspace.IS_FINAL), where=is_first)
