"""Normalises a tile's output and stores it, with its LSE. Each warp stores its own rows."""

from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute, select_

from aot_build.declaration import Parameters

from ...common.arrays import address_in, load_any_float
from ...common.merge import add_sink
from ...common.softmax import Softmax
from ...common.split_kv import partial_addresses
from ...hardware import memory, ptx
from ...hardware.formats import pack_result
from ...hardware.fragments import THREAD_ROWS, by_rows, column_offset, first_column, row_length
from ...hardware.ptx import select
from .config import Config, SharedStorage
from .rows import Rows
from .tile import Tile, skew_of


class FinishedRow(NamedTuple):
    address: Int64  # of its first element, in out or in the partial results
    is_stored: Boolean
    saw_keys: Boolean
    factor: Float32


@cute.jit
def finish_row(
    p: Parameters, tile: Tile, rows: Rows, r: Constexpr, softmax: Softmax, scale: Float32
) -> FinishedRow:
    """Stores the LSE. None of this needs the output, so it runs while the last product does."""
    total, lse = softmax.finish(r, scale)
    token, head = rows.token(r), rows.head(r)
    is_stored = (token < tile.tokens) & (head < tile.heads)
    saw_keys = (token < tile.used_tokens) & ~(total == 0.0)
    lse = select(saw_keys, lse, -Float32.inf)
    factor = tile.out_scale * ptx.reciprocal(total)
    head += tile.first_head
    place = {"batch": tile.batch, "row": tile.first_row + token, "head": head}
    if (p.sinks != 0) & (tile.split == 0) & is_stored:
        share, lse = add_sink(lse, load_any_float(p, "sinks", head=head))
        factor *= share
    address, lse_address = address_in(p, "out", 2, **place), Int64(0)
    if tile.slot_stride > 0:
        slot = tile.first_slot + token * tile.slot_stride
        address, lse_address = partial_addresses(p, slot, head)
    elif p.lse != 0:
        lse_address = address_in(p, "lse", 4, **place)
    memory.store(lse_address, lse, where=is_stored & (first_column() == 0) & (lse_address != 0))
    return FinishedRow(address, is_stored, saw_keys, factor)


@cute.jit
def store_output(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    warp: Int32,
    tile: Tile,
    finished: tuple[FinishedRow, FinishedRow],
    output: cute.Tensor,
) -> None:
    rows = by_rows(output)
    for r in THREAD_ROWS:
        rows[r, None].store(rows[r, None].load() * finished[r].factor)
    if cute.arch.vote_any_sync(_is_blank(finished[0]) | _is_blank(finished[1])):
        _clear_blank_rows(finished, rows)
    skew = skew_of(config, p, tile.kv_head)
    if tile.slot_stride <= 0:
        _store_rounded(config, p, shared, warp, finished, rows, skew)
    else:
        _store_partial(p, finished, rows, skew)


def _is_blank(row: FinishedRow) -> Boolean:
    return row.is_stored & ~row.saw_keys


def _clear_blank_rows(finished: tuple[FinishedRow, ...], rows: cute.Tensor) -> None:
    for r in THREAD_ROWS:
        for i in range(row_length(rows)):
            rows[r, i] = select(finished[r].saw_keys, rows[r, i], Float32(0.0))


def _store_rounded(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    warp: Int32,
    finished: tuple[FinishedRow, ...],
    rows: cute.Tensor,
    skew: Int32 | int,
) -> None:
    """A trip through the warp's scratch turns a lane's scattered pairs into one run of a row."""
    chunks, lane = shared.store_chunks, cute.arch.lane_idx()
    scratch = shared.warp_scratch(warp)

    def place(row: Int32, byte: Int32) -> Int32:
        start = row * (chunks * 16)
        return scratch + start + (byte ^ ((start >> 3) & (chunks * 16 - 16)))

    own_byte = (lane & 3) * (chunks * 4)
    write, read = place(lane & 7, ((lane >> 3) & (chunks - 1)) * 16), place(lane >> 2, own_byte)
    out_byte = own_byte - 2 * skew
    for r in THREAD_ROWS:
        pairs = range(0, row_length(rows), 2)
        words = [pack_result(config.out_dtype, rows[r, i], rows[r, i + 1]) for i in pairs]
        words += words[: -len(words) % chunks]  # These lie past out_dim, and are not stored.
        runs = []
        for first in range(0, len(words), chunks):
            memory.store_matrices(write, words[first : first + chunks])
            cute.arch.sync_warp()
            runs.append(memory.load_vector(read, Int32, chunks))
            cute.arch.sync_warp()
        address = finished[r].address + Int64(out_byte)
        room = Int32(select_(finished[r].is_stored, p.out_dim * 2 - out_byte, 0))
        for index, run in enumerate(runs):
            byte = index * chunks * 16
            is_inside = room > byte if index else (room > 0) & (out_byte >= 0)
            memory.store(address + byte, *run, where=is_inside)


def _store_partial(
    p: Parameters, finished: tuple[FinishedRow, ...], rows: cute.Tensor, skew: Int32 | int
) -> None:
    for r in THREAD_ROWS:
        address = finished[r].address + Int64((first_column() - skew) * 4)
        room = Int32(select_(finished[r].is_stored, p.out_dim + skew, 0))
        for i in range(0, row_length(rows), 2):
            column = column_offset(i)
            is_inside = room > column if i else (room > 0) & (skew == 0)
            memory.store(address + column * 4, rows[r, i], rows[r, i + 1], where=is_inside)
