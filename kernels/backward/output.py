"""Stores gradients from the fragments of an accumulator."""

from collections.abc import Iterator

from cutlass import Float32, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters, Traced

from ..common.arrays import address_in
from ..common.parameters import Group, strided
from ..hardware import memory
from ..hardware.formats import pack_pair
from ..hardware.fragments import (
    THREAD_ROWS,
    by_rows,
    column_offset,
    first_column,
    row_length,
    transpose_across_row,
)
from ..hardware.ptx import select
from .tile import Step, Tile

# The head axis of these arrays counts head sets. With several splits they are float32.
KEY_GRADIENTS: Group = {
    **strided("grad_k", "batch", "row", "head"),
    **strided("grad_v", "batch", "row", "head"),
    "dim": "i32",  # whole vectors, as is value_dim
    "value_dim": "i32",
}
QUERY_GRADIENT: Group = strided("grad_q", "batch", "row", "head")


def store_chunk(row: Int64, column: Int32, width: Int32, words: list[Int32]) -> None:
    """Stores 32 columns, of which each of a row's four lanes holds pairs. It stops at `width`."""
    own, words = (cute.arch.lane_idx() & 3) * 8, transpose_across_row(words)
    memory.store(row + Int64(own * 2) + Int64(column) * 2, *words, where=column < width - own)


def store_query_gradient(
    dtype: str, p: Parameters, tile: Tile, step: Step, row: Int32, column: Int32, sums: cute.Tensor
) -> None:
    """Scales and rounds a warp's 16 rows of a step's dQ, which start at `row` and `column`."""
    place = {"batch": tile.batch, "head": tile.first_head + step.member}
    for r in THREAD_ROWS:
        query = step.row + row + (cute.arch.lane_idx() >> 2) + 8 * r
        address = address_in(p, "grad_q", 2, row=tile.query_start + query, **place)
        width = select(query < tile.query_length, p.dim, 0)
        for chunk, words in enumerate(_rounded(dtype, by_rows(sums), r, tile.scale)):
            store_chunk(address, column + 32 * chunk, width, words)


def _rounded(dtype: str, rows: cute.Tensor, r: int, factor: Float32) -> Iterator[list[Int32]]:
    """Yields the thread's words of each 32 columns of a row."""
    for chunk in range(row_length(rows) // 8):
        values = [rows[r, 8 * chunk + i] * factor for i in range(8)]
        yield [pack_pair(dtype, *values[i : i + 2]) for i in range(0, 8, 2)]


class KeyGradient(Traced):
    """Where a warp's 16 keys of dK or dV go. Its columns are chunks of 32, `pitch` apart."""

    def __init__(
        self,
        dtype: str,
        p: Parameters,
        name: str,
        key: Int32,
        column: Int32 | int = 0,
        pitch: int = 32,
    ) -> None:
        self._dtype, self._p, self._name = dtype, p, name
        self._key, self._column, self._pitch = key, column, pitch

    @cute.jit
    def store(self, tile: Tile, sums: cute.Tensor) -> None:
        if const_expr(self._dtype == "float32"):
            self._store_floats(tile, by_rows(sums))
        elif self._p.splits == 1:
            self._store_rounded(tile, by_rows(sums))
        else:
            self._store_floats(tile, by_rows(sums))

    def _row(self, tile: Tile, r: int, item_bytes: int) -> tuple[Int64, Int32, Float32]:
        """Returns a row's address, how many of its columns to store, and its factor."""
        p, key = self._p, self._key + (cute.arch.lane_idx() >> 2) + 8 * r
        place = {"batch": tile.batch, "row": tile.key_row + key, "head": tile.head_set}
        is_value = self._name == "grad_v"
        width, factor = (p.value_dim, tile.value_scale) if is_value else (p.dim, tile.scale)
        address = address_in(p, self._name, item_bytes, **place)
        return address, select(key < tile.stored_keys, width, 0), factor

    def _store_rounded(self, tile: Tile, rows: cute.Tensor) -> None:
        for r in THREAD_ROWS:
            address, width, factor = self._row(tile, r, 2)
            for chunk, words in enumerate(_rounded(self._dtype, rows, r, factor)):
                store_chunk(address, Int32(self._column + chunk * self._pitch), width, words)

    def _store_floats(self, tile: Tile, rows: cute.Tensor) -> None:
        for r in THREAD_ROWS:
            address, width, factor = self._row(tile, r, 4)
            own = self._column + first_column()
            address += Int64(own * 4)
            for i in range(0, row_length(rows), 2):
                column = i // 8 * self._pitch + column_offset(i % 8)
                pair = rows[r, i] * factor, rows[r, i + 1] * factor
                memory.store(address + column * 4, *pair, where=width - own > column)
