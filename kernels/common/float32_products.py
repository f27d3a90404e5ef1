"""A warp's products of float32 matrices, as three TF32 products each. products.py has the others.

An operand is a high and a low half, and only low times low is left out. The tensor cores round each
sum toward zero, and along a chain of products that error grows in one direction. So they add up
only 32 terms at a time, which then join the accumulator in ordinary float32.

With `in_two`, the two small products become one in bfloat16, whose step has twice the terms. That
leaves 20 bits in each term, not 22: enough for gradients, but an exponent would magnify the loss.

A step is 8 terms. An accumulator serves as A with the even ones first (`pack_as_operand`), so
`add_values` takes B's rows in that order too.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeAlias

from cutlass import Int32, cute

from ..hardware import memory
from ..hardware.formats import pack_pair
from ..hardware.fragments import columns_of, first_column, zeros
from ..hardware.mma import multiply, split_for_tf32
from ..hardware.ptx import as_float
from ..hardware.shared_memory import SharedTile
from ..hardware.target import Target
from .products import Operands

# The sums and A of each 16 rows. Bands share the loads of B, and the work of splitting it.
Bands: TypeAlias = Sequence[tuple[cute.Tensor, Operands]]

_CHAIN_STEPS = 4
_COLUMNS = 32  # that are computed together, so that their chains overlap


def add_products(
    target: Target,
    bands: Bands,
    steps: int,
    right: Callable[[int, int], Sequence[Int32]],
    *,
    in_two: bool = False,
) -> None:
    """sums += A B. `right(step, column)` gives 16 columns of B."""
    width = 2 * cute.size(bands[0][0])
    together = min(_COLUMNS, width)
    for first_step, first in product(range(0, steps, _CHAIN_STEPS), range(0, width, together)):
        chains = [zeros(together) for _ in bands]
        for step in range(first_step, min(first_step + _CHAIN_STEPS, steps)):
            words = [
                w for column in range(first, first + together, 16) for w in right(step, column)
            ]
            b = _factors(*split_for_tf32(target, words), in_two, is_left=False)
            lefts = [
                _factors(*split_for_tf32(target, left(step)), in_two, is_left=True)
                for _, left in bands
            ]
            for i, dtype in enumerate(("bfloat16", "tf32") if in_two else ("tf32",) * 3):
                for chain, a in zip(chains, lefts, strict=True):
                    multiply(dtype, chain, 0, a[i], b[i])
        for chain, (sums, _) in zip(chains, bands, strict=True):
            part = columns_of(sums, first, together)
            part.store(part.load() + chain.load())


def _factors(
    high: list[Int32], low: list[Int32], in_two: bool, *, is_left: bool
) -> list[list[Int32]]:
    """An operand's part in each product, the smallest first."""
    small = [low, high] if is_left else [high, low]
    if in_two:
        small = [[pack_pair("bfloat16", *map(as_float, pair)) for pair in zip(*small, strict=True)]]
    return [*small, high]


def add_scores(target: Target, bands: Bands, tile: SharedTile, own: Int32) -> None:
    """sums += A Bᵀ, as Q Kᵀ. `own` is the address of B's tile plus `lane_along`."""

    def right(step: int, row: int) -> list[Int32]:
        return memory.load_matrices(tile.moved(own, row, 32 * step), 4)

    add_products(target, bands, tile.row_bytes // 32, right)


def add_values(
    target: Target,
    bands: Bands,
    tile: SharedTile,
    own: Int32,
    byte_of: Callable[[int], int] = lambda column: 4 * column,
    *,
    in_two: bool = False,
) -> None:
    """sums += A B, as P V. `own` is the address of B's tile plus `lane_across`.

    `byte_of` says where a column of `sums` lies in B's rows.
    """

    def right(step: int, column: int) -> list[Int32]:
        return load_columns(tile, own, 8 * step, byte_of(column))

    add_products(target, bands, tile.rows // 8, right, in_two=in_two)


def lane_across(tile: SharedTile, byte: Int32 | int = 0, *, even_first: bool = False) -> Int32:
    """The offset that a lane gives `load_columns`. The tile may hold each 8 columns even first."""
    column = cute.arch.lane_idx() >> 2
    place = (column >> 1) + (column & 1) * 4 if even_first else column
    return tile.offset(first_column(), byte + place * 4)


def load_columns(tile: SharedTile, own: Int32, row: int, byte: int) -> list[Int32]:
    """A lane's words of 8 rows by 16 columns. ldmatrix cannot transpose whole words."""
    below = (own ^ (tile.span == 128) * 16) + tile.span  # The swizzle changes every 128 bytes.
    return [memory.load(tile.moved(x, row, byte + 32 * i)) for i in (0, 1) for x in (own, below)]
