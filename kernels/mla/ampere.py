"""MLA decode on Ampere: queries and outputs in registers, and only keys in shared memory.

A team of warps owns 16 rows, and each of its warps a slice of the columns. A warp multiplies its
slice of the queries by the keys. The team sums those products through shared memory, each warp
runs the same softmax on the sums, and then multiplies the weights by its own slice of the latents.

Every warp also gathers a few keys of each block, and widens them if they are FP8 (gather.py).
"""

from dataclasses import dataclass, field
from typing import Literal

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ..common.arrays import address_in
from ..common.mask import KeyBlocks
from ..common.parameters import Group
from ..common.products import add_scores, add_values, in_registers, lane_along, lane_down
from ..common.scales import positive_scale
from ..common.softmax import SIXTEEN_BIT_WEIGHTS, Softmax
from ..hardware import memory, ptx
from ..hardware.fragments import THREAD_ROWS, by_rows, first_column, pack_as_operand, scale_rows
from ..hardware.shared_memory import SharedTile
from ..hardware.target import target_of
from ..hardware.warp import ballot, uniform
from .gather import ANY_LATENTS, GATHERED, Gather, Place, Rows, locate, look_up
from .rows import (
    CACHE_SCALES,
    Results,
    Scales,
    adjust_scores,
    end_of_plain_keys,
    finish_rows,
    skip_keys,
    store_rows,
)
from .work import LATENT, NARROW_LATENT, PARAMETERS, ROTARY, Split, SplitWalk, row_tile

_ROW_THREADS = 8  # This many threads copy one key, 128 bytes at a time.


@dataclass(frozen=True)
class Config:
    dtype: Literal["float16", "bfloat16"]
    tile_rows: int
    tile_keys: int
    team: int  # warps
    stages: int
    min_blocks: int = 1
    narrow: bool = field(default=False, repr=False)  # whether the latent is 256 wide, not 512
    arch: str = field(default="sm_80", repr=False)

    def __post_init__(self) -> None:
        if self.team not in (2, 4) or self.tile_rows % 16 or self.stages < 2:
            raise ValueError("team must be 2 or 4, tile_rows a multiple of 16, stages at least 2")
        if self.tile_keys not in (16, 32, 64) or self.tile_keys * _ROW_THREADS % self.threads:
            raise ValueError("tile_keys must be 16, 32 or 64: a multiple of threads / 8")

    @property
    def threads(self) -> int:
        return self.tile_rows // 16 * self.team * 32

    @property
    def latent_dim(self) -> int:
        return NARROW_LATENT if self.narrow else LATENT

    @property
    def stage(self) -> SharedTile:
        return SharedTile(self.tile_keys, (self.latent_dim + ROTARY) * 2)

    @property
    def stage_bytes(self) -> int:
        return self.stage.size

    @property
    def product_bytes(self) -> int:
        """The size of one warp's terms of a block's scores."""
        return 16 * self.tile_keys * 4


def declare(config: Config, latents: Group = ANY_LATENTS) -> Declaration:
    products = config.threads // 32 * config.product_bytes
    return Declaration(
        parameters={**GATHERED, **latents, **CACHE_SCALES, **PARAMETERS},
        threads=config.threads,
        shared_bytes=config.stages * config.stage_bytes + products,
        min_blocks=config.min_blocks,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"latent_dim": config.latent_dim, "rotary_dim": ROTARY, "gathers": True},
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    Warp(config, p).run()


class Warp(Traced):
    def __init__(self, config: Config, p: Parameters) -> None:
        self.config, self.p = config, p
        self.stages = memory.shared_base()
        warp = uniform(Int32(cute.arch.warp_idx()))
        self.team, self.member = warp >> (config.team // 2), warp & (config.team - 1)
        widths, rows = (config.latent_dim, ROTARY), config.tile_keys * 32 // config.threads
        self.latent_steps, self.rotary_steps = (width // 16 // config.team for width in widths)
        own = Rows(warp * rows, rows)
        self.gather = Gather(p, config.dtype, target_of(config), config.stage, own, own)
        self.scales = Scales.of_caches(p)
        self.queries = cute.make_rmem_tensor(4 * (self.latent_steps + self.rotary_steps), Int32)
        self.scores = cute.make_rmem_tensor(config.tile_keys // 2, Float32)
        self.output = cute.make_rmem_tensor(8 * self.latent_steps, Float32)
        self.softmax = Softmax(SIXTEEN_BIT_WEIGHTS)

    @cute.jit
    def run(self) -> None:
        walk = SplitWalk(self.p, self.config.tile_keys)
        split = walk.take()
        while split.blocks > 0:
            self.attend(split)
            split = walk.take()

    @cute.jit
    def attend(self, split: Split) -> None:
        config, p = self.config, self.p
        scores, output = by_rows(self.scores), by_rows(self.output)
        scale = positive_scale(self.scales.score)
        entry = look_up(p, split, self.own_key(split, Int32(0)))
        cute.arch.barrier()  # the last split's keys are used up
        for ahead in cutlass.range(config.stages - 1, unroll=1):
            entry = self.load_block(split, ahead, entry)
        self.load_queries(split)
        self.output.fill(0.0)
        plain_end = end_of_plain_keys(p, split, self.scales.score)
        for block in cutlass.range(split.blocks, unroll=1):
            cute.arch.cp_async_wait_group(config.stages - 2)
            self.widen(self.stage(block))
            cute.arch.barrier()  # this block has arrived, and the last one is used up
            entry = self.load_block(split, block + (config.stages - 1), entry)
            self.scores.fill(0.0)
            self.multiply_latents(self.stage(block))
            self.multiply_ropes(self.stage(block))
            self.sum_over_team()
            key = KeyBlocks(split.first_key, config.tile_keys).key(block)
            if key + config.tile_keys > plain_end:
                adjust_scores(p, split, self.scales.score, self.row(), key, scores)
            if p.is_sparse != 0:
                skip_keys(scores, self.found_keys(split, key))
            if block == 0:
                self.softmax.begin(scores, scale)
            elif self.softmax.advance(scores, scale):
                scale_rows(output, self.softmax.rescale)
            self.multiply_values(self.stage(block))
        self.store(split)

    def store(self, split: Split) -> None:
        config, p, output = self.config, self.p, by_rows(self.output)
        factors = finish_rows(p, split, self.scales, self.row(), self.softmax, self.member == 0)
        store_rows(
            config.dtype, p, split, self.row(), Results(self.first_latent(), output, factors)
        )

    @cute.jit
    def load_block(self, split: Split, block: Int32, entry: Int32) -> Int32:
        """Commits a group of copies, which is empty past the split's last block.

        It takes this block's entry of the page table, and returns the next one's.
        """
        if block < split.blocks:
            key = self.own_key(split, block)
            self.copy_keys(self.stage(block), locate(self.p, split, key, entry))
            entry = look_up(self.p, split, key + self.config.tile_keys)
        cute.arch.cp_async_commit_group()
        return entry

    def own_key(self, split: Split, block: Int32) -> Int32:
        return KeyBlocks(split.first_key, self.config.tile_keys).key(block) + self.gather.own_row()

    def copy_keys(self, stage: Int32, place: Place) -> None:
        self.gather.copy_keys(stage, place, self.gather.find_source(place))

    def widen(self, stage: Int32) -> None:
        self.gather.widen(stage)

    def found_keys(self, split: Split, first: Int32) -> list[Int32]:
        """A bit for each key of the block, which is set if its index names a row of the cache."""
        keys = [
            first + start + cute.arch.lane_idx() for start in range(0, self.config.tile_keys, 32)
        ]
        places = [locate(self.p, split, key, look_up(self.p, split, key)) for key in keys]
        return [ballot(place.page >= 0) for place in places]

    def load_queries(self, split: Split) -> None:
        p = self.p
        for r in THREAD_ROWS:
            token, head = ptx.divide(self.row() + 8 * r, p.heads)
            place = {"batch": split.batch, "row": split.first_token + token, "head": head}
            rope = address_in(p, "q_rope", 2, **place) + Int64(self.member * self.rotary_steps * 32)
            self.load_rotary_queries(r, rope, (token < split.tokens) & (p.q_rope != 0))
            latent = address_in(p, "q_latent", 2, **place) + Int64(self.first_latent() * 2)
            self.load_latent_queries(r, latent, token < split.tokens)

    def load_latent_queries(self, r: int, address: Int64, exists: Boolean) -> None:
        self.load_query_steps(r, range(self.latent_steps), address, exists)

    def load_rotary_queries(self, r: int, address: Int64, exists: Boolean) -> None:
        steps = range(self.latent_steps, self.latent_steps + self.rotary_steps)
        self.load_query_steps(r, steps, address, exists)

    def load_query_steps(self, r: int, steps: range, address: Int64, exists: Boolean) -> None:
        """Loads one of the thread's rows. `address` is where the first step starts in it."""
        address += Int64(first_column() * 2)
        for half in range(2 * len(steps)):
            (word,) = memory.load_bytes(address + 16 * half, 4, exists)
            self.queries[4 * steps[0] + 2 * half + r] = word

    def multiply_ropes(self, stage: Int32) -> None:
        dtype, tile = self.config.dtype, self.config.stage
        byte = tile.row_bytes - ROTARY * 2 + self.member * (self.rotary_steps * 32)
        rope = stage + lane_along(tile, byte=byte)
        queries = in_registers(self.queries, first_step=self.latent_steps)
        add_scores(dtype, self.scores, queries, tile, rope, 32 * self.rotary_steps)

    def multiply_latents(self, stage: Int32) -> None:
        dtype, tile, queries = self.config.dtype, self.config.stage, in_registers(self.queries)
        latent = stage + lane_along(tile, byte=self.first_latent() * 2)
        add_scores(dtype, self.scores, queries, tile, latent, 32 * self.latent_steps)
        self.scores.store(self.scores.load() * self.scales.ratio)

    def sum_over_team(self) -> None:
        """All members get the same bits: each adds the terms in the same pairs."""
        config = self.config
        first = self.stages + config.stages * config.stage_bytes + cute.arch.lane_idx() * 16
        first += self.team * (config.team * config.product_bytes)
        starts = range(0, cute.size(self.scores), 4)
        for start in starts:
            values = [self.scores[start + i] for i in range(4)]
            memory.store(first + self.member * config.product_bytes + start * 128, *values)
        cute.arch.barrier(barrier_id=1 + self.team, number_of_threads=config.team * 32)
        others = [self.member ^ distance for distance in range(1, config.team)]
        for start in starts:
            places = [first + other * config.product_bytes + start * 128 for other in others]
            near, *far = (memory.load_vector(place, Float32, 4) for place in places)
            for i in range(4):
                own = ptx.unfused_sum(self.scores[start + i], near[i])
                self.scores[start + i] = own + (far[0][i] + far[1][i]) if far else own

    def multiply_values(self, stage: Int32) -> None:
        dtype, tile = self.config.dtype, self.config.stage
        words = cute.make_rmem_tensor(tile.rows // 4, Int32)
        pack_as_operand(dtype, by_rows(self.scores), words)
        own = stage + lane_down(tile, byte=self.first_latent() * 2)
        add_values(dtype, self.output, in_registers(words), tile, own)

    def stage(self, block: Int32) -> Int32:
        slot = Int32(cutlass.Uint32(block) % cutlass.Uint32(self.config.stages))
        return self.stages + slot * self.config.stage_bytes

    def first_latent(self) -> Int32:
        return self.member * (self.latent_steps * 16)

    def row(self) -> Int32:
        first = row_tile(self.p) * self.config.tile_rows + self.team * 16
        return first + (cute.arch.lane_idx() >> 2)
