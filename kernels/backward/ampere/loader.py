"""The thread block's cp.async loads. Rows and columns past the end become zeros, unread."""

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from aot_build.declaration import Parameters

from ...common.arrays import address_in
from ...common.rows import RowLoader
from ...hardware import memory
from .. import workspace
from ..tile import Step, Tile, first_band
from .config import Config, Matrix, SharedStorage


def load_keys(config: Config, p: Parameters, shared: SharedStorage, tile: Tile) -> None:
    place = {"batch": tile.batch, "row": tile.key_row, "head": tile.kv_head}
    _load(config, p, "k", shared.k, place, tile.keys, p.dim)
    _load(config, p, "v", shared.v, place, tile.keys, p.value_dim)


@cute.jit
def load_step(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    tile: Tile,
    step: Step,
    iteration: Int32,
) -> None:
    stage = shared.stage(iteration)
    row, head = tile.query_start + step.row, tile.first_head + step.member
    place, rows = {"batch": tile.batch, "row": row, "head": head}, tile.query_length - step.row
    _load(config, p, "q", stage.q, place, rows, p.dim)
    _load(config, p, "grad_out", stage.grad_out, place, rows, p.value_dim)
    byte = cute.arch.thread_idx()[0] * 16
    if byte < shared.band_bytes:
        statistics = p.statistics + first_band(config, p, tile, step) * workspace.STATISTICS_BYTES
        memory.copy_vector(stage.statistics + byte, statistics + Int64(byte), Boolean(True))


def await_loads() -> None:
    memory.await_copies()
    cute.arch.barrier()


@cute.jit
def _load(
    config: Constexpr,
    p: Parameters,
    name: Constexpr,
    matrix: Matrix,
    place: Constexpr,
    rows: Int32,
    width: Int32,
) -> None:
    size, thread = config.item_bytes, cute.arch.thread_idx()[0]
    threads = min(config.threads, matrix.tile.box_bytes // memory.VECTOR_BYTES)
    if (thread < threads) | (threads == config.threads):
        loader = RowLoader(matrix.tile, thread, threads)
        own = address_in(p, name, size, **place | {"row": place["row"] + loader.row})
        sources = loader.evenly_spaced(own, getattr(p, f"{name}_row_stride") * size, rows)
        loader.copy(matrix.address, sources, size * width)
