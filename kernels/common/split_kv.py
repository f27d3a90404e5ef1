"""Split-KV in the manner of stream-K: divides a batch's keys equally, from the real lengths.

A request has some tiles of tokens, and each tile takes the request's blocks of keys. All those
blocks are laid end to end, each tile's followed by `split_cost` empty places, and partition n takes
the nth equal share. What it gets of one tile is a split. With `splits` > 0 a request is one tile
that is cut by its own length alone, and a partition takes the splits that start in its share.

Any warp can work this out by itself, so there is no scheduling kernel and no counter. A split that
is not its whole tile goes to a slot of the partial results, which a combine kernel merges.

For example, requests A and B of 7 and 2 blocks, with a split cost of 1, take 11 places. Two
partitions get shares of 5, so A has two splits and B one:

    place      0  1  2  3  4 | 5  6  7  8  9 | 10
    block      A0 A1 A2 A3 A4| A5 A6 -  B0 B1| -
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from aot_build.declaration import Parameters, Traced

from ..hardware import memory, ptx
from ..hardware.ptx import as_float, as_floats, select
from ..hardware.warp import across_warp, ballot, count_bits, running_sums
from .merge import EMPTY_LSE_BITS, State
from .parameters import Group

RECORD_BYTES = 16  # splits + (second_slot << 16), and then the Tokens

PARTIALS: Group = {
    "partitions": "i32",
    "splits": "i32",  # With 0, the cuts are free: they lie wherever a share ends.
    # A record for each partition, or with `splits` for each request. Null if nothing can be cut.
    "split_records": "address",
    "partial_outs": "address",  # float32 (slots, partial_rows, out_dim), each normalised
    "partial_lses": "address",  # float32 (slots, partial_rows), natural log; -inf with no keys
    "partial_rows": "i32",  # a tile's tokens * heads; a row is token * heads + head
    "out_dim": "i32",
}

SHARES: Group = {
    "split_records": "address",
    "requests": "i32",
    "partitions": "i32",
    "split_cost": "i32",  # in blocks
    "least_share": "i32",
}

ALIGNED_SHARES: Group = {**SHARES, "least_aligned_blocks": "i32"}
SPLIT_KV: Group = {**PARTIALS, **SHARES, "least_split": "i32"}  # in blocks, with `splits`


class Extent(NamedTuple):
    """A request's part of the line. The planner sees to it that the line has under 2^30 places."""

    tiles: Int32  # 0 for a request that the kernel leaves out. With `splits`, always 1.
    blocks: Int32  # of each tile. One with no keys is given one block.
    facts: tuple[Int32, ...] = ()  # whatever else was read, which `Share.facts` hands back

    def from_lane(self, lane: Int32) -> "Extent":
        own = (self.tiles, self.blocks, *self.facts)
        tiles, blocks, *facts = (Int32(cute.arch.shuffle_sync(value, lane)) for value in own)
        return Extent(tiles, blocks, tuple(facts))


class Split(NamedTuple):
    request: Int32
    tile: Int32
    first_block: Int32
    blocks: Int32  # 0 when there are no more splits
    tile_blocks: Int32
    slot: Int32  # of the partial results; -1 if the split is its whole tile


class Tokens(NamedTuple):
    """Where a tile's results go in `out` and `lse`."""

    batch: Int32
    first: Int32
    number: Int32


class CutRequest(NamedTuple):
    """The splits that a combine kernel merges. With under two it is idle."""

    splits: Int32
    first_slot: Int32
    second_slot: Int32  # Later splits follow it. With free cuts, it is also that split's partition.

    def slot(self, split: Int32) -> Int32:
        return select(split == 0, self.first_slot, self.second_slot + split - 1)


class _Survey(NamedTuple):
    total: Int32  # places on the line
    share: Int32
    request: Int32  # in which the partition's share starts
    start: Int32  # that request's place
    extent: Extent


class Partial(NamedTuple):
    """The addresses of some columns of a row of a split's result, and of the row's LSE."""

    out: Int64
    lse: Int64

    @staticmethod
    def at(p: Parameters, slot: Int32, row: Int32, column: Int32) -> "Partial":
        out, lse = partial_addresses(p, slot, row)
        return Partial(out + Int64(column * 4), lse)

    def pinned(self) -> "Partial":
        return Partial(*map(ptx.pinned, self))

    def load(self, exists: Boolean) -> State:
        """Four columns. A split that does not exist is empty."""
        lse = as_float(memory.load_bytes(self.lse, 4, exists, EMPTY_LSE_BITS)[0])
        return State.of(lse, as_floats(memory.load_bytes(self.out, 16, exists)))


def read_cut(p: Parameters, record: Int32) -> tuple[CutRequest, Tokens]:
    return decode_record(p, record, memory.load_vector(record_address(p, record), Int32, 4))


def decode_record(p: Parameters, record: Int32, words: list[Int32]) -> tuple[CutRequest, Tokens]:
    """With free cuts, a partition's record has the tile that it continued."""
    word, *tokens = words
    second_slot = select(p.splits == 0, word >> 16, record * p.splits + 1)
    first_slot = second_slot - 1 + select(p.splits == 0, p.partitions, 0)
    return CutRequest(word & 0xFFFF, first_slot, second_slot), Tokens(*tokens)


def record_address(p: Parameters, record: Int32) -> Int64:
    return p.split_records + Int64(record) * RECORD_BYTES


def partial_addresses(p: Parameters, slot: Int32, row: Int32) -> tuple[Int64, Int64]:
    """Returns the addresses of a row's partial output and of its LSE."""
    index = Int64(slot) * Int64(p.partial_rows) + Int64(row)
    return p.partial_outs + index * Int64(p.out_dim * 4), p.partial_lses + index * 4


class Share(Traced):
    """Hands out one partition's splits. Whole warps use it, after the dependent-launch wait.

    `measure(request)` may be given another request in each lane, and is called for `ahead` requests
    before any result is used. `keeps_records` holds in just one thread of all those that work on
    this partition, whose warp must pass every split to `record`.
    """

    def __init__(
        self,
        p: Parameters,
        partition: Int32,
        measure: Callable[[Int32], Extent],
        keeps_records: Boolean,
        ahead: int = 4,
    ) -> None:
        self._p, self._partition, self._measure, self._ahead = p, partition, measure, ahead
        self._keeps_records = keeps_records & (p.split_records != 0)
        total, self._share, request, start, self._surveyed = self._survey()
        self._end = ptx.minimum((partition + 1) * self._share, total)
        # The next request, its place, and the first place that has not been handed out.
        self._state = cute.make_rmem_tensor(3 + len(self._surveyed.facts), Int32)
        self._state[0], self._state[1], self._state[2] = request, start, partition * self._share
        is_keeper = self._keeps_records & self._cuts_freely()
        memory.store(record_address(p, partition), *[Int32(0)] * 4, where=is_keeper)

    def first_split(self) -> Split:
        """Does what the first `next_split` would, sooner: the survey has measured its request."""
        return self._find_split(Boolean(True))

    def next_split(self) -> Split:
        return self._find_split(Boolean(False))

    def facts(self) -> list[Int32]:
        """Those in the Extent of the last split's request."""
        return [self._state[3 + i] for i in range(len(self._surveyed.facts))]

    @cute.jit
    def _find_split(self, is_measured: Boolean) -> Split:
        state, extent = self._state, self._surveyed
        request, start, place = state[0], state[1], state[2]
        split = Split(*[Int32(0)] * len(Split._fields))
        while (split.blocks == 0) & (request < self._p.requests) & (place < self._end):
            if ~is_measured:
                extent = self._extent(request)
            is_measured = Boolean(False)
            following = start + self._places(extent)
            if place < following:
                split, place = self._cut(request, start, extent.blocks, place)
            if place >= following:
                request += 1
                start = following
        self._keep(request, start, place, *extent.facts)
        return split

    def _keep(self, *values: Int32) -> None:
        for i, value in enumerate(values):
            self._state[i] = value

    @cute.jit
    def record(self, split: Split, tokens: Tokens) -> None:
        """Tells the combine kernel of a tile that this partition continues."""
        if self._cuts_freely() & (split.first_block > 0) & (split.blocks > 0):
            start = self._partition * self._share - split.first_block
            first = ptx.divide(start, self._share)[0]
            last = ptx.divide(start + split.tile_blocks - 1, self._share)[0]
            self._write_record(self._partition, last - first + 1 + (first + 1 << 16), tokens)

    @cute.jit
    def _survey(self) -> _Survey:
        p, lane = self._p, cute.arch.lane_idx()
        request, start, total = Int32(0), Int32(0), Int32(0)
        if p.requests > 32:
            request, start, total = self._survey_runs()
        # Each lane measures one request.
        extent = self._extent(ptx.minimum(request + lane, p.requests - 1))
        own = select(request + lane < p.requests, self._places(extent), 0)
        through = start + running_sums([own])[0]
        if p.requests <= 32:
            total = Int32(cute.arch.shuffle_sync(through, 31))
        share = self._share_of(total)
        passed, start = _find_lane(own, through, self._partition * share)
        return _Survey(total, share, request + passed, start, extent.from_lane(passed))

    @cute.jit
    def _survey_runs(self) -> tuple[Int32, Int32, Int32]:
        """Returns the run of requests in which the share starts, its place, and the line's end."""
        p, lane = self._p, cute.arch.lane_idx()
        run = (p.requests + 31) >> 5  # each lane measures this many neighbours
        own, end = Int32(0), ptx.minimum((lane + 1) * run, p.requests)
        for first in cutlass.range(0, run, self._ahead, unroll=1):
            own += self._places_of(lane * run + first, end)
        through = running_sums([own])[0]
        total = Int32(cute.arch.shuffle_sync(through, 31))
        passed, start = _find_lane(own, through, self._partition * self._share_of(total))
        return passed * run, start, total

    def _share_of(self, total: Int32) -> Int32:
        p = self._p
        return ptx.maximum(ptx.ceil_divide(total - p.split_cost, p.partitions), p.least_share)

    def _places_of(self, first: Int32, end: Int32) -> Int32:
        """Counts the places of `ahead` requests before `end`, with all loads issued first."""
        requests = [first + i for i in range(self._ahead)]
        extents = [self._extent(ptx.minimum(each, self._p.requests - 1)) for each in requests]
        pairs = zip(requests, map(self._places, extents), strict=True)
        return sum(select(request < end, places, 0) for request, places in pairs)

    def _places(self, extent: Extent) -> Int32:
        return extent.tiles * self._tile_places(extent.blocks)

    def _extent(self, request: Int32) -> Extent:
        extent = self._measure(request)
        return extent._replace(blocks=ptx.maximum(extent.blocks, 1))

    def _cuts_freely(self) -> Boolean:
        return Boolean(True)

    def _tile_places(self, blocks: Int32) -> Int32:
        return self._free_places(blocks)

    def _free_places(self, blocks: Int32) -> Int32:
        """Those of a tile whose cuts are free."""
        return blocks + self._p.split_cost

    def _cut(
        self, request: Int32, start: Int32, blocks: Int32, place: Int32
    ) -> tuple[Split, Int32]:
        """This partition's split of the tile at `place`, which may be empty, and the next place."""
        return self._cut_freely(request, start, blocks, place)

    @cute.jit
    def _cut_freely(
        self, request: Int32, start: Int32, blocks: Int32, place: Int32
    ) -> tuple[Split, Int32]:
        """A partition has two slots: for the tile that it continues, and for one that it begins."""
        p, partition = self._p, self._partition
        tile, step = Int32(0), self._free_places(blocks)
        if place - start >= step:
            tile = ptx.divide(place - start, step)[0]
        start += tile * step
        first, end = ptx.minimum(place - start, blocks), ptx.minimum(self._end - start, blocks)
        slot = select(first == 0, p.partitions + partition, partition)
        slot = select(end - first == blocks, Int32(-1), slot)
        return Split(request, tile, first, end - first, blocks, slot), start + step

    def _write_record(self, index: Int32, word: Int32, tokens: Tokens) -> None:
        memory.store(record_address(self._p, index), word, *tokens, where=self._keeps_records)


class AlignedShare(Share):
    """A share that cuts all tiles of the longest request that has several at the same keys.

    Those tiles are padded to whole shares. They then read each block at about the same time, and
    only one of them reads it from device memory.
    """

    def __init__(self, p: Parameters, *others: Any) -> None:
        self._longest = cute.make_rmem_tensor(1, Int32)  # blocks, of what this lane has measured
        self._aligned = cute.make_rmem_tensor(3, Int32)  # a tile's blocks and places, and the share
        self._longest.fill(0)
        self._aligned.fill(0)
        super().__init__(p, *others)

    @cute.jit
    def _survey(self) -> _Survey:
        zero = Int32(0)
        survey, again = _Survey(zero, zero, zero, zero, Extent(zero, zero)), Boolean(True)
        while again:
            survey = Share._survey(self)
            again = self._align(survey)
        return survey

    @cute.jit
    def _align(self, survey: _Survey) -> Boolean:
        """Returns whether it has padded the line, which it does at most once."""
        p, blocks, pads = self._p, across_warp("max", self._longest[0]), Boolean(False)
        if (blocks >= p.least_aligned_blocks) & (self._aligned[0] == 0):
            places = blocks + p.split_cost
            shares = ptx.maximum(ptx.divide(places * p.partitions, survey.total)[0], 1)
            share = ptx.maximum(ptx.ceil_divide(places, shares), p.least_share)
            pads = (share >= survey.share) & (share <= survey.share + (survey.share >> 2))
            if pads:
                self._aligned[0], self._aligned[2] = blocks, share
                self._aligned[1] = ptx.ceil_divide(places, share) * share
        return pads

    def _extent(self, request: Int32) -> Extent:
        extent = super()._extent(request)
        self._longest[0] = ptx.maximum(self._longest[0], select(extent.tiles > 1, extent.blocks, 0))
        return extent

    def _share_of(self, total: Int32) -> Int32:
        return ptx.maximum(super()._share_of(total), self._aligned[2])

    def _free_places(self, blocks: Int32) -> Int32:
        return select(blocks == self._aligned[0], self._aligned[1], super()._free_places(blocks))


class SplitKV(Share):
    """A share that also honours `splits`."""

    @cute.jit
    def record(self, split: Split, tokens: Tokens) -> None:
        """With `splits`, a request's first split writes its record."""
        Share.record(self, split, tokens)
        if ~self._cuts_freely() & (split.first_block == 0) & (split.blocks > 0):
            splits = ptx.ceil_divide(split.tile_blocks, split.blocks)
            self._write_record(split.request, splits, tokens)

    def _cuts_freely(self) -> Boolean:
        return self._p.splits == 0

    def _split_blocks(self, blocks: Int32) -> Int32:
        """With `splits`, those of each split but the last. A short request has fewer splits."""
        splits = ptx.clamp(ptx.divide(blocks, self._p.least_split)[0], 1, self._p.splits)
        return ptx.ceil_divide(blocks, splits)

    @cute.jit
    def _tile_places(self, blocks: Int32) -> Int32:
        p = self._p
        places = blocks + p.split_cost
        if p.splits > 1:
            split_blocks = self._split_blocks(blocks)
            places = ptx.ceil_divide(blocks, split_blocks) * (split_blocks + p.split_cost)
        return places

    @cute.jit
    def _cut(
        self, request: Int32, start: Int32, blocks: Int32, place: Int32
    ) -> tuple[Split, Int32]:
        split = Split(*[Int32(0)] * len(Split._fields))
        if self._cuts_freely():
            split, place = self._cut_freely(request, start, blocks, place)
        else:
            split, place = self._cut_evenly(request, start, blocks, place)
        return split, place

    def _cut_evenly(
        self, request: Int32, start: Int32, blocks: Int32, place: Int32
    ) -> tuple[Split, Int32]:
        """The first split from `place` on, if it is this partition's, and the place after it."""
        p = self._p
        split_blocks = self._split_blocks(blocks)
        splits, step = ptx.ceil_divide(blocks, split_blocks), split_blocks + p.split_cost
        index = ptx.ceil_divide(place - start, step)
        is_own = (index < splits) & (start + index * step < self._end)
        length = select(is_own, ptx.minimum(split_blocks, blocks - index * split_blocks), 0)
        slot = select(splits == 1, Int32(-1), request * p.splits + index)
        split = Split(request, Int32(0), index * split_blocks, length, blocks, slot)
        return split, start + ptx.minimum(index + 1, splits) * step


def _find_lane(own: Int32, through: Int32, place: Int32) -> tuple[Int32, Int32]:
    """The first lane whose places reach past `place`, or else the last, and where they start."""
    lane = ptx.minimum(count_bits(ballot(through <= place)), 31)
    return lane, Int32(cute.arch.shuffle_sync(through - own, lane))
