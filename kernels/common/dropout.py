"""Which weights dropout zeroes. Its twins are forward/ampere/dropout.cuh and the reference.

Each head of each sequence has a stream, a hash of the seed. Its weights lie in patches of 64
queries by 64 keys, each with an odd hash of the stream and its place. The weight of query i and
key j is dropped if the top 24 bits of this word are below the threshold:

    patch * QUERY_FACTOR^(i % 64) * KEY_FACTOR^(j % 64)   mod 2^32

So a patch is a multiplicative congruential generator in two directions. Along either, a thread
gets each word from its first by one multiplication with a constant: the forward pass, whose rows
are queries, pays the same as the backward pass, whose rows are keys.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from aot_build.declaration import Parameters

from ..hardware import ptx
from ..hardware.fragments import column_offset, first_column, row_length
from ..hardware.ptx import select
from .arrays import load_entry
from .parameters import Group, strided

DROPOUT: Group = {
    "drop_threshold": "i32",  # of 2^24; 0 for no dropout
    "keep_scale": "f32",  # what the weights that are kept are multiplied by
    "seed": "i64",  # 0 if there are seed_words
    **strided("seed_words", "word"),
}

PATCH = 64
_SEQUENCE_STEP, _HEAD_STEP = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03


class Axis(NamedTuple):
    factor: int  # from one word to the next within a patch
    patch_step: int  # multiplies the patch's number before it is hashed


QUERIES, KEYS = Axis(0x915F77F5, 0x85EBCA6B), Axis(0x2C9277B5, 0xC2B2AE35)


def read_seed(p: Parameters) -> Int64:
    is_array = p.seed_words != 0
    words = (load_entry(p, "seed_words", is_array, word=Int32(i)) for i in (0, 1))
    return p.seed | join_words(*words)


def join_words(low: Int32, high: Int32) -> Int64:
    return (Int64(low) & 0xFFFFFFFF) | (Int64(high) << 32)


def stream_of(seed: Int64, sequence: Int32, head: Int32) -> Int32:
    """A shard of a batch, or of its heads, finds its own streams by adding to the seed."""
    total = seed + Int64(sequence) * _signed(_SEQUENCE_STEP, 64)
    total += Int64(head) * _signed(_HEAD_STEP, 64)
    return _mix(_mix(Int32(total) + _signed(0x9E3779B9)) ^ Int32(total >> 32))


class DropoutRow(NamedTuple):
    """One of a thread's rows of an accumulator. Both words last as long as the row does."""

    patches: Int32  # what the row adds to the hashes of its patches
    factor: Int32  # of the row within its patch, and of the thread's first column

    @staticmethod
    def of(index: Int32, is_transposed: bool = False) -> "DropoutRow":
        """The row of a query, or if transposed of a key, by its number in the sequence."""
        rows, columns = (KEYS, QUERIES) if is_transposed else (QUERIES, KEYS)
        factor = _power(rows, index, PATCH - 1) * _power(columns, first_column(), 6)
        return DropoutRow(_patch_term(rows, index), factor)

    def in_stream(self, stream: Int32) -> "DropoutRow":
        """A row must be put in its stream once, before it is used."""
        return DropoutRow(self.patches ^ stream, self.factor)

    def eight_keys_on(self) -> "DropoutRow":
        """The transposed row that lies eight after this one, in the same patch."""
        return DropoutRow(self.patches, self.factor * _signed(pow(KEYS.factor, 8, 2**32)))

    def kept(
        self, p: Parameters, column: Int32, elements: int, is_transposed: bool = False
    ) -> Iterator[Boolean]:
        """Yields whether each of the thread's elements is kept, in a block from `column` on.

        The block has 4 * elements columns, and starts on a multiple of the largest power of two
        that divides both that and 64.
        """
        columns, width = QUERIES if is_transposed else KEYS, 4 * elements
        run = min(width & -width, PATCH)  # columns that surely lie in one patch
        least = Uint32(p.drop_threshold << 8)
        for start in range(0, width, run):
            patch = _mix(self.patches ^ _patch_term(columns, column + start)) | 1
            first = self.factor * _power(columns, column + start, PATCH - run)
            first = ptx.opaque_product(patch, first)
            for i in range(run // 4):
                step = _signed(pow(columns.factor, column_offset(i), 2**32))
                yield Uint32(first * step) >= least

    def drop(
        self, p: Parameters, column: Int32, rows: cute.Tensor, r: int, is_transposed: bool = False
    ) -> None:
        """Zeroes what is dropped of row `r`. The caller applies `keep_scale` to its result."""
        for i, is_kept in enumerate(self.kept(p, column, row_length(rows), is_transposed)):
            rows[r, i] = select(is_kept, rows[r, i], Float32(0.0))


def _patch_term(axis: Axis, index: Int32) -> Int32:
    return (index >> 6) * _signed(axis.patch_step)


def _power(axis: Axis, index: Int32, bits: int) -> Int32:
    """The axis's factor to the power of `index & bits`."""
    result = Int32(1)
    for bit in (1 << n for n in range(6) if bits >> n & 1):
        result *= select((index & bit) != 0, Int32(_signed(pow(axis.factor, bit, 2**32))), 1)
    return result


def _mix(word: Int32) -> Int32:
    """A bijection in which each bit changes every other: Wellons's lowbias32."""
    x = Uint32(word)
    x = (x ^ (x >> Uint32(16))) * Uint32(0x7FEB352D)
    x = (x ^ (x >> Uint32(15))) * Uint32(0x846CA68B)
    return Int32(x ^ (x >> Uint32(16)))


def _signed(value: int, bits: int = 32) -> int:
    return value - (value >> (bits - 1) << bits)
