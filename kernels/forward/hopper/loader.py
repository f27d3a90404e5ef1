"""The warp that loads keys, values and bias, a block at a time, from a tile's last block back."""

from typing import Any, NamedTuple

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...common import ptx, tma
from ...common.formats import ELEMENT_BYTES
from ...common.paging import locate_key
from .layout import Buffer, Config, Shared
from .modifiers import load_bias
from .tile import Tile, await_tile, read_tile, uniform

_LOOKAHEAD_BLOCKS = 3  # the time that choosing the next tile and loading its queries may take


class _Piece(NamedTuple):
    """Rows that one TMA box can hold: a whole block, or its part of one page."""

    row: Int32
    head: Int32
    end: Int32
    batch: Int32  # or page


@cute.jit
def load_blocks(config: Constexpr, p: Parameters, shared: Shared) -> None:
    number, item = Int32(0), Int32(0)
    blocks = await_tile(shared, number)
    while blocks > 0:
        tile = Tile(*map(_uniform_if_integer, read_tile(shared, number)))
        wanted_at = ptx.minimum(blocks, _LOOKAHEAD_BLOCKS)
        while blocks > 0:
            shared.tile_wanted.release(number, where=blocks == wanted_at)
            blocks -= 1
            key = tile.first_key + blocks * config.tile_keys
            # Looking the page up before the wait for a free slot hides the table's latency.
            piece = _first_piece(config, p, tile, key)
            _load(config, p, p.k_map, shared.k_loaded, item, tile, key, piece)
            if const_expr(config.modifiers):
                load_bias(config, p, shared, item, tile, key)
            _load(config, p, p.v_map, shared.v_loaded, item, tile, key, piece)
            item += 1
        number += 1
        blocks = await_tile(shared, number)


def _uniform_if_integer(value: Any) -> Any:
    return uniform(value) if isinstance(value, Int32) else value


@cute.jit
def _first_piece(config: Constexpr, p: Parameters, tile: Tile, key: Int32) -> _Piece:
    row, end = tma.clipped_rows(tile.key_start + key, tile.key_end - key, config.tile_keys)
    piece = _Piece(row, tile.kv_head, end, tile.key_batch)
    if p.page_table != 0:
        piece = _paged_piece(p, tile, key + cute.arch.lane_idx() * p.piece_rows)
    return piece


def _paged_piece(p: Parameters, tile: Tile, key: Int32) -> _Piece:
    page, start = locate_key(p, tile.batch, tile.key_start + key, tile.key_start + tile.key_end)
    row, end = tma.clipped_rows(start, tile.key_end - key, p.piece_rows)
    return _Piece(row, tile.kv_head, end, page)


@cute.jit
def _load(
    config: Constexpr,
    p: Parameters,
    tensor_map: Any,
    buffer: Buffer,
    item: Int32,
    tile: Tile,
    key: Int32,
    piece: _Piece,
) -> None:
    barrier = buffer.ring.expect(item, buffer.tile.size)
    if p.page_table == 0:
        with cute.arch.elect_one():
            _load_piece(config, tensor_map, buffer, buffer.slot_address(item), barrier, piece)
    else:
        cute.arch.sync_warp()
        row = cute.arch.lane_idx() * p.piece_rows
        while row < config.tile_keys:
            target = buffer.slot_address(item) + row * buffer.tile.span
            _load_piece(config, tensor_map, buffer, target, barrier, piece)
            row += 32 * p.piece_rows
            if row < config.tile_keys:
                piece = _paged_piece(p, tile, key + row)
        cute.arch.sync_warp()


def _load_piece(
    config: Config, tensor_map: Any, buffer: Buffer, target: Int32, barrier: Int32, piece: _Piece
) -> None:
    layout = buffer.tile
    columns = layout.span // (1 if config.converts else ELEMENT_BYTES[config.dtype])
    for box in range(layout.boxes):
        tma.load_box(tensor_map, (box * columns, *piece), target + box * layout.box_bytes, barrier)
