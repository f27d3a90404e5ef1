"""The warp that claims tiles and loads them."""

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from aot_build.declaration import Parameters

from ...hardware import memory, tma
from ...hardware.shared_memory import Buffer
from ...hardware.warp import uniform
from .. import workspace
from ..tile import Step, Tile, first_band, read_tile, write_tile
from .config import Inputs

STEP = ("q", "grad_out", "statistics")


def await_tile(shared: Inputs, number: Int32) -> Int32:
    """Waits for a tile's record, and returns its number of steps."""
    shared.records.pipeline.wait_full(number)
    return uniform(memory.load(shared.records.slot_address(number)))


@cute.jit
def load_tiles(config: Constexpr, p: Parameters, shared: Inputs, load: Constexpr) -> None:
    """A tile is claimed only once the one before is all loaded, which keeps the order balanced.

    `load` has the parameters of `load_tile`.
    """
    number, loaded, iteration, record = Int32(0), Int32(0), Int32(0), Int32(0)
    more = Boolean(True)
    while more:
        shared.records.pipeline.wait_empty(number)
        claimed, record = shared.steps_of(config, p).claim(record, iteration)
        write_tile(shared.records.slot_address(number), claimed)
        shared.records.pipeline.publish(number)
        tile = read_uniformly(shared, number)
        if tile.steps > 0:
            load(config, p, shared, tile, loaded, iteration)
            loaded, iteration = loaded + 1, iteration + tile.steps
        more = tile.steps >= 0
        number += 1


@cute.jit
def load_tile(
    config: Constexpr, p: Parameters, shared: Inputs, tile: Tile, loaded: Int32, first: Int32
) -> None:
    """`loaded` counts the earlier tiles that had steps, and `first` those steps."""
    steps, end = shared.steps_of(config, p), first + tile.steps
    step = steps.current(Step.at(tile.top_row), first)
    load_keys(p, "k", shared.k, loaded, tile)
    steps.list_next(tile, first, end)
    load_step(config, p, shared, first, tile, step, STEP)
    load_keys(p, "v", shared.v, loaded, tile)
    for iteration in cutlass.range(first + 1, end, unroll=1):
        steps.list_next(tile, iteration, end)
        step = steps.current(step.following(p, config.tile_rows), iteration)
        load_step(config, p, shared, iteration, tile, step, STEP)


def read_uniformly(shared: Inputs, number: Int32) -> Tile:
    return Tile(*map(uniform, read_tile(shared.records.slot_address(number))))


@cute.jit
def load_keys(p: Parameters, name: Constexpr, buffer: Buffer, iteration: Int32, tile: Tile) -> None:
    barrier = buffer.pipeline.expect(iteration, buffer.tile.size)
    run = tma.RowRun(tile.key_row, tile.keys, tile.kv_head, tile.batch)
    with cute.arch.elect_one():
        _load_boxes(p, name, buffer, iteration, run, barrier)


@cute.jit
def load_step(
    config: Constexpr,
    p: Parameters,
    shared: Constexpr,
    iteration: Int32,
    tile: Tile,
    step: Step,
    names: Constexpr,
) -> None:
    """Fills those of `shared`'s buffers that are named. They have one pipeline."""
    first, count = tile.query_start + step.row, tile.query_length - step.row
    run = tma.RowRun(first, count, tile.first_head + step.member, tile.batch)
    statistics = p.statistics + first_band(config, p, tile, step) * workspace.STATISTICS_BYTES
    buffers = {name: getattr(shared, name) for name in names}
    size = sum([buffer.tile.size for buffer in buffers.values()])
    barrier = buffers[names[0]].pipeline.expect(iteration, size)
    with cute.arch.elect_one():
        _start_loads(p, buffers, iteration, run, statistics, barrier)


def _start_loads(
    p: Parameters,
    buffers: dict[str, Buffer],
    iteration: Int32,
    run: tma.RowRun,
    statistics: Int64,
    barrier: Int32,
) -> None:
    for name, buffer in buffers.items():
        if name == "statistics":
            tma.load_bulk(buffer.slot_address(iteration), statistics, buffer.tile.size, barrier)
        else:
            _load_boxes(p, name, buffer, iteration, run, barrier)


def _load_boxes(
    p: Parameters, name: str, buffer: Buffer, iteration: Int32, run: tma.RowRun, barrier: Int32
) -> None:
    for box in range(buffer.tile.boxes):
        target = buffer.slot_address(iteration) + box * buffer.tile.box_bytes
        tma.load_rows(p, name, box * buffer.tile.span // 2, run, target, barrier)
