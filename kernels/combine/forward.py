"""Merges the splits of the forward kernels, which the split table lists (common/split_table.py).

The grid is fixed, and its thread blocks take the table's units in turn.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, cute

from aot_build.declaration import Declaration, Parameters

from ..common.sequences import find_record
from ..common.split_kv import CutRequest
from ..common.split_table import LANES, SPLITS, UNIT_THREADS, SplitRecord, read_split_record
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from .lanes import LaneSplits
from .output import MERGED, Destination


@dataclass(frozen=True)
class Config:
    arch: str
    min_blocks: int = 3


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={**SPLITS, **MERGED, "records": "i32"},
        threads=UNIT_THREADS,
        min_blocks=config.min_blocks,
        waits_for_predecessor=target_of(config).has_dependent_launch,
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    unit, units, index = Int32(cute.arch.block_idx()[0]), memory.load(p.split_table), Int32(0)
    while unit < units:
        index = find_record(p.split_table, p.records, unit, index)
        _merge_unit(p, read_split_record(p.split_table, index), unit)
        unit += cute.arch.grid_dim()[0]


def _merge_unit(p: Parameters, record: SplitRecord, unit: Int32) -> None:
    thread = (unit - record.first_unit) * UNIT_THREADS + cute.arch.thread_idx()[0]
    row, vector = ptx.divide(thread >> record.lane_bits, p.out_dim >> 2)
    token, head = ptx.divide(row, p.partial_rows)
    exists, slot = token < record.query_rows, record.first_slot + token * record.splits
    cut = CutRequest(select(exists, record.splits, 0), slot, slot + 1)
    state = LaneSplits(p, LANES, cut, head, vector * 4, record.lane_bits).merge()
    place = {"batch": record.batch, "row": record.query_start + token, "head": head}
    is_first = thread & (1 << record.lane_bits) - 1 == 0
    Destination.at(p, place, vector * 4).store(p, state, where=exists & is_first)
