"""Counts each work item's steps under `key_ranges` and `block_mask`, and finds its first.

A warp takes an item. The main kernel could do this itself, but its tensor cores would wait for it.
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ..common.parameters import SCALES, Group
from ..hardware import memory
from ..hardware.target import target_of
from ..hardware.warp import count_bits, first_lane
from . import patterns, steps
from .tile import WORK, find_tile

_WARPS = 4
# Of the main kernel's parameters, these have no effect on which steps it takes.
_UNUSED = {
    *SCALES,
    *("counter", "deterministic", "statistics", "dq_accum", "head_blocks", "splits"),
    *(f"key_ranges_{axis}_stride" for axis in ("batch", "row", "side")),
}


@dataclass(frozen=True)
class Config:
    arch: str


def declare(config: Config) -> Declaration:
    sizes: Group = {"tile_rows": "i32", "tile_keys": "i32"}
    offered: Group = {**WORK, **patterns.PARAMETERS, **steps.SURVEYS, **sizes}
    return Declaration(
        parameters={name: kind for name, kind in offered.items() if name not in _UNUSED},
        threads=32 * _WARPS,
        min_blocks=8,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"survey_bytes": steps.SURVEY_BYTES},
    )


class _MainSizes(Traced):
    """Those of the main kernel, which here are known only at run time."""

    def __init__(self, p: Parameters) -> None:
        self.tile_rows, self.tile_keys = p.tile_rows, p.tile_keys


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    sizes, item = _MainSizes(p), cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx()
    tile, record = find_tile(sizes, p, item, Int32(0))
    while tile.steps >= 0:
        count, cursor = Int32(0), steps.Cursor(Int32(0), Int32(0), Int32(0))
        for first in range(0, tile.steps, 32):
            visited, partial = patterns.scan(sizes, p, tile, first)
            if (count == 0) & (visited != 0):
                cursor = steps.Cursor(first + steps.lowest_bit(visited), visited, partial)
            count += count_bits(visited)
        address = p.surveys + Int64(item) * steps.SURVEY_BYTES
        memory.store(address, count, *cursor, where=first_lane())
        item += cute.arch.grid_dim()[0] * _WARPS
        tile, record = find_tile(sizes, p, item, record)
