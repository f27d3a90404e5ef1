"""Swizzled tiles in shared memory, and the TMA loads that fill them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from . import ptx


@dataclass(frozen=True)
class SharedTile:
    """Rows of bytes, stored as boxes one after another. A box is all rows by one swizzle span."""

    rows: int
    row_bytes: int

    @property
    def span(self) -> int:
        return next(span for span in (128, 64, 32) if self.row_bytes % span == 0)

    @property
    def boxes(self) -> int:
        return self.row_bytes // self.span

    @property
    def box_bytes(self) -> int:
        return self.rows * self.span

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def offset(self, row: Any, byte: Any) -> Any:
        """Where a byte of a row lies. Either may be a run-time value."""
        shift = self.span.bit_length() - 1
        start = row * self.span
        twist = (start >> 3) & (self.span - 16)
        return (byte >> shift) * self.box_bytes + start + ((byte & (self.span - 1)) ^ twist)


def _descriptor(tensor_map: Any) -> Int64:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_descriptor(tensor_map: Any) -> None:
    ptx.asm("prefetch.tensormap [$0];", [], _descriptor(tensor_map))


def load_box(tensor_map: Any, corner: Sequence[Int32 | int], target: Int32, barrier: Int32) -> None:
    rank = len(corner)
    text = (
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
        f" [$0], [$1, {ptx.registers(3, rank)}], [$2];"
    )
    ptx.asm(text, [], target, _descriptor(tensor_map), barrier, *corner)


def prefetch_box(tensor_map: Any, corner: Sequence[Int32 | int]) -> None:
    """Into L2."""
    rank = len(corner)
    text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global.tile [$0, {ptx.registers(1, rank)}];"
    ptx.asm(text, [], _descriptor(tensor_map), *corner)


def clipped_rows(first: Int32, count: Int32, box_rows: Int32 | int) -> tuple[Int32, Int32]:
    """The (row, end) coordinates that load `count` rows from `first`, and zeros after them.

    TMA clips only at the bounds of a map, and rows past a sequence's end may hold NaN. So the map
    has two axes with the stride of a row, and starts box_rows before the array: `row` is box_rows
    long and does the clipping, while `end` says where in the array its last row lies.
    """
    count = ptx.clamp(count, 0, box_rows)
    return box_rows - count, first + count
