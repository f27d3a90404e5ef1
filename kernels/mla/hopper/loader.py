"""Fills the stages by TMA. Warp w owns half w % 2 of the 32 rows from w // 2 * 32.

Each lane loads one run of rows that a TMA box can hold: all 32, or their part of one page. In a
cluster, a thread block loads only 32 of the keys, and sends them to both thread blocks.

Runs that are wholly unused are not loaded, since TMA fills a row with zeros by reading the first
bytes of its array, the same for all thread blocks. The scorer clears what it must instead.
"""

from typing import Any, TypeAlias

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute, range_constexpr

from aot_build.declaration import Parameters, Traced

from ...common.mask import KeyBlocks
from ...common.paging import locate_key
from ...common.parameters import Group
from ...hardware import ptx, tma
from ..work import ROTARY, Split, row_tile
from .config import BOX, TILE_KEYS, TILE_ROWS, Config, SharedStorage

WARP_ROWS = 32
Corner: TypeAlias = tuple[Int32, ...]  # without its column

MAPS: Group = {
    "q_latent_map": "tensor_map",  # (column, head, token, batch)
    "q_rope_map": "tensor_map",
    "latent_map": "tensor_map",  # (column, row, batch or page)
    "rope_map": "tensor_map",
    "query_heads": "i32",  # in the queries' maps, which may hold all rows as one token
    "query_run": "i32",  # rows in a box: a power of two up to WARP_ROWS
    "key_run": "i32",
    "read_once": "i32",  # so L2 should evict the keys before anything else
}


class Loader(Traced):
    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared, self.warp = config, p, shared, warp
        self.half, self.first_row = warp & 1, (warp >> 1) * WARP_ROWS
        first, second = (pipeline.barriers for pipeline in shared.loaded)
        self.pipeline = shared.loaded[0].at(first + self.half * (second - first))
        self.half_boxes = config.latent_dim // ROTARY // 2
        self.rotary_boxes = self.half & Int32(p.rope_bytes != 0)

    @cute.jit
    def load_split(self, split: Split, iteration: Int32) -> None:
        self.load_queries(split, iteration)
        for block in cutlass.range(split.blocks, unroll=1):
            key = KeyBlocks(split.first_key, TILE_KEYS).key(block)
            self.load_keys(split, key, iteration + 1 + block)

    def finish(self, iteration: Int32) -> None:
        self.shared.outlive_partner(self.pipeline, iteration)

    @cute.jit
    def load_queries(self, split: Split, iteration: Int32) -> None:
        p = self.p
        row = self.first_row + cute.arch.lane_idx() * p.query_run
        first = row_tile(p) * TILE_ROWS
        token, head = ptx.divide(split.first_token * p.heads + first + row, p.query_heads)
        used = self.own_rows(split.tokens * p.heads - first, p.query_run)
        barrier = self.expect(iteration, used)
        if row < self.first_row + used:
            target = self.shared.stage(iteration) + row * BOX.span
            maps = (p.q_latent_map, p.q_rope_map)
            self.load_boxes(maps, (head, token, split.batch), target, barrier, {})
        cute.arch.sync_warp()

    @cute.jit
    def load_keys(self, split: Split, key: Int32, iteration: Int32) -> None:
        config, p = self.config, self.p
        row = self.first_row + cute.arch.lane_idx() * p.key_run
        used = self.own_rows(split.length - key, p.key_run)
        is_mine = row < self.first_row + used
        if const_expr(config.cluster > 1):
            is_mine &= (self.warp >> 1) == (row_tile(p) & 1)
        page, start = split.batch, key + row
        if (p.page_table != 0) & is_mine:
            page, start = locate_key(p, split.batch, key + row, split.length)
        barrier = self.expect(iteration, used)
        if is_mine:
            target = self.shared.stage(iteration) + row * BOX.span
            maps = (p.latent_map, p.rope_map)
            self.load_boxes(
                maps,
                (start, page),
                target,
                barrier,
                {"policy": tma.cache_policy(p.read_once != 0), "cluster": config.cluster},
            )
        cute.arch.sync_warp()

    def own_rows(self, rows: Int32, run: Int32) -> Int32:
        """How many of this warp's rows lie in the runs that cover a stage's first `rows`."""
        return (ptx.clamp(rows - self.first_row, 0, WARP_ROWS) + run - 1) & -run

    def expect(self, iteration: Int32, rows: Int32) -> Int32:
        barrier = self.pipeline.expect(
            iteration, (self.half_boxes + self.rotary_boxes) * BOX.span * rows
        )
        cute.arch.sync_warp()
        return barrier

    @cute.jit
    def load_boxes(
        self,
        maps: tuple[Any, Any],
        corner: Corner,
        target: Int32,
        barrier: Int32,
        how: Constexpr,
    ) -> None:
        """Loads this warp's half of some rows, from the latent map and the rotary one."""
        for index in range_constexpr(self.half_boxes):
            box = self.half * self.half_boxes + index
            tma.load_box(maps[0], (box * ROTARY, *corner), target + box * BOX.size, barrier, **how)
        if self.rotary_boxes == 1:
            tma.load_box(maps[1], (0, *corner), target + self.config.rotary_offset, barrier, **how)
