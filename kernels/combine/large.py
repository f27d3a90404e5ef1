"""Merges the splits of tiles that common/split_kv.py cut wherever a share ended.

It is for partial results up to a hundred times larger than those of combine/decode.py, so a thread
takes several vectors at once. A tile that 2^k or more partitions continued is shared among the
thread blocks of the first 2^k of them. Every thread then loads at most eight vectors, all at once,
whether the batch has one cut tile or 100.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Float32, Int32, cute, range_constexpr

from aot_build.declaration import Declaration, Parameters, Traced

from ..common.merge import State, merge
from ..common.split_kv import RECORD_BYTES, CutRequest, Partial, Tokens, read_cut
from ..hardware import memory, ptx
from ..hardware.target import target_of
from .output import COMBINE, Destination

THREADS, _THREAD_BITS = 256, 8
_LOADS = 8
_BLOCK_VECTORS = THREADS * _LOADS // 2  # what a thread block merges of a tile in two splits


@dataclass(frozen=True)
class Config:
    arch: str


@dataclass(frozen=True)
class Vectors:
    """A format of partial results, in which a row is vectors of 16 bytes."""

    values: int  # in one
    load: Callable[[Parameters, Int32, Int32, Int32, Boolean], State]  # by slot, row and vector
    store: Callable[[Parameters, Tokens, Int32, Int32, State, Boolean], None]  # by row and vector

    @property
    def state_bytes(self) -> int:
        return 4 * self.values + 16


def _load_floats(p: Parameters, slot: Int32, row: Int32, vector: Int32, exists: Boolean) -> State:
    return Partial.at(p, slot, row, vector * 4).load(exists)


def _store_floats(
    p: Parameters, tokens: Tokens, row: Int32, vector: Int32, state: State, where: Boolean
) -> None:
    where &= row < tokens.number * p.heads
    Destination.in_tile(p, tokens, row, vector * 4).store(p, state, where)


_FLOATS = Vectors(4, _load_floats, _store_floats)


def declare(config: Config) -> Declaration:
    return declare_merge(config, _FLOATS, min_blocks=4, facts={})


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    merge_cuts(config, p, _FLOATS)


def declare_merge(
    config: Config, vectors: Vectors, min_blocks: int, facts: Mapping[str, int]
) -> Declaration:
    block_values = vectors.values * _BLOCK_VECTORS
    return Declaration(
        parameters=COMBINE,
        threads=THREADS,
        shared_bytes=THREADS * vectors.state_bytes,
        min_blocks=min_blocks,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"block_values": block_values, "record_bytes": RECORD_BYTES, **facts},
    )


@cute.jit
def merge_cuts(config: Constexpr, p: Parameters, vectors: Constexpr) -> None:
    """The grid is (values / block_values, partitions - 1): partition 0 continues nothing."""
    shared = memory.shared_base(alignment=16)
    block, partition = cute.arch.block_idx()[0], cute.arch.block_idx()[1] + 1
    thread = cute.arch.thread_idx()[0]
    target_of(config).end_prologue()
    record, tokens = read_cut(p, partition)
    tile = _CutTile(p, vectors, record, tokens)
    helper_bits = ptx.floor_log2(ptx.maximum(record.splits - 1, 1))
    helper = partition - record.second_slot
    first = (helper * cute.arch.grid_dim()[0] + block) * (Int32(_BLOCK_VECTORS) >> helper_bits)
    # The grid suits a full tile, and a decode has only its first rows.
    if (record.splits > 1) & (helper >> helper_bits == 0) & (first < tile.count_vectors()):
        if helper_bits == 0:
            tile.merge_alone(first + thread, 2)
        elif helper_bits == 1:
            tile.merge_alone(first + thread, 4)
        else:
            tile.merge_in_groups(first, helper_bits - 2, shared)


class _CutTile(Traced):
    """Its vectors are numbered through all its rows."""

    def __init__(self, p: Parameters, vectors: Vectors, record: CutRequest, tokens: Tokens) -> None:
        self.p, self.vectors, self.record, self.tokens = p, vectors, record, tokens

    def merge_alone(self, first: Int32, most_splits: int) -> None:
        own = [first + THREADS * i for i in range(_LOADS // most_splits)]
        loaded = [[self.load(Int32(i), vector) for i in range(most_splits)] for vector in own]
        for vector, parts in zip(own, loaded, strict=True):
            self.store(vector, merge(parts), Boolean(True))

    @cute.jit
    def merge_in_groups(self, first: Int32, group_bits: Int32, sums: Int32) -> None:
        """Each group of threads takes eight splits, and the groups are added as a tree."""
        thread, width = cute.arch.thread_idx()[0], Int32(THREADS) >> group_bits
        group, vector = thread >> (_THREAD_BITS - group_bits), first + (thread & (width - 1))
        own = sums + thread * self.vectors.state_bytes
        self.write(own, merge([self.load(group * _LOADS + i, vector) for i in range(_LOADS)]))
        for level in range_constexpr(1, _THREAD_BITS + 1):
            if group_bits >= level:
                cute.arch.barrier()
                if thread < THREADS >> level:
                    other = own + (THREADS >> level) * self.vectors.state_bytes
                    self.write(own, merge([self.read(own), self.read(other)]))
        self.store(vector, self.read(own), group == 0)

    def row_vectors(self) -> Int32:
        return self.p.out_dim >> (self.vectors.values.bit_length() - 1)

    def count_vectors(self) -> Int32:
        return self.tokens.number * self.p.heads * self.row_vectors()

    def place(self, vector: Int32) -> tuple[Int32, Int32]:
        """A vector's row, and its number there."""
        return ptx.divide(vector, self.row_vectors())

    def load(self, split: Int32, vector: Int32) -> State:
        row, number = self.place(vector)
        exists = (split < self.record.splits) & (row < self.tokens.number * self.p.heads)
        return self.vectors.load(self.p, self.record.slot(split), row, number, exists)

    def store(self, vector: Int32, state: State, where: Boolean) -> None:
        self.vectors.store(self.p, self.tokens, *self.place(vector), state, where)

    def write(self, address: Int32, state: State) -> None:
        memory.store(address, state.maximum, state.total)
        for first in range(0, self.vectors.values, 4):
            memory.store(address + 16 + 4 * first, *state.values[first : first + 4])

    def read(self, address: Int32) -> State:
        maximum, total = memory.load_vector(address, Float32, 2)
        places = range(16, self.vectors.state_bytes, 16)
        values = [x for byte in places for x in memory.load_vector(address + byte, Float32, 4)]
        return State(maximum, total, tuple(values))
