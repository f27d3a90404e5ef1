"""Writes the table of ragged sequences (common/sequences.py), with one thread block.

Each run of THREADS records is sorted by the keys of its work items, longest first, so that long
tiles start early and short ones fill the end of the attention kernel. With `splits`, it first
decides how to split each sequence's keys, and also writes the split table (common/split_table.py).
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from aot_build.declaration import Declaration, Parameters

from ..common.mask import UNBOUNDED
from ..common.sequences import ENTRIES, RECORD_WORDS, Sequence, read_entry, record_address
from ..common.split_table import LANES, UNIT_THREADS, SplitRecord
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from ..hardware.warp import running_sums
from . import splitting

THREADS, _THREAD_BITS = 512, 9
_LONGEST_KEY = 2 ** (31 - _THREAD_BITS) - 1  # Longer items sort as if they had this many keys.
_RECORD_BYTES = RECORD_WORDS * 4
# Shared memory holds the sort keys, the sorted records, and each warp's three sums.
_RECORDS, _SUMS = THREADS * 4, THREADS * (4 + _RECORD_BYTES)
_OWN_BYTES = _SUMS + 32 * 16


@dataclass(frozen=True)
class Config:
    arch: str
    splits: bool = False


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            "sequence_table": "address",
            **ENTRIES,
            **dict.fromkeys(("records", "tile_tokens", "most_tiles"), "i32"),
            "skipped_tokens": "i32",  # The decode kernel takes the sequences with up to this many.
            **(splitting.SPLITTING if config.splits else {}),
        },
        threads=THREADS,
        shared_bytes=_OWN_BYTES + config.splits * splitting.SHARED_BYTES,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"record_words": RECORD_WORDS, "most_sequences": splitting.MOST_SEQUENCES},
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    thread, shared = cute.arch.thread_idx()[0], memory.shared_base(alignment=16)
    longest = Int32(0)
    if const_expr(config.splits):
        longest = p.least_blocks
        if p.by_batch != 0:
            longest = splitting.choose_longest(p, shared + _OWN_BYTES)

    # These count the tiles of the runs so far, and with splits their slots and combine units.
    totals = (Int32(0),) * (3 if config.splits else 1)
    for base in cutlass.range(0, p.records, THREADS, unroll=1):
        index, sequence, splits = base + thread, Sequence.empty(), Int32(1)
        if (index < p.records) & (p.sequences > 0):
            sequence = read_entry(p, index).longer_than(p.skipped_tokens)
        elif index == 0:
            sequence = sequence._replace(query_rows=p.query_rows)
        keys = sequence.key_length
        if const_expr(config.splits):
            splits = splitting.count_splits(p, splitting.size_of(p, sequence), longest)
            keys = ptx.divide(ptx.minimum(keys, p.most_keys), splits)[0]
        rank = _rank(shared, keys, ptx.minimum(p.records - base, THREADS))
        sequence, splits = _exchange(shared, rank, sequence, splits)
        totals = _write_records(config, p, shared, index, sequence, splits, totals)
    if thread == 0:
        memory.store(p.sequence_table, Int32(0), totals[0])
        if const_expr(config.splits):
            memory.store(p.split_table, totals[2])


@cute.jit
def _rank(shared: Int32, keys: Int32, count: Int32) -> Int32:
    """Returns the thread's place among the first `count`. Later threads keep their own places."""
    thread = cute.arch.thread_idx()[0]
    own = ptx.minimum(keys, _LONGEST_KEY) << _THREAD_BITS | THREADS - 1 - thread
    memory.store(shared + thread * 4, own)
    cute.arch.barrier()
    rank = thread
    if thread < count:
        rank = Int32(0)
        for first in cutlass.range(0, count, 8, unroll=1):
            rank += _count_above(shared + first * 4, own)
    return rank


def _count_above(address: Int32, own: Int32) -> Int32:
    others = [word for step in (0, 16) for word in memory.load_vector(address + step, Int32, 4)]
    return sum(Int32(other > own) for other in others)


def _exchange(
    shared: Int32, rank: Int32, sequence: Sequence, splits: Int32
) -> tuple[Sequence, Int32]:
    """Hands this thread's sequence to thread `rank`, and returns the one that it is handed."""
    _store_record(shared + _RECORDS + rank * _RECORD_BYTES, splits, *sequence)
    cute.arch.barrier()
    own = shared + _RECORDS + cute.arch.thread_idx()[0] * _RECORD_BYTES
    splits, *fields = (
        word for step in (0, 16) for word in memory.load_vector(own + step, Int32, 4)
    )
    return Sequence(*fields), splits


def _write_records(
    config: Config,
    p: Parameters,
    shared: Int32,
    index: Int32,
    sequence: Sequence,
    splits: Int32,
    totals: tuple[Int32, ...],
) -> tuple[Int32, ...]:
    """Offsets that run backwards make sequences overlap. What that adds to the sums is dropped."""
    counts = [ptx.ceil_divide(sequence.query_rows, p.tile_tokens) * splits]
    limits = [p.most_tiles]
    if config.splits:
        rows = select(splits > 1, sequence.query_rows, 0)
        lane_bits = LANES.count_bits(splits)
        counts += [rows * splits, ptx.ceil_divide(rows * p.slot_vectors << lane_bits, UNIT_THREADS)]
        limits += [p.slots, Int32(UNBOUNDED - 1)]
    firsts, totals = _prefix_sums(shared + _SUMS, counts, limits, totals)
    exists = index < p.records
    _store_record(record_address(p.sequence_table, index), firsts[0], *sequence, where=exists)
    if config.splits:
        first_slot = ptx.minimum(firsts[1], p.slots - counts[1])
        record = SplitRecord(firsts[2], splits, first_slot, lane_bits, *sequence[:3])
        _store_record(record_address(p.split_table, index), *record, Int32(0), where=exists)
    return totals


def _prefix_sums(
    shared: Int32, counts: list[Int32], limits: list[Int32], totals: tuple[Int32, ...]
) -> tuple[list[Int32], tuple[Int32, ...]]:
    """For each count, its total plus the earlier threads' counts, and its total with them all."""
    warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
    throughs = running_sums(list(map(ptx.minimum, counts, limits)), limits)
    for i, through in enumerate(throughs):
        memory.store(shared + warp * 16 + 4 * i, through, where=lane == 31)
    below = [select(lane > 0, _from_lane(through, (lane - 1) & 31), 0) for through in throughs]
    cute.arch.barrier()
    # Lane w + 1 takes the sums of warp w, and lane 0 the totals so far.
    earlier = shared + ((lane - 1) & THREADS // 32 - 1) * 16
    sums = [
        select(lane == 0, total, memory.load(earlier + 4 * i)) for i, total in enumerate(totals)
    ]
    starts = running_sums(sums, limits)
    firsts = [_from_lane(start, warp) + own for start, own in zip(starts, below, strict=True)]
    new_totals = tuple(_from_lane(start, THREADS // 32) for start in starts)
    return list(map(ptx.minimum, firsts, limits)), new_totals


def _from_lane(value: Int32, lane: Int32 | int) -> Int32:
    return Int32(cute.arch.shuffle_sync(value, lane))


def _store_record(address: Any, *words: Int32, where: Boolean | None = None) -> None:
    memory.store(address, *words[:4], where=where)
    memory.store(address + 16, *words[4:], where=where)
