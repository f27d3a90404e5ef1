"""How a tile's steps reach the warps that take them.

Without `has_extras`, each warp counts the steps for itself. With it, a tile may skip steps, and
each has a stream for dropout. The warp that claims tiles then lists them in a ring in shared
memory. It lists a step before it loads the one before, so whoever has seen a step's data may read
the next entry.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters, Traced

from ..common.dropout import DROPOUT, read_seed, stream_of
from ..common.mask import UNBOUNDED
from ..common.parameters import Group
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.warp import first_lane
from . import patterns
from .tile import Sizes, Step, Tile, claim_item, find_tile, with_scales

ENTRY_BYTES, SURVEY_BYTES = 32, 16
# For each work item, survey.py writes the number of its steps and the `Cursor` of the first.
SURVEYS: Group = {"surveys": "address"}
EXTRAS: Group = {**patterns.PARAMETERS, **SURVEYS, **DROPOUT}


class Cursor(NamedTuple):
    """A step's number among its tile's candidates, and the scan that it is part of."""

    number: Int32
    visited: Int32
    partial: Int32


def extras_facts(sizes: Sizes) -> dict[str, bool]:
    return {"patterns": sizes.has_extras, "dropout": sizes.has_extras}


class Steps(Traced):
    """`iteration` counts steps, and says where in the ring of `slots` one lies."""

    def __init__(self, sizes: Sizes, p: Parameters, ring: Int32, slots: int) -> None:
        self._sizes, self._p, self._ring, self._slots = sizes, p, ring, slots

    def current(self, counted: Step, iteration: Int32) -> Step:
        """`counted` is what `Step.following` has made of the tile's first step."""
        return self.read(iteration) if self._sizes.has_extras else counted

    def read(self, iteration: Int32) -> Step:
        return Step(*memory.load_vector(self._entry(iteration), Int32, 4))

    @cute.jit
    def claim(self, record: Int32, iteration: Int32) -> tuple[Tile, Int32]:
        """A whole warp claims a tile, and lists its first step. `record` is as for `find_tile`."""
        p, item = self._p, claim_item(self._p)
        tile, record = find_tile(self._sizes, p, item, record)
        tile = with_scales(p, tile)
        if const_expr(self._sizes.has_extras):
            is_surveyed = patterns.are_given(p) & (tile.steps > 0)
            survey = memory.load_bytes(p.surveys + Int64(item) * SURVEY_BYTES, 16, is_surveyed)
            tile = tile._replace(
                steps=select(is_surveyed, survey[0], tile.steps),
                value_scale=tile.value_scale * p.keep_scale,
                # No tile knows that it is the first to reach a block, so dq_accum is cleared.
                follows_below=select(is_surveyed, Int32(UNBOUNDED), tile.follows_below),
            )
            if tile.steps > 0:
                self._list(tile, Cursor(survey[1], survey[2], survey[3]), iteration)
        return tile, record

    @cute.jit
    def list_next(self, tile: Tile, iteration: Int32, end: Int32) -> None:
        """The same warp lists the step after this one, unless the tile's steps `end` there."""
        if const_expr(self._sizes.has_extras):
            if iteration + 1 != end:
                number, visited, partial, _ = memory.load_vector(
                    self._entry(iteration) + 16, Int32, 4
                )
                number += 1
                if patterns.are_given(self._p):
                    ahead = select(number & 31 != 0, visited & ptx.bits_from(number & 31), 0)
                    number = (number + 31) & -32
                    while ahead == 0:
                        visited, partial = patterns.scan(self._sizes, self._p, tile, number)
                        ahead, number = visited, number + 32
                    number += lowest_bit(ahead) - 32
                self._list(tile, Cursor(number, visited, partial), iteration + 1)

    @cute.jit
    def tiles_to_await(self, tile: Tile, step: Step, in_any_order: Int32) -> Int32:
        """For `semaphore_wait`. `in_any_order` is the answer if neither order nor mask decides."""
        p = self._p
        tiles = select(p.deterministic != 0, tile.number, in_any_order)
        if const_expr(self._sizes.has_extras):
            if patterns.are_given(p):
                tiles = Int32(0)
                if p.deterministic != 0:
                    tiles = patterns.tiles_before(self._sizes, p, tile, step)
        return tiles

    @cute.jit
    def _list(self, tile: Tile, cursor: Cursor, iteration: Int32) -> None:
        p, entry = self._p, self._entry(iteration)
        step, stream = patterns.candidate(self._sizes, p, tile, cursor.number), Int32(0)
        if p.drop_threshold != 0:
            stream = stream_of(read_seed(p), tile.batch, tile.first_head + step.member)
        is_partial = cursor.partial >> (cursor.number & 31) & 1
        memory.store(entry, step.row, step.member, is_partial, stream, where=first_lane())
        memory.store(entry + 16, *cursor, 0, where=first_lane())
        cute.arch.sync_warp()

    def _entry(self, iteration: Int32) -> Int32:
        return self._ring + (iteration & self._slots - 1) * ENTRY_BYTES


def lowest_bit(bits: Int32) -> Int32:
    return ptx.floor_log2(bits & -bits)
