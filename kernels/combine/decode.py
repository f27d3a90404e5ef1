"""Merges the splits of the tiles that common/split_kv.py cut.

Each record gets `record_blocks` thread blocks. With free cuts, the records of all the partitions
that continued a tile share its rows, so the threads follow the splits.
"""

from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Int32, cute

from aot_build.declaration import Declaration, Parameters

from ..common.merge import LaneShape
from ..common.split_kv import RECORD_BYTES
from ..hardware import ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from .guess import GuessedRecord
from .lanes import LaneSplits
from .output import COMBINE, Destination

THREADS = 128
# 32 lanes hold a split from each of an H100's 132 multiprocessors. A depth of 9 would spill.
_LANES = LaneShape(depth=5, most_bits=5)


@dataclass(frozen=True)
class Config:
    arch: str


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={**COMBINE, "record_blocks": "i32"},
        threads=THREADS,
        min_blocks=8,  # 64 registers, so that it can wait beside a running decode kernel
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={
            "depth": _LANES.depth,
            "most_group_bits": _LANES.most_bits,
            "record_bytes": RECORD_BYTES,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    index, block = ptx.divide(cute.arch.block_idx()[0], p.record_blocks)
    target_of(config).launch_dependents()
    record, again = GuessedRecord(p, target_of(config), index), Boolean(True)
    while again:
        _merge_tile(p, record, index, block)
        record.wait()
        again = record.revise()


@cute.jit
def _merge_tile(p: Parameters, record: GuessedRecord, index: Int32, block: Int32) -> None:
    cut, tokens, rows = record.read()
    helper = select((p.splits == 0) & (rows > 0), index - cut.second_slot, 0)
    helpers = select(p.splits == 0, cut.splits - 1, 1)
    lane_bits, vectors = _LANES.count_bits(ptx.maximum(cut.splits, 1)), p.out_dim >> 2
    first = (helper * p.record_blocks + block) * THREADS
    while (first < rows * vectors << lane_bits) & record.holds():
        thread = first + cute.arch.thread_idx()[0]
        row, vector = ptx.divide(thread >> lane_bits, vectors)
        own = cut._replace(splits=select(row < rows, cut.splits, 0))
        splits = LaneSplits(p, _LANES, own, row, vector * 4, lane_bits)
        destination = Destination.in_tile(p, tokens, row, vector * 4).pinned()
        is_writer = (thread & (1 << lane_bits) - 1 == 0) & (row < rows)
        record.wait()
        state = splits.merge()
        destination.store(p, state, where=is_writer & record.holds())
        first += helpers * p.record_blocks * THREADS
