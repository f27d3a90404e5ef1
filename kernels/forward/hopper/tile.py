"""The record in shared memory by which the scheduler hands a tile to the other warps."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_type_hints

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common.mask import KeyBlocks
from ...hardware import memory, ptx
from ...hardware.warp import first_lane, uniform
from .config import RECORD_BYTES, Config, SharedStorage


class Tile(NamedTuple):
    blocks: Int32  # of keys; at least 1, and 0 when there are no more tiles
    first_key: Int32  # of block 0
    key_end: Int32
    position: Int32  # of the first token among the keys
    scale: Float32  # positive
    sign: Int32  # of the true scale: -1, 0 or 1
    out_scale: Float32
    split: Int32  # 0 for the first, which carries the sinks
    batch: Int32
    first_head: Int32
    heads: Int32
    first_row: Int32  # in q and out
    tokens: Int32  # to write
    used_tokens: Int32  # the others see no key
    kv_head: Int32
    key_batch: Int32
    key_start: Int32
    slot_stride: Int32  # from a token's partial results to the next one's; 0 if it is not split
    first_slot: Int32  # of the partial results: that of this split of the first token
    streams_keys: Int32  # whether no other tile reads them, so that L2 should evict them first
    # Only the variants with patterns or dropout have the rest.
    token: Int32  # the number of the first within its sequence
    seed_low: Int32
    seed_high: Int32


_LOOKAHEAD_BLOCKS = 3  # the time that choosing the next tile and loading its queries may take
_KINDS = get_type_hints(Tile)


def skew_of(config: Config, p: Parameters, kv_head: Int32) -> Int32 | int:
    """The columns of zeros before the first of Q, K, V and the output.

    TMA takes up to twice as long over a box that starts inside a 32-byte sector, as those of every
    other head do at head dims such as 72. So they start at column -8, which it fills with zeros.
    """
    return 0 if config.converts else (kv_head & 1) * p.odd_head_skew


def _address(shared: SharedStorage, number: Int32) -> Int32:
    return shared.records + shared.record_pipeline.slot(number) * RECORD_BYTES


def publish_tile(shared: SharedStorage, number: Int32, fields: tuple[Any, ...]) -> None:
    """Writes the leading fields of the thread block's `number`th tile."""
    fields += (Int32(0),) * (len(fields) % 4 == 3)  # No store takes three words.
    for start in range(0, len(fields), 4):
        memory.store(
            _address(shared, number) + start * 4, *fields[start : start + 4], where=first_lane()
        )
    shared.record_pipeline.publish(number)


def read_tile(shared: SharedStorage, number: Int32) -> Tile:
    """The fields that go unused cost nothing, so read again rather than hold registers."""
    address = _address(shared, number)
    return Tile(*(memory.load(address + 4 * i, kind) for i, kind in enumerate(_KINDS.values())))


def await_tile(shared: SharedStorage, number: Int32) -> Int32:
    """Waits for a tile's record, and returns its number of blocks."""
    shared.record_pipeline.wait_full(number)
    return uniform(memory.load(_address(shared, number)))


@cute.jit
def follow_tiles(
    config: Constexpr,
    shared: SharedStorage,
    take: Constexpr[Callable[..., None]],
    asks: Constexpr[bool] = False,
) -> None:
    """Calls `take(iteration, tile, key)` for each block, from a tile's last back.

    One warp `asks` the scheduler for the next tile.
    """
    number, iteration = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        tile = Tile(*map(uniform, read_tile(shared, number)))
        wanted_at = ptx.minimum(blocks, _LOOKAHEAD_BLOCKS)
        for taken in cutlass.range(blocks, unroll=1):
            left = blocks - taken
            if const_expr(asks):
                shared.tile_wanted.release(number, where=left == wanted_at)
            take(iteration, tile, KeyBlocks(tile.first_key, config.tile_keys).key(left - 1))
            iteration += 1
        number += 1
        blocks = await_tile(shared, number)
