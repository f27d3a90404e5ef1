"""The warps that rewrite FP8 blocks between their load and their product."""

from collections.abc import Callable
from itertools import product

from cutlass import Constexpr, Int32, const_expr, cute, select_

from aot_build.declaration import Parameters

from ...hardware import memory, ptx
from ...hardware.formats import widen_fp8
from ...hardware.ptx import select
from ...hardware.shared_memory import Buffer
from .config import Config, SharedStorage
from .gather import publish_gathered
from .tile import follow_tiles

_LOADS_AHEAD = 2  # a third spills from 32 registers


def convert_blocks(config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
    follow_tiles(config, shared, lambda iteration, *_: _take(config, p, shared, iteration, warp))


@cute.jit
def _take(
    config: Constexpr, p: Parameters, shared: SharedStorage, iteration: Int32, warp: Int32
) -> None:
    if const_expr(config.fp8_cache):
        _convert(config, p, shared, "k", _widen, iteration, warp)
        _convert(config, p, shared, "v", _widen, iteration, warp)
    else:
        if (p.box_rows == 0) & (warp == 0):
            publish_gathered(shared, "k", iteration)
        _convert(config, p, shared, "v", _transpose, iteration, warp)


def _convert(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    name: str,
    rewrite: Callable[[Config, Buffer, Buffer, Int32, Int32], None],
    iteration: Int32,
    warp: Int32,
) -> None:
    source, target = shared.loaded(name), shared.k if name == "k" else shared.v
    barriers = select(p.box_rows == 0, shared.landed[name].barriers, source.pipeline.barriers)
    source.pipeline.at(barriers).wait_full(iteration)
    target.pipeline.wait_empty(iteration)
    rewrite(config, source, target, iteration, warp)
    target.pipeline.publish(iteration)
    source.pipeline.release(iteration, needs_fence=False)  # publishing has fenced the loads too


def _widen(config: Config, source: Buffer, target: Buffer, iteration: Int32, warp: Int32) -> None:
    """Widens to float16. A lane takes a row, so the swizzle spreads them over banks."""
    lane, own = cute.arch.lane_idx(), warp * 16
    read = source.slot_address(iteration) + source.tile.offset(lane, own)
    write = target.slot_address(iteration) + target.tile.offset(lane, 2 * own)
    columns = range(0, source.tile.row_bytes, config.converter_warps * 16)
    steps = list(product(range(0, config.tile_keys, 32), columns))

    def load(row: int, byte: int) -> list[Int32]:
        return memory.load_vector(source.tile.moved(read, row, byte), Int32, 4)

    ahead = _LOADS_AHEAD + (config.registers[0] > 32)
    loaded = [load(*step) for step in steps[:ahead]]
    for index, (row, byte) in enumerate(steps):
        if index + ahead < len(steps):
            loaded.append(load(*steps[index + ahead]))
        wide = [pair for word in loaded[index] for pair in widen_fp8("float16", word)]
        memory.store(target.tile.moved(write, row, 2 * byte), *wide[:4])
        memory.store(target.tile.moved(write, row, 2 * byte + 16), *wide[4:])
    cute.arch.sync_warp()


def _transpose(
    config: Config, source: Buffer, target: Buffer, iteration: Int32, warp: Int32
) -> None:
    """Transposes V, 16 dims by 32 keys at a time, into the key order of `pack_as_operand`.

    A transposing load gives lane 4g + t dims 2g and 2g + 1 of keys 2t and 2t + 1. Two of them make
    one word for each dim. The upper half of the lanes stores its odd dim first, or rows 0 and 8 of
    one matrix would share their banks.
    """
    lane = cute.arch.lane_idx()
    selector = Int32(select_(lane < 16, 0x6420, 0x7531))
    own_dim = warp * 16 + 2 * (lane & 7) + (((lane >> 3) ^ (lane >> 2)) & 1)
    read = source.slot_address(iteration) + source.tile.offset(lane, warp * 16)
    write = target.slot_address(iteration) + target.tile.offset(own_dim, (lane >> 4) * 16)
    dims = range(0, config.value_dim, config.converter_warps * 16)
    steps = list(product(dims, range(0, config.tile_keys, 32)))

    def load(dim: int, key: int) -> list[Int32]:
        return memory.load_matrices(source.tile.moved(read, key, dim), 4, transpose=True)

    loaded = [load(*step) for step in steps[:_LOADS_AHEAD]]
    for index, (dim, key) in enumerate(steps):
        regrouped = _regroup(loaded[index], selector)
        if index + _LOADS_AHEAD < len(steps):
            loaded.append(load(*steps[index + _LOADS_AHEAD]))
        memory.store_matrices(target.tile.moved(write, dim, key), regrouped)


def _regroup(words: list[Int32], selector: Int32) -> list[Int32]:
    picks = (selector, selector ^ 0x1111)
    return [ptx.permute_bytes(words[i], words[i + 1], pick) for i in (0, 2) for pick in picks]
