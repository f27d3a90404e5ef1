"""Which keys a query sees, and so which blocks of keys a tile takes and which need a mask.

Keys count from the start of their sequence, and a query's position is its place among them. Each
query sees one run of keys, and neither end of that run falls as the position rises. A new rule
narrows `Mask.keys_of` and its inverse `Mask.queries_of`, and their twin in forward/ampere/mask.cuh.
Everything else follows from those. Masks that are read from arrays are in patterns.py.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Uint32, cute

from aot_build.declaration import Parameters, Traced

from ..hardware import ptx
from ..hardware.fragments import first_column, row_length
from ..hardware.ptx import select
from .parameters import Group

UNBOUNDED = 2**30  # Every length is below it.

# The query at position p sees keys p - window_left to p + window_right.
# p is the query's index, plus key_length - query_length if bottom_right.
# It sees only its own chunk: the keys j with j // chunk == p // chunk.
MASK: Group = {
    "window_left": "i32",
    "window_right": "i32",
    "bottom_right": "i32",
    "chunk": "i32",  # UNBOUNDED for none
    # n // chunk is (2 * n * chunk_multiplier) >> (32 + chunk_shift). With no chunks, both are 0.
    "chunk_multiplier": "i32",
    "chunk_shift": "i32",
}


class Span(NamedTuple):
    """From `first` up to `end`. It is empty unless `first` is the smaller."""

    first: Int32
    end: Int32

    def shifted(self, distance: Int32) -> "Span":
        return Span(self.first + distance, self.end + distance)

    def holds(self, first: Int32, count: int) -> Boolean:
        """Whether a whole block lies inside."""
        return (first >= self.first) & (first + count <= self.end)

    def within(self, other: "Span") -> "Span":
        """The part that lies in another span."""
        return Span(ptx.maximum(self.first, other.first), ptx.minimum(self.end, other.end))


class Chunks(NamedTuple):
    size: Int32
    multiplier: Int32
    shift: Int32

    @property
    def exist(self) -> Boolean:
        return self.multiplier != 0

    def start_of(self, index: Int32) -> Int32:
        """Where the chunk of an index starts, if the index is not negative. With no chunks, 0."""
        return ptx.high_word(2 * index, self.multiplier, self.shift) * self.size


def position_offset(p: Parameters, query_length: Int32, key_length: Int32) -> Int32:
    """Returns what is added to a query's index to give its position."""
    return p.bottom_right * (key_length - query_length)


class Mask(Traced):
    """A rule of None hides nothing, and costs no instruction."""

    def __init__(
        self, *, left: Int32 | None = None, right: Int32, chunks: Chunks | None = None
    ) -> None:
        self._left, self._right, self._chunks = left, right, chunks

    @staticmethod
    def of(p: Parameters) -> "Mask":
        """Returns the mask that the MASK parameters describe."""
        chunks = Chunks(p.chunk, p.chunk_multiplier, p.chunk_shift)
        return Mask(left=p.window_left, right=p.window_right, chunks=chunks)

    def keys_of(self, position: Int32, key_length: Int32 | int) -> Span:
        start, end = Int32(0), position + self._right + 1
        if (chunks := self._chunks) is not None:
            start = chunks.start_of(ptx.maximum(position, 0))
            # The chunk of a position before the first key holds no key.
            end = select(chunks.exist & (position < 0), Int32(0), end)
            end = ptx.minimum(end, start + chunks.size)
        first = start if self._left is None else ptx.maximum(position - self._left, start)
        return Span(first, ptx.clamp(end, 0, key_length))

    def queries_of(self, key: Int32, offset: Int32, query_length: Int32 | int) -> Span:
        """The indices of the queries that see a key. `offset` is their `position_offset`."""
        diagonal = key - offset
        first = diagonal - self._right
        end = Int32(UNBOUNDED) if self._left is None else diagonal + self._left + 1
        if (chunks := self._chunks) is not None:
            start = chunks.start_of(key) - offset
            first = ptx.maximum(first, select(chunks.exist, start, 0))
            end = ptx.minimum(end, start + chunks.size)
        return Span(ptx.maximum(first, 0), ptx.clamp(end, 0, query_length))

    def keys_of_any(self, first: Int32, last: Int32, key_length: Int32) -> Span:
        """The keys that a tile must take, for the positions from `first` to `last`."""
        return Span(self.keys_of(first, key_length).first, self.keys_of(last, key_length).end)

    def keys_of_all(self, first: Int32, last: Int32, key_length: Int32) -> Span:
        """The keys that need no mask for those positions."""
        return self.keys_of_any(last, first, key_length)

    def queries_of_any(
        self, first: Int32, last: Int32, offset: Int32, query_length: Int32 | int
    ) -> Span:
        """The queries that a tile must take, for the keys from `first` to `last`."""
        earliest, latest = (self.queries_of(key, offset, query_length) for key in (first, last))
        return Span(earliest.first, latest.end)

    def queries_of_all(
        self, first: Int32, last: Int32, offset: Int32, query_length: Int32 | int
    ) -> Span:
        """The queries that need no mask for those keys."""
        return self.queries_of_any(last, first, offset, query_length)


class KeyBlocks(Traced):
    """The blocks of `size` keys that a tile takes, from `first_key` on."""

    def __init__(self, first_key: Int32, size: int) -> None:
        self.first_key, self._size = first_key, size

    @staticmethod
    def covering(keys: Span, size: int, alignment: Int32) -> "KeyBlocks":
        """Returns the blocks for those keys. The first starts on a multiple of `alignment`."""
        return KeyBlocks(keys.first - ptx.divide(keys.first, alignment)[1], size)

    def count_to(self, end: Int32) -> Int32:
        """How many blocks it takes to cover the keys before `end`."""
        keys = ptx.maximum(end - self.first_key, 0)
        return Int32(Uint32(keys + (self._size - 1)) // Uint32(self._size))

    def key(self, block: Int32) -> Int32:
        """The first key of a block, by its number."""
        return self.first_key + block * self._size

    def after(self, key: Int32) -> Int32:
        return key + self._size

    def before(self, key: Int32) -> Int32:
        """Opaque, or the compiler keeps both keys live and subtracts twice in each step."""
        return ptx.opaque_difference(key, self._size)

    def has_before(self, key: Int32) -> Boolean:
        return key > self.first_key


def keep_columns(rows: cute.Tensor, row: int, columns: Span) -> None:
    """Sets the scores of one of the thread's rows to -inf outside those columns."""
    first_kept, first_dropped = map(_elements_before, columns)
    for base in range(0, row_length(rows), 32):
        # Testing the bits of a word assembles to R2P: about one instruction an element, not three.
        kept = ptx.bits_from(ptx.maximum(first_kept - base, 0))
        kept = kept & ~ptx.bits_from(ptx.maximum(first_dropped - base, 0))
        for i in range(base, min(base + 32, row_length(rows))):
            is_kept = (kept & (Int32(1) << (i - base))) != 0
            rows[row, i] = select(is_kept, rows[row, i], -Float32.inf)


def _elements_before(column: Int32) -> Int32:
    """How many of this thread's elements lie left of a column; negative may stand for none."""
    distance = column - first_column()
    return (distance >> 3) * 2 + ptx.minimum(distance & 7, 2)
