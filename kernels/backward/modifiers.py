"""Softcap, ALiBi and bias on transposed scores, and the gradient of the bias."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from aot_build.declaration import Parameters

from ..common.arrays import address_in
from ..common.parameters import MODIFIERS, Group, strided
from ..common.scores import Place, Scales, ScoreModifiers, scale_exactly
from ..hardware import memory, ptx
from ..hardware.formats import ELEMENT_BYTES, unpack_word
from ..hardware.fragments import (
    THREAD_ROWS,
    by_rows,
    column_offset,
    first_column,
    pack_as_operand,
    row_length,
    zeros,
)
from ..hardware.ptx import as_float, select

PARAMETERS: Group = {
    **MODIFIERS,
    **strided("dbias_accum", "batch", "head", "row", "key"),  # float32, cleared; null if not wanted
    "bias_row_mask": "i32",  # -1, or tile_rows - 1 to add all blocks of queries into one
}


class Corner(NamedTuple):
    """The warp's first query and the thread's first key, within their sequence."""

    batch: Int32
    head: Int32
    row: Int32
    key: Int32
    queries: Int32  # in use from there on, as are `keys`
    keys: Int32
    offset: Int32  # from a query's index to its position


def are_given(p: Parameters) -> Boolean:
    return (p.softcap != 0.0) | (p.alibi_slopes != 0) | (p.bias_bytes != 0)


class Modifiers(ScoreModifiers):
    """With a softcap, it leaves 1 - tanh² in `derivatives`, laid out as an A operand."""

    is_transposed = True

    def __init__(self, dtype: str, p: Parameters, corner: Corner, derivatives: cute.Tensor) -> None:
        super().__init__(p, dtype == "float32")
        self._dtype, self._corner, self._derivatives = dtype, corner, derivatives

    def place(self, r: int) -> Place:
        corner = self._corner
        position = corner.row + first_column() + corner.offset
        return Place(corner.batch, corner.head, position, corner.key + 8 * r)

    def keep_tanh(self, rows: cute.Tensor) -> None:
        slopes = by_rows(zeros(4 * row_length(rows)))
        for i in range(row_length(rows)):
            for r in THREAD_ROWS:
                slopes[r, i] = ptx.fma(-rows[r, i], rows[r, i], Float32(1.0))
        pack_as_operand(derivative_dtype(self._dtype), slopes, self._derivatives)

    @cute.jit
    def add_bias(self, rows: cute.Tensor, scales: Scales) -> None:
        p = self.p
        scale_exactly(rows, scales[0])
        if (p.bias_bytes == 2) & (self._dtype != "float32"):
            _add_bias(self._dtype, p, self._corner, rows, 2)
        elif p.bias_bytes == 4:
            _add_bias(self._dtype, p, self._corner, rows, 4)
        elif p.bias_bytes == 1:
            _add_bias(self._dtype, p, self._corner, rows, 1)


def derivative_dtype(dtype: str) -> str:
    """For 16-bit inputs float16 is enough, since the hardware's tanh has no more bits."""
    return dtype if dtype == "float32" else "float16"


def multiply_by_operand(dtype: str, values: cute.Tensor, words: cute.Tensor) -> None:
    rows = by_rows(values)
    for word in range(cute.size(words)):
        factors = unpack_word(dtype, words[word])
        for i, factor in enumerate(factors, word // 2 * len(factors)):
            rows[word % 2, i] *= factor


def _addresses(p: Parameters, name: str, size: int, corner: Corner) -> Iterator[list[Int64]]:
    """Yields the addresses of the thread's two elements in each of its columns.

    Written as products, the offsets would be kept in registers from step to step, and spill.
    """
    place = {"batch": corner.batch, "head": corner.head, "key": corner.key}
    address = address_in(p, name, size, row=corner.row + first_column(), **place)
    row_step, key_step = (getattr(p, f"{name}_{axis}_stride") * size for axis in ("row", "key"))
    for rows in cycle((1, 7)):
        yield [address, ptx.opaque_sum(address, key_step * 8)]
        address = ptx.opaque_sum(address, row_step * rows)


def _add_bias(dtype: str, p: Parameters, corner: Corner, rows: cute.Tensor, size: int) -> None:
    rooms = [select(corner.keys > 8 * r, corner.queries - first_column(), 0) for r in THREAD_ROWS]
    for i, addresses in enumerate(islice(_addresses(p, "bias", size, corner), row_length(rows))):
        for r in THREAD_ROWS:
            word = memory.load_bytes(addresses[r], size, rooms[r] > column_offset(i))[0]
            if size == 1:
                rows[r, i] = select(word != 0, rows[r, i], -Float32.inf)
            else:
                rows[r, i] += as_float(word) if size == 4 else unpack_word(dtype, word)[0]


def add_bias_gradient(
    dtype: str, p: Parameters, corner: Corner, weights: cute.Tensor, rows: cute.Tensor
) -> None:
    """`rows` is dP + delta. Every weight outside the sequence is 0, so nothing is added there."""
    corner, per_word = corner._replace(row=corner.row & p.bias_row_mask), 4 // ELEMENT_BYTES[dtype]
    for i, addresses in enumerate(
        islice(_addresses(p, "dbias_accum", 4, corner), row_length(rows))
    ):
        for r in THREAD_ROWS:
            weight = unpack_word(dtype, weights[i // per_word * 2 + r])[i % per_word]
            memory.atomic_add(addresses[r], weight * rows[r, i], where=~(weight == 0.0))
