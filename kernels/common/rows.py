"""Copies rows into a swizzled tile by cp.async. What does not exist becomes zeros, unread."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from cutlass import Boolean, Int32, Int64

from aot_build.declaration import Traced

from ..hardware import memory, ptx
from ..hardware.memory import VECTOR_BYTES
from ..hardware.shared_memory import SharedTile
from ..hardware.warp import address_from_lane, from_neighbour
from .mask import Span

# Where a row starts in global memory, and whether it exists.
Source: TypeAlias = tuple[Int64, Boolean]


class RowLoader(Traced):
    """Neighbouring threads copy a run of a row, so a pass takes `pass_rows` rows.

    A thread has row `row` of each pass, and the vector at `byte` of each run. A run is as wide as a
    box, up to `most_run_bytes`. Shorter runs give a thread more copies for each address.
    """

    def __init__(
        self, tile: SharedTile, thread: Int32, threads: int = 32, most_run_bytes: int = 128
    ) -> None:
        self._run_bytes = min(tile.span, most_run_bytes)
        row_threads = self._run_bytes // VECTOR_BYTES
        self._tile, self.pass_rows = tile, threads // row_threads
        self.row = thread >> (row_threads.bit_length() - 1)
        self.byte = (thread & row_threads - 1) * VECTOR_BYTES

    def passes(self, rows: int | None = None) -> range:
        """Returns the first row of each pass."""
        return range(0, rows or self._tile.rows, self.pass_rows)

    def copy(
        self,
        target: Int32,
        sources: Iterable[Source],
        row_bytes: Int32 | None = None,
        *,
        whole_lines: bool = False,
    ) -> None:
        """`sources` has the thread's row of each pass. Rows may be narrower than the tile."""
        own = ((start + Int64(self.byte), exists) for start, exists in sources)
        self.copy_vectors(target, own, row_bytes, whole_lines=whole_lines)

    def copy_vectors(
        self,
        target: Int32,
        sources: Iterable[Source],
        row_bytes: Int32 | None = None,
        *,
        whole_lines: bool = False,
    ) -> None:
        """Does the same from the address of the thread's first vector in each row."""
        tile = self._tile
        for number, (source, exists) in enumerate(sources):
            groups, within = divmod(number * self.pass_rows, 8)  # The swizzle repeats every 8 rows.
            start = target + tile.offset(self.row + within, self.byte)
            for along in range(0, tile.row_bytes, self._run_bytes):
                wanted = exists if row_bytes is None else exists & (self.byte + along < row_bytes)
                place = tile.moved(start, groups * 8, along)
                memory.copy_vector(place, source + along, wanted, whole_lines)

    def evenly_spaced(
        self, own: Int64, stride_bytes: Int64, count: Int32, rows: int | None = None
    ) -> Iterator[Source]:
        """Yields rows from the address of the thread's first. The tile's first `count` exist."""
        for first in self.passes(rows):
            yield own, self.row + first < count
            own += stride_bytes * self.pass_rows

    def gathered(self, addresses: list[Int64], live: Span) -> Iterator[Source]:
        """Yields rows for one warp, whose lanes have each found the address of one in every 32."""
        for first in self.passes():
            own = address_from_lane(addresses[first // 32], first % 32 + self.row)
            yield own, live.holds(self.row + first, 1)

    def nearby_row(self) -> Int32:
        """The one row in every 32 whose offset this lane brings to `gathered_nearby`."""
        return self.byte // VECTOR_BYTES * self.pass_rows + self.row

    def gathered_nearby(self, base: Int64, offsets: list[Int32]) -> Iterator[Source]:
        """Yields, for `copy_vectors`, rows under 2^32 vectors from `base`, by one shuffle each."""
        lanes, base = 32 // self.pass_rows, base + Int64(self.byte)
        for first in self.passes():
            own = from_neighbour(offsets[first // 32], first % 32 // self.pass_rows, lanes)
            yield ptx.scaled_sum(base, own, VECTOR_BYTES), Boolean(True)
