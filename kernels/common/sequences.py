"""Where ragged sequences lie, and the table that lists them longest first.

The table is int32. Its header of 8 words holds a work counter, which starts at 0, and the number
of token tiles. Records of 8 words follow: the number of tiles in all earlier records, then a
`Sequence`. Packed rows outside every sequence form two more records, which have no keys.
"""

from typing import NamedTuple

from cutlass import Int32

RECORD_WORDS = 8
COUNTER_WORD, TILES_WORD = 0, 1


class Sequence(NamedTuple):
    """Every range is already clamped to its array."""

    batch: Int32  # indexes q, out, lse, bias, slopes, scales and the page table
    query_start: Int32  # its first row in q, out and lse
    query_rows: Int32  # rows to write; those from query_length on see no key
    query_length: Int32
    key_batch: Int32  # indexes k and v unless they are paged
    key_start: Int32
    key_length: Int32
