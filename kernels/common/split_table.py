"""Split-KV for the forward kernels: how each sequence's keys are split, and where the results go.

The split table has the shape and the order of the sequence table (sequences.py). Its header holds
the number of combine units, and each record is a `SplitRecord`. A sequence with s splits has s
times its tiles in the sequence table. Split j of its token t goes to slot first_slot + t * s + j of
the partial results, which has a row for each head. Split 0 carries the sinks.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, cute

from aot_build.declaration import Parameters

from ..hardware import ptx
from .mask import Span
from .merge import LaneShape
from .parameters import Group
from .sequences import read_record

UNIT_THREADS = 256  # A combine unit is the work of one thread block of combine/forward.py.
# 16 lanes hold a split from each of an H100's 132 multiprocessors.
LANES = LaneShape(depth=9, most_bits=4)

SPLITS: Group = {
    "split_table": "address",  # null if no sequence is split
    "partial_outs": "address",
    "partial_lses": "address",
    "partial_rows": "i32",  # the number of heads
}


class SplitRecord(NamedTuple):
    first_unit: Int32
    splits: Int32  # With 1, the sequence has no slots and no units.
    first_slot: Int32
    lane_bits: Int32  # 2^lane_bits lanes share four columns of a row
    batch: Int32
    query_start: Int32
    query_rows: Int32


def read_split_record(table: Int64, index: Int32) -> SplitRecord:
    first_unit, rest = read_record(table, index)
    return SplitRecord(first_unit, *rest[:6])


@cute.jit
def read_splits(p: Parameters, index: Int32) -> tuple[Int32, Int32]:
    """Returns a record's number of splits and its first slot."""
    splits, first_slot = Int32(1), Int32(0)
    if p.split_table != 0:
        record = read_split_record(p.split_table, index)
        splits, first_slot = record.splits, record.first_slot
    return splits, first_slot


def blocks_of_split(blocks: Int32, split: Int32, splits: Int32) -> Span:
    """The splits' numbers of blocks differ by at most one."""
    each, spare = ptx.divide(blocks, splits)
    return Span(*(index * each + ptx.minimum(index, spare) for index in (split, split + 1)))
