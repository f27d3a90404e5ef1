"""Merges the splits of requests that common/split_kv.py cut wherever a share ended.

MLA's partial results are up to a hundred times larger than those of combine/decode.py, so a thread
here takes several vectors at once. A request that 2^k or
more partitions continued is shared among the thread blocks of the first 2^k of them. Every
thread then makes at most eight loads, all at once, whether the batch has one cut request or 100.
"""

from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Float32, Int32, cute, range_constexpr

from aot_build.declaration import Declaration, Parameters

from ..common.merge import State, merge
from ..common.split_kv import RECORD_BYTES, CutRequest, Tokens, load_partial, read_cut
from ..hardware import memory, ptx
from ..hardware.target import target_of
from .output import COMBINE, store_request_row

THREADS, _THREAD_BITS = 256, 8
_LOADS = 8
# What a thread block merges of a request in two splits. A vector is four columns.
_BLOCK_VECTORS = THREADS * _LOADS // 2
_SUM_BYTES = 32


@dataclass(frozen=True)
class Config:
    arch: str


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters=COMBINE,
        threads=THREADS,
        shared_bytes=THREADS * _SUM_BYTES,
        min_blocks=4,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"block_values": 4 * _BLOCK_VECTORS, "record_bytes": RECORD_BYTES},
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    """The grid is (values / block_values, partitions - 1): partition 0 continues nothing."""
    shared = memory.shared_base(alignment=16)
    block, partition = cute.arch.block_idx()[0], cute.arch.block_idx()[1] + 1
    thread = cute.arch.thread_idx()[0]
    target_of(config).end_prologue()
    record, tokens = read_cut(p, partition)
    helper_bits = ptx.floor_log2(ptx.maximum(record.splits - 1, 1))
    helper = partition - record.second_slot
    if (record.splits > 1) & (helper >> helper_bits == 0):
        first = (helper * cute.arch.grid_dim()[0] + block) * (Int32(_BLOCK_VECTORS) >> helper_bits)
        if helper_bits == 0:
            _merge_alone(p, record, tokens, first + thread, 2)
        elif helper_bits == 1:
            _merge_alone(p, record, tokens, first + thread, 4)
        else:
            _merge_in_groups(p, record, tokens, first, helper_bits - 2, shared)


def _merge_alone(
    p: Parameters, record: CutRequest, tokens: Tokens, first: Int32, most_splits: int
) -> None:
    vectors = [first + THREADS * i for i in range(_LOADS // most_splits)]
    loaded = [[_load(p, record, tokens, Int32(i), v) for i in range(most_splits)] for v in vectors]
    for vector, parts in zip(vectors, loaded, strict=True):
        _store(p, tokens, vector, merge(parts), Boolean(True))


@cute.jit
def _merge_in_groups(
    p: Parameters, record: CutRequest, tokens: Tokens, first: Int32, group_bits: Int32, sums: Int32
) -> None:
    """Each group of threads takes eight splits, and the groups are added as a tree."""
    thread, width = cute.arch.thread_idx()[0], Int32(THREADS) >> group_bits
    group, vector = thread >> (_THREAD_BITS - group_bits), first + (thread & (width - 1))
    own = sums + thread * _SUM_BYTES
    _write(
        own, merge([_load(p, record, tokens, group * _LOADS + i, vector) for i in range(_LOADS)])
    )
    for level in range_constexpr(1, _THREAD_BITS + 1):
        if group_bits >= level:
            cute.arch.barrier()
            if thread < THREADS >> level:
                _write(own, merge([_read(own), _read(own + (THREADS >> level) * _SUM_BYTES)]))
    _store(p, tokens, vector, _read(own), group == 0)


def _place(p: Parameters, vector: Int32) -> tuple[Int32, Int32]:
    """A vector's row, and its number there."""
    return ptx.divide(vector, p.out_dim >> 2)


def _load(p: Parameters, record: CutRequest, tokens: Tokens, split: Int32, vector: Int32) -> State:
    row, column = _place(p, vector)
    exists = (split < record.splits) & (row < tokens.number * p.heads)
    return load_partial(p, record.slot(split), row, column * 4, exists)


def _write(address: Int32, state: State) -> None:
    memory.store(address, *state.values)
    memory.store(address + 16, state.maximum, state.total)


def _read(address: Int32) -> State:
    maximum, total = memory.load_vector(address + 16, Float32, 2)
    return State(maximum, total, tuple(memory.load_vector(address, Float32, 4)))


def _store(p: Parameters, tokens: Tokens, vector: Int32, state: State, where: Boolean) -> None:
    row, column = _place(p, vector)
    store_request_row(p, tokens, row, column * 4, state, where)
