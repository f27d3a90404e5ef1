"""The workspace: row statistics and dq_accum, for each band of 16 queries of one head.

In the statistics, each sequence is padded to whole blocks of tile_rows. Packed sequence s starts at
block start // tile_rows + s + 1, and the rows outside every sequence form sequences -1 and `batch`.
For example, with tile_rows of 64, sequences that start at rows 0 and 70 begin at blocks 1 and 3:
row 70 is the first row of band 12, since a block has four bands.

A band's statistics are three vectors, in which a thread's four columns of a fragment lie together.
Its dq_accum is dQ in float32, as 16 x 8 fragments. A main kernel with the fact `dq_is_vectorized`
lays a fragment out as [lane][word], and the others, which add a word at a time, as [word][lane].

dq_accum is padded likewise, unless the sequences are packed. It is then (heads, rows, columns), and
each band lies in the place of its own rows. A sequence's last rows in use may be too few for a
band's fragments: such a short band is laid out as [row][column].
A band with no row in use is never touched.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute, select_

from aot_build.declaration import Parameters

from ..common.arrays import load_entry
from ..common.parameters import Group, strided
from ..common.sequences import bisect_offsets
from ..hardware import memory, ptx
from ..hardware.fragments import THREAD_ROWS, first_column
from ..hardware.ptx import select

ROWS = 16
STATISTICS_BYTES, FRAGMENT_BYTES = 208, 512
HUGE_LSE = 1024.0  # below it, a fused exponent is off by under 2^-13
# These are places in the statistics. A row that sees no key has a SHIFT and an EXPONENT of -inf,
# and a DELTA of 0.
EXPONENT = 0  # -lse * log2(e)
DELTA = 64  # grad_lse - dO . O
SHIFT = 128  # -lse
IS_HUGE = 192  # whether an LSE is so large that EXPONENT's rounding would show in the weights
SINK_TERM = 196  # the band's share of the sink's gradient
# In a block's first band, two words count the tiles of keys that have added to its dq_accum.
SEMAPHORES = 200
IS_FINAL = 2**30  # in their place, if the block's only tile has written its rows in use to grad_q

STATISTICS: Group = {"statistics": "address"}  # (heads, head_blocks, bands of a block)
DQ_ACCUM: Group = {
    "dq_accum": "address",  # with a fragment for every 8 columns
    "head_blocks": "i32",
    "sequence_blocks": "i32",  # 1 if packed
    "packed": "i32",
}

# For the kernels that give a warp one band. Heads run fastest.
BAND_PER_WARP: Group = {
    **STATISTICS,
    **DQ_ACCUM,
    **strided("cu_seqlens_q", "batch"),
    **strided("seqused_q", "batch"),
    "sequences": "i32",
    "query_rows": "i32",
    "heads": "i32",
    "tile_rows": "i32",
    "accum_columns": "i32",  # a multiple of 32
    "dq_needs_clearing": "i32",  # a fact of the main kernel; if 0, a block's first tile stores
}
WARPS = 4


class Band(NamedTuple):
    exists: Boolean
    index: Int64  # in the statistics
    within: Int32  # its block
    head: Int32
    batch: Int32
    in_sequence: Boolean
    first_row: Int32  # in q
    rows: Int32  # of its sequence from there on; may be negative
    used: Int32  # those of them that are in use


class DqRows(NamedTuple):
    """A place in dq_accum where a band starts."""

    address: Int64
    count: Int32  # how many rows of the sequence dq_accum holds from there on; may be negative

    def after(self, bands: Int32 | int, columns: int) -> "DqRows":
        return DqRows(self.address + Int64(bands * (ROWS * columns * 4)), self.count - bands * ROWS)


def first_block(p: Parameters, batch: Int32, start: Int32, tile_rows: Int32 | int) -> Int32:
    return ptx.divide(start, tile_rows)[0] + batch * p.sequence_blocks + p.packed


def first_band(p: Parameters, head: Int32, block: Int32, tile_rows: Int32 | int) -> Int64:
    return (Int64(head) * Int64(p.head_blocks) + Int64(block)) * Int64(tile_rows >> 4)


@cute.jit
def own_band(p: Parameters) -> Band:
    number = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
    band, head = ptx.divide(number, p.heads)
    block, within = ptx.divide(band, p.tile_rows >> 4)
    batch, start, end = ptx.divide(block, p.sequence_blocks)[0], Int32(0), p.query_rows
    if p.packed != 0:
        batch, start, end = _packed_sequence(p, block)
    row = start + (block - first_block(p, batch, start, p.tile_rows)) * p.tile_rows + within * ROWS
    exists, in_sequence = block < p.head_blocks, (batch >= 0) & (batch < p.sequences)
    index = first_band(p, head, block, p.tile_rows) + Int64(within)
    batch = Int32(select_(in_sequence, batch, 0))
    used = select(in_sequence, end - row, 0)
    if exists & in_sequence & (p.seqused_q != 0):
        used = ptx.minimum(
            used, ptx.maximum(load_entry(p, "seqused_q", batch=batch), 0) + start - row
        )
    return Band(exists, index, within, head, batch, in_sequence, row, end - row, used)


def _packed_sequence(p: Parameters, block: Int32) -> tuple[Int32, Int32, Int32]:
    """The last sequence that starts by this block, with its first row and its end."""

    def has_begun(sequence: Int32, offset: Int32) -> Boolean:
        return first_block(p, sequence, ptx.clamp(offset, 0, p.query_rows), p.tile_rows) <= block

    sequence, start, end = bisect_offsets(p, "cu_seqlens_q", has_begun, p.query_rows)
    return sequence, ptx.clamp(start, 0, p.query_rows), ptx.clamp(end, 0, p.query_rows)


def dq_address(p: Parameters, band: Int64, columns: Int32 | int) -> Int64:
    return p.dq_accum + band * Int64(columns * (ROWS * 4))


def dq_rows(
    p: Parameters, band: Int64, head: Int32, row: Int32, used: Int32, columns: Int32 | int
) -> DqRows:
    """For a band that starts at `row` of q, from where on its sequence has `used` rows in use."""
    packed = p.dq_accum + (Int64(head) * Int64(p.query_rows) + Int64(row)) * Int64(columns * 4)
    address = select(p.packed != 0, packed, dq_address(p, band, columns))
    return DqRows(address, select(p.packed != 0, used, (used + ROWS - 1) & -ROWS))


def own_dq_rows(p: Parameters, band: Band) -> DqRows:
    return dq_rows(p, band.index, band.head, band.first_row, band.used, p.accum_columns)


def short_band_rows(rows: DqRows, columns: Int32 | int) -> list[tuple[Int64, Boolean]]:
    """For each of the thread's two rows of a fragment: its first pair's address, if it exists."""
    own = [(cute.arch.lane_idx() >> 2) + 8 * r for r in THREAD_ROWS]
    return [(rows.address + Int64((n * columns + first_column()) * 4), n < rows.count) for n in own]


def add_to_short_band(
    own: list[tuple[Int64, Boolean]], column: Int32 | int, fragment: list[Float32], words: int
) -> None:
    """Adds a fragment to the rows that `short_band_rows` gave, one or two words at a time."""
    for first in range(0, 4, words):
        address, exists = own[first // 2]
        values = fragment[first : first + words]
        memory.atomic_add(address + Int64((column + first % 2) * 4), *values, where=exists)


def place_of(row: Int32) -> Int32:
    """The byte of a row within one vector of its band's statistics."""
    return ((row & 6) * 2 + (row >> 3) * 2 + (row & 1)) * 4
