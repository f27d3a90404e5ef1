"""The two warps that rewrite FP8 blocks between their load and their product."""

from collections.abc import Callable

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute, range_constexpr, select_

from ...common import ptx
from ...common.formats import widen_fp8
from ...common.shared_memory import Buffer
from .layout import CONVERTER_WARPS, Config, Shared
from .tile import await_tile

_TRANSPOSED_KEYS = 128  # in one pass: their loads hold 16 of the warp's 32 or 40 registers


@cute.jit
def convert_blocks(config: Constexpr, shared: Shared, warp: Int32) -> None:
    number, item = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        end = item + blocks
        while item < end:
            if const_expr(config.fp8_cache):
                _convert(config, _widen, shared.k_loaded, shared.k, item, warp)
                _convert(config, _widen, shared.v_loaded, shared.v, item, warp)
            else:
                _convert(config, _transpose, shared.v_loaded, shared.v, item, warp)
            item += 1
        number += 1
        blocks = await_tile(shared, number)


def _convert(
    config: Config,
    rewrite: Callable[[Config, Buffer, Buffer, Int32, Int32], None],
    source: Buffer,
    target: Buffer,
    item: Int32,
    warp: Int32,
) -> None:
    source.ring.wait_full(item)
    target.ring.wait_empty(item)
    rewrite(config, source, target, item, warp)
    ptx.fence_async_proxy()
    target.ring.publish(item)
    source.ring.release(item)


@cute.jit
def _widen(config: Constexpr, source: Buffer, target: Buffer, item: Int32, warp: Int32) -> None:
    """To the query's dtype. A lane takes a row, so the swizzle spreads lanes over the banks."""
    row = warp * 32 + cute.arch.lane_idx()
    while row < config.tile_keys:
        _widen_row(config, source, target, item, row)
        row += CONVERTER_WARPS * 32
    cute.arch.sync_warp()


def _widen_row(config: Config, source: Buffer, target: Buffer, item: Int32, row: Int32) -> None:
    read, write = source.slot_address(item), target.slot_address(item)
    for byte in range(0, source.tile.row_bytes, 16):
        narrow = ptx.load_vector(read + source.tile.offset(row, byte), Int32, 4)
        wide = [pair for word in narrow for pair in widen_fp8(config.dtype, word)]
        ptx.store(write + target.tile.offset(row, 2 * byte), *wide[:4])
        ptx.store(write + target.tile.offset(row, 2 * byte + 16), *wide[4:])


def _transpose(config: Config, source: Buffer, target: Buffer, item: Int32, warp: Int32) -> None:
    for first_key in range(0, config.tile_keys, _TRANSPOSED_KEYS):
        keys = range(first_key, min(first_key + _TRANSPOSED_KEYS, config.tile_keys), 32)
        _transpose_keys(config, source, target, item, warp, tuple(keys))


@cute.jit
def _transpose_keys(
    config: Constexpr, source: Buffer, target: Buffer, item: Int32, warp: Int32, keys: Constexpr
) -> None:
    """V, 16 dims at a time, into the order of keys that `pack_as_operand` gives the weights.

    A transposing load gives lane 4g + t dims 2g and 2g + 1 of keys 2t and 2t + 1. Two of them make
    one word for each dim. The upper half of the lanes stores its odd dim first, or rows 0 and 8 of
    one matrix would share their banks.
    """
    lane = cute.arch.lane_idx()
    selector = Int32(select_(lane < 16, 0x6420, 0x7531))
    own_dim = 2 * (lane & 7) + (((lane >> 3) ^ (lane >> 2)) & 1)
    loaded = cute.make_rmem_tensor((4, len(keys)), Int32)
    for step in range_constexpr(len(keys)):
        _load_keys(source, item, keys[step], warp * 16, loaded[None, step])
    for dim in cutlass.range(warp * 16, config.value_dim, CONVERTER_WARPS * 16, unroll=1):
        # Each store makes room for a load of the next dims. The last ones load the same again.
        following = ptx.minimum(dim + CONVERTER_WARPS * 16, config.value_dim - 16)
        for step in range_constexpr(len(keys)):
            regrouped = _regroup(loaded[None, step], selector)
            _load_keys(source, item, keys[step], following, loaded[None, step])
            place = target.tile.offset(own_dim, keys[step] + (lane >> 4) * 16)
            ptx.store_matrices(
                target.slot_address(item) + dim * target.tile.span + place, regrouped
            )


def _load_keys(source: Buffer, item: Int32, key: int, dim: Int32, loaded: cute.Tensor) -> None:
    address = source.slot_address(item) + source.tile.offset(cute.arch.lane_idx(), dim)
    words = ptx.load_matrices(address + key * source.tile.span, 4, transpose=True)
    for index, word in enumerate(words):
        loaded[index] = word


def _regroup(words: cute.Tensor, selector: Int32) -> list[Int32]:
    picks = (selector, selector ^ 0x1111)
    return [ptx.permute_bytes(words[i], words[i + 1], pick) for i in (0, 2) for pick in picks]
