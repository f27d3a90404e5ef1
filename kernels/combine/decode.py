"""Merges the splits of the tiles that common/split_kv.py cut.

Each record gets `record_blocks` thread blocks. With free cuts, the records of all the partitions
that continued a tile share its rows, so the threads follow the splits.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, cute

from aot_build.declaration import Declaration, Parameters

from ..common.split_kv import (
    LANE_SPLITS,
    MOST_LANE_BITS,
    RECORD_BYTES,
    CutRequest,
    Tokens,
    count_lane_bits,
    read_cut,
)
from ..hardware import ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from .lanes import merge_splits
from .output import COMBINE, store_request_row

THREADS = 128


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
            "depth": LANE_SPLITS,
            "most_group_bits": MOST_LANE_BITS,
            "record_bytes": RECORD_BYTES,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    record, block = ptx.divide(cute.arch.block_idx()[0], p.record_blocks)
    target_of(config).end_prologue()
    cut, tokens = read_cut(p, record)
    if cut.splits > 1:
        _merge_tile(p, cut, tokens, record, block)


@cute.jit
def _merge_tile(
    p: Parameters, cut: CutRequest, tokens: Tokens, record: Int32, block: Int32
) -> None:
    helper = select(p.splits == 0, record - cut.second_slot, 0)
    helpers = select(p.splits == 0, cut.splits - 1, 1)
    lane_bits, rows, vectors = count_lane_bits(cut.splits), tokens.number * p.heads, p.out_dim >> 2
    first = (helper * p.record_blocks + block) * THREADS
    while first < rows * vectors << lane_bits:
        thread = first + cute.arch.thread_idx()[0]
        row, vector = ptx.divide(thread >> lane_bits, vectors)
        own = cut._replace(splits=select(row < rows, cut.splits, 0))
        state = merge_splits(p, own, row, vector * 4, lane_bits)
        is_first = thread & (1 << lane_bits) - 1 == 0
        store_request_row(p, tokens, row, vector * 4, state, where=is_first)
        first += helpers * p.record_blocks * THREADS
