"""Where ragged sequences lie, and the table that lists them longest first.

The table is int32. Its header of 8 words holds a work counter, which starts at 0, and the number
of token tiles. Records of 8 words follow: the number of tiles in all earlier records, then a
`Sequence`. Packed rows outside every sequence form two more records, which have no keys.
"""

from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from aot_build.declaration import Parameters

from ..hardware import memory, ptx
from ..hardware.ptx import select
from .arrays import address_in, load_entry
from .parameters import LENGTHS, Group, strided

RECORD_WORDS = 8
COUNTER_WORD, TILES_WORD = 0, 1
PACKED: Group = {**strided("cu_seqlens", "batch"), "sequences": "i32"}
ENTRIES: Group = {
    **LENGTHS,
    **dict.fromkeys(("sequences", "query_rows", "key_rows", "key_batches", "paged"), "i32"),
}


class Sequence(NamedTuple):
    """Every range is already clamped to its array."""

    batch: Int32  # indexes q, out, lse, bias, slopes and scales
    query_start: Int32  # its first row in q, out and lse
    query_rows: Int32  # rows to write; those from query_length on see no key
    query_length: Int32
    key_batch: Int32  # indexes k and v, or their page table
    key_start: Int32
    key_length: Int32

    @staticmethod
    def empty() -> "Sequence":
        return Sequence(*[Int32(0)] * len(Sequence._fields))

    def longer_than(self, tokens: Int32) -> "Sequence":
        """Itself if it has more rows than that. Otherwise it has no queries."""
        rows = select(self.query_rows > tokens, self.query_rows, 0)
        return self._replace(query_rows=rows, query_length=ptx.minimum(self.query_length, rows))


class Token(NamedTuple):
    sequence: Int32
    index: Int32  # within its sequence
    exists: Boolean  # false for a packed row outside every sequence


def record_address(table: Int64, index: Int32) -> Int64:
    return table + Int64(index + 1) * (RECORD_WORDS * 4)


def read_record(table: Int64, index: Int32) -> tuple[Int32, Sequence]:
    """Returns the number of tiles before the record, and its sequence."""
    address = record_address(table, index)
    first_tile, *fields = (
        *memory.load_vector(address, Int32, 4),
        *memory.load_vector(address + 16, Int32, 4),
    )
    return first_tile, Sequence(*fields)


@cute.jit
def find_record(table: Int64, records: Int32, tile: Int32, start: Int32) -> Int32:
    """The last record whose first word is at most `tile`. A whole warp searches from `start` on."""
    reached = Int32(32)
    while reached == 32:
        index = start + cute.arch.lane_idx()
        address = record_address(table, ptx.minimum(index, records - 1))
        begun = (index < records) & (memory.load(address) <= tile)
        reached = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(begun)))
        start += reached - 1
    return start


def read_length(p: Parameters, name: str, batch: Int32, default: Int32) -> Int32:
    """A sequence's entry in an int32 vector, or `default` if the call has no such vector."""
    is_given = getattr(p, name) != 0
    return select(is_given, load_entry(p, name, is_given, batch=batch), default)


@cute.jit
def bisect_offsets(
    p: Parameters, name: Constexpr, has_begun: Constexpr, last_end: Int32
) -> tuple[Int32, Int32, Int32]:
    """The last packed sequence for which `has_begun(sequence, offset)` holds, and its offsets.

    The rows before all `p.sequences` are sequence -1, and those after them run to `last_end`.
    Any offsets are safe.
    """
    sequence, above, start, end = Int32(-1), p.sequences + 1, Int32(0), last_end
    while above - sequence > 1:
        middle = (sequence + above) >> 1
        offset = load_entry(p, name, batch=middle)
        if has_begun(middle, offset):
            sequence, start = middle, offset
        else:
            above, end = middle, offset
    return sequence, start, end


@cute.jit
def find_token(p: Parameters, batch: Int32, row: Int32) -> Token:
    """Finds a row's sequence by the PACKED parameters. With no cu_seqlens, it is `batch`."""
    sequence, start, exists = batch, Int32(0), Boolean(True)
    if p.cu_seqlens != 0:
        sequence, start, _ = bisect_offsets(p, "cu_seqlens", lambda _, offset: offset <= row, row)
        exists = (sequence >= 0) & (sequence < p.sequences)
    return Token(sequence, row - ptx.maximum(start, 0), exists)


@cute.jit
def read_sequence(p: Parameters, batch: Int32) -> Sequence:
    """Reads the ENTRIES parameters."""
    query_start = read_length(p, "cu_seqlens_q", batch, Int32(0))
    query_end = read_length(p, "cu_seqlens_q", batch + 1, p.query_rows)
    query_used = read_length(p, "seqused_q", batch, p.query_rows)
    key_start = read_length(p, "cu_seqlens_k", batch, Int32(0))
    key_end = read_length(p, "cu_seqlens_k", batch + 1, p.key_rows)
    key_used = read_length(p, "seqused_k", batch, p.key_rows)
    key_batch = read_length(p, "cache_batch_idx", batch, batch)
    padding = read_length(p, "cache_leftpad", batch, Int32(0))
    if p.paged != 0:  # the offsets give only a length: every sequence starts its own pages
        key_end = ptx.maximum(key_end, 0) - ptx.maximum(key_start, 0)
        key_start = Int32(0)
    query_start = ptx.clamp(query_start, 0, p.query_rows)
    query_rows = ptx.clamp(query_end, query_start, p.query_rows) - query_start
    key_start = ptx.clamp(key_start, 0, p.key_rows)
    key_used = ptx.clamp(key_used, 0, ptx.clamp(key_end, key_start, p.key_rows) - key_start)
    padding = ptx.clamp(padding, 0, key_used)
    return Sequence(
        batch=batch,
        query_start=query_start,
        query_rows=query_rows,
        query_length=ptx.clamp(query_used, 0, query_rows),
        key_batch=ptx.clamp(key_batch, 0, p.key_batches - 1),
        key_start=key_start + padding,
        key_length=key_used - padding,
    )


def prefetch_entries(p: Parameters) -> None:
    """Brings the usual lengths into L2. It may precede the wait for the kernel before."""
    batch = cute.arch.thread_idx()[0] * 32
    for name in ("seqused_k", "cu_seqlens_q"):
        exists = (getattr(p, name) != 0) & (batch < p.sequences)
        memory.prefetch(address_in(p, name, 4, batch=batch), exists)


def read_entry(p: Parameters, index: Int32) -> Sequence:
    """One of `sequences`, and after them the packed rows before the first and after the last.

    There must be a sequence. It has no branch, so that several entries' loads overlap.
    """
    is_leading, is_trailing = index == p.sequences, index > p.sequences
    batch = select(is_leading, Int32(0), ptx.minimum(index, p.sequences - 1))
    own = read_sequence(p, batch)
    end = own.query_start + own.query_rows
    gap = own._replace(
        query_start=select(is_trailing, end, 0),
        query_rows=select(is_trailing, p.query_rows - end, own.query_start),
        query_length=Int32(0),
        key_length=Int32(0),
    )
    return Sequence(*map(partial(select, is_leading | is_trailing), gap, own))
