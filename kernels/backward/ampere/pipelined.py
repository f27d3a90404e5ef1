"""The Ampere backward pass without modifiers: kernel.py with two stages of Q, dO and dS.

A step needs one barrier, and its dQ is computed during the next. Half of the warps take that dQ
first, and half last, so the two warps of a scheduler are never in their exponentials or their
additions together. That gained 10% at head dim 128.

Loads from shared memory bound the products. At head dim 64 a warp has registers for two bands of 16
keys, which share each load of Q and dO. Two partners then divide a step's queries, and at the end
of the tile each gives the other its sums for one of the bands.
"""

from dataclasses import dataclass, replace
from typing import Literal

from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute, range_constexpr

from aot_build.declaration import Declaration, Parameters

from ...common.products import in_registers, lane_along, lane_down
from ...hardware import memory
from ...hardware.fragments import zeros
from ...hardware.mma import multiply
from ...hardware.target import target_of
from ...hardware.warp import uniform
from ..output import KeyGradient
from ..softmax import Constants, Softmax
from ..tile import Step, Tile, read_tile
from . import config, kernel
from .config import Matrix, SharedStorage, Stage
from .loader import await_loads, load_keys, load_step
from .products import rows_of, store_operand


class _Sizes(config.Config):
    pipelined = True


@dataclass(frozen=True)
class Config:
    dtype: Literal["float16", "bfloat16"]
    head_dim: int

    def __post_init__(self) -> None:
        if self.head_dim not in (64, 128):
            raise ValueError("head_dim must be 64 or 128")

    @property
    def sizes(self) -> config.Config:
        widths = self.head_dim, self.head_dim
        return _Sizes(self.dtype, *widths, tile_rows=64, tile_keys=128, modifiers=False)


def declare(config: Config) -> Declaration:
    declaration = kernel.declare(config.sizes)
    names = ("value_dim", "tile_rows", "tile_keys", "modifiers")
    facts = {name: getattr(config.sizes, name) for name in names}
    return replace(declaration, facts={**declaration.facts, **facts})


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    base = memory.shared_base()
    shared = SharedStorage(
        config.sizes, uniform(base) if const_expr(config.head_dim == 64) else base
    )
    target_of(config.sizes).end_prologue()
    Warp(config.sizes, p, shared, Int32(cute.arch.thread_idx()[0] >> 5)).run()


class Warp(kernel.Warp):
    """Its lists have an entry for each band of keys. It stores the gradients of the first."""

    def __init__(
        self, config: config.Config, p: Parameters, shared: SharedStorage, warp: Int32
    ) -> None:
        super().__init__(config, p, shared, warp)
        self.bands = 128 // config.head_dim
        self.queries = config.tile_rows // self.bands
        self.keys, self.query = [warp * 16], Int32(0)
        if self.bands == 2:
            self.keys = [(warp & 3) * 32 + ((warp >> 2) ^ i) * 16 for i in range(2)]
            self.query = (warp >> 2) * self.queries
        self.softmaxes = [Softmax(config, p, key, self.query, self.queries) for key in self.keys]
        self.key_sums, self.value_sums = ([zeros(config.head_dim) for _ in self.keys] for _ in "kv")

    def clear(self) -> None:
        for sums in self.key_sums + self.value_sums:
            sums.fill(0.0)

    def store(self, tile: Tile) -> None:
        for name, sums in (("grad_v", self.value_sums), ("grad_k", self.key_sums)):
            KeyGradient(self.config.dtype, self.p, name, self.keys[0]).store(tile, sums[0])

    @cute.jit
    def sweep(self, tile: Tile) -> None:
        config, p, shared = self.config, self.p, self.shared
        if const_expr(self.bands == 2):
            tile = Tile(*map(uniform, tile))
        step, iteration = Step.at(tile.top_row), Int32(0)
        load_keys(config, p, shared, tile)
        load_step(config, p, shared, tile, step, iteration)
        constants, before = self.begin(), step
        # In a fixed order, adding dQ takes a barrier of all warps.
        is_late = (self.warp >= config.warps // 2) & (p.deterministic == 0)
        await_loads()
        while iteration != tile.steps:
            if (iteration != 0) & ~is_late:
                self.add_query_gradients(self.recall(tile), before, iteration - 1)
            self.load_following(self.recall(tile), step, iteration)
            self.take_step(constants, step, shared.stage(iteration))
            if (iteration != 0) & is_late:
                self.add_query_gradients(self.recall(tile), before, iteration - 1)
            await_loads()
            before, step, iteration = step, step.following(p, config.tile_rows), iteration + 1
        self.add_query_gradients(read_tile(shared.record), before, iteration - 1)
        if const_expr(self.bands == 2):
            self.exchange()

    def recall(self, tile: Tile) -> Tile:
        """Uniform registers gained 6% at head dim 64, and cost 2% at 128, which then spilled."""
        return tile if self.bands == 2 else read_tile(self.shared.record)

    def begin(self) -> list[Constants]:
        return [softmax.begin(self.shared.record) for softmax in self.softmaxes]

    def take_step(self, constants: list[Constants], step: Step, stage: Stage) -> None:
        """Adds to dV and dK, and leaves dS in the stage."""
        is_plain = Boolean(True)
        for softmax, own in zip(self.softmaxes, constants, strict=True):
            softmax.begin_step(stage.statistics)
            is_plain &= softmax.is_plain(own, step)
        scores = self.score(self.shared.k, stage.q)
        self.exponentiate(constants, step, stage, is_plain, scores)
        for softmax, weights in zip(self.softmaxes, scores, strict=True):
            softmax.round_weights(weights)
        self.accumulate(self.value_sums, [each.weights for each in self.softmaxes], stage.grad_out)
        dp = self.score(self.shared.v, stage.grad_out)
        for i, softmax in enumerate(self.softmaxes):
            softmax.differentiate(constants[i], step, stage.statistics, scores[i], dp[i])
            store_operand(softmax.gradients, stage.ds, self.keys[i], 2 * self.query)
        self.accumulate(self.key_sums, [each.gradients for each in self.softmaxes], stage.q)

    @cute.jit
    def exponentiate(
        self,
        constants: list[Constants],
        step: Step,
        stage: Stage,
        is_plain: Boolean,
        scores: Constexpr,
    ) -> None:
        """One branch serves all bands."""
        if is_plain:
            for i in range_constexpr(self.bands):
                self.softmaxes[i].exponentiate(
                    constants[i], step, stage.statistics, Boolean(True), scores[i]
                )
        else:
            for i in range_constexpr(self.bands):
                self.softmaxes[i].exponentiate(
                    constants[i], step, stage.statistics, Boolean(False), scores[i]
                )

    def score(self, keys: Matrix, queries: Matrix) -> list[cute.Tensor]:
        """Returns S or dP, transposed."""
        sums = [zeros(self.queries) for _ in self.keys]
        lefts = [rows_of(keys, key) for key in self.keys]
        own = queries.address + lane_along(queries.tile, self.query)
        for step in range(self.config.head_dim // 16):
            operands = [left(step) for left in lefts]
            for row in range(0, self.queries, 16):
                b = memory.load_matrices(queries.tile.moved(own, row, 32 * step), 4)
                for band_sums, a in zip(sums, operands, strict=True):
                    multiply(self.config.dtype, band_sums, row // 8, a, b)
        return sums

    def accumulate(
        self, sums: list[cute.Tensor], words: list[cute.Tensor], queries: Matrix
    ) -> None:
        """Adds P or dS times the queries' rows."""
        own = queries.address + lane_down(queries.tile, self.query)
        for row in range(0, self.queries, 16):
            for column in range(0, self.config.head_dim, 16):
                b = memory.load_matrices(
                    queries.tile.moved(own, row, 2 * column), 4, transpose=True
                )
                for band_sums, a in zip(sums, map(in_registers, words), strict=True):
                    multiply(self.config.dtype, band_sums, column // 8, a(row // 16), b)

    def exchange(self) -> None:
        """The second band is the partner's first. Its sums fill the stages of Q, dO and dS."""
        thread, threads = cute.arch.thread_idx()[0], self.config.threads
        given, own = (self.shared.q.address + t * 16 for t in (thread ^ threads // 2, thread))
        vectors = [
            (sums, range(first, first + 4))
            for sums in (self.key_sums, self.value_sums)
            for first in range(0, cute.size(sums[0]), 4)
        ]
        cute.arch.barrier()
        for n, (sums, indices) in enumerate(vectors):
            memory.store(given + n * threads * 16, *(sums[1][i] for i in indices))
        cute.arch.barrier()
        for n, (sums, indices) in enumerate(vectors):
            received = memory.load_vector(own + n * threads * 16, Float32, 4)
            for i, value in zip(indices, received, strict=True):
                sums[0][i] += value
