"""A thread's share of a 16-row accumulator, which mma.sync and wgmma lay out alike.

Lane 4g + t holds rows g and g + 8. Its element i of a row is column 8 * (i // 2) + 2 * t + i % 2.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from .formats import ELEMENT_BYTES, pack_word
from .ptx import select

THREAD_ROWS = (0, 1)


def by_rows(accumulator: cute.Tensor) -> cute.Tensor:
    """The same registers, indexed [row, element]."""
    pairs = cute.size(accumulator) // 4
    layout = cute.make_layout((2, (2, pairs)), stride=(2, (1, 4)))
    return cute.make_tensor(accumulator.iterator, layout)


def row_length(rows: cute.Tensor) -> int:
    return int(cute.size(rows, mode=[1]))


def first_column() -> Int32:
    return (cute.arch.lane_idx() & 3) * 2


def column_offset(element: int) -> int:
    """Returns how far an element lies from the thread's first column."""
    return element // 2 * 8 + element % 2


def across_row(value: Float32, combine: Callable[[Any, Any], Any]) -> Float32:
    """Combines the values of the four lanes that share a row."""
    for offset in (1, 2):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, offset=offset))
    return value


def transpose_across_row(words: Sequence[Int32]) -> list[Int32]:
    """Among a row's four lanes, word i of lane t becomes word t of lane i.

    That turns a fragment's pairs of columns into a vector of neighbouring ones, and back.
    """
    lane, words = cute.arch.lane_idx(), list(words)
    for bit in (1, 2):
        is_upper = (lane & bit) != 0
        for low in (0, 3 - bit):
            kept = words[low], words[low + bit]
            received = Int32(cute.arch.shuffle_sync_bfly(select(is_upper, *kept), offset=bit))
            words[low] = select(is_upper, received, kept[0])
            words[low + bit] = select(is_upper, kept[1], received)
    return words


def zeros(columns: int) -> cute.Tensor:
    sums = cute.make_rmem_tensor(columns // 2, Float32)
    sums.fill(0.0)
    return sums


def columns_of(accumulator: cute.Tensor, first: int, count: int) -> cute.Tensor:
    """The same registers, for whole fragments of the columns."""
    return cute.make_tensor(accumulator.iterator + first // 2, cute.make_layout(count // 2))


def scale_rows(rows: cute.Tensor, factors: Any) -> None:
    for r in THREAD_ROWS:
        rows[r, None].store(rows[r, None].load() * factors[r])


def pack_as_operand(dtype: str, rows: cute.Tensor, words: cute.Tensor) -> None:
    """Rounds the rows into the A operand of the next product.

    For FP8 that permutes each 16 columns: place 4t + j holds column 2t + (0, 1, 8, 9)[j].
    For float32 it permutes each 8: the even columns come first.
    """
    per_word = 4 // ELEMENT_BYTES[dtype]
    for word in range(cute.size(words)):
        values = [rows[word % 2, word // 2 * per_word + i] for i in range(per_word)]
        words[word] = pack_word(dtype, values)
