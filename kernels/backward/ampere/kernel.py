"""The Ampere backward pass: each warp of a persistent thread block owns 16 keys' dK and dV.

S and dP are computed transposed, so that P and dS feed those two products from registers. At wide
head dims one warp cannot hold 16 keys' gradients: a team then divides them by columns, and
exchanges P and dS through shared memory. Hopper runs this too, for float32 and heads of over 256.

With one buffer of Q and dO, the next step's rows arrive while dQ is computed and added to dq_accum.
"""

from cutlass import Constexpr, Int32, Int64, const_expr, cute, range_constexpr

from aot_build.declaration import Declaration, Parameters, Traced

from ...common.parameters import Group, strided
from ...hardware import memory
from ...hardware.fragments import zeros
from ...hardware.target import target_of
from .. import modifiers, workspace
from ..output import KEY_GRADIENTS, KeyGradient
from ..softmax import Constants, Softmax
from ..steps import EXTRAS, Steps, extras_facts
from ..tile import (
    WORK,
    Step,
    Tile,
    dq_rows,
    read_tile,
    semaphore_of,
    semaphore_signal,
    semaphore_wait,
    write_tile,
)
from .config import STEP_SLOTS, Config, SharedStorage, Stage
from .loader import await_loads, load_keys, load_step
from .products import SCORES, WEIGHT_GRADIENTS, Float32Products, Products


def declare(config: Config) -> Declaration:
    parameters: Group = WORK | KEY_GRADIENTS | (modifiers.PARAMETERS if config.modifiers else {})
    parameters |= EXTRAS if config.has_extras else {}
    for name in ("q", "k", "v", "grad_out"):
        parameters |= strided(name, "batch", "row", "head")
    size = SharedStorage(config, base=0).size
    target = target_of(config)
    facts = {"dq_is_vectorized": target.has_vector_reductions, "dq_needs_clearing": True}
    return Declaration(
        parameters,
        config.threads,
        size,
        config.min_blocks,
        waits_for_predecessor=target.has_dependent_launch,
        facts=facts | extras_facts(config),
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared = SharedStorage(config, memory.shared_base())
    target_of(config).end_prologue()
    Warp(config, p, shared, Int32(cute.arch.thread_idx()[0] >> 5)).run()


class Warp(Traced):
    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared, self.warp = config, p, shared, warp
        self.steps = Steps(config, p, shared.step_ring, STEP_SLOTS)
        products = Float32Products if config.dtype == "float32" else Products
        self.products = own = products(config, shared, warp)
        self.softmax = Softmax(config, p, own.key, own.query, own.queries)
        self.dk, self.dv = (
            [zeros(dim // config.owners) for _ in own.owned_keys]
            for dim in (config.head_dim, config.value_dim)
        )
        self.gradients = [
            KeyGradient(config.dtype, p, name, key, 32 * own.owner, 32 * config.owners)
            for name in ("grad_v", "grad_k")
            for key in own.owned_keys
        ]

    @cute.jit
    def run(self) -> None:
        record = self.claim(Int32(0))
        while read_tile(self.shared.record).steps >= 0:
            tile = read_tile(self.shared.record)
            self.clear()
            if tile.steps > 0:
                self.sweep(tile)
            self.store(read_tile(self.shared.record))
            cute.arch.barrier()
            record = self.claim(record)

    def clear(self) -> None:
        for sums in self.dk + self.dv:
            sums.fill(0.0)

    def store(self, tile: Tile) -> None:
        for gradient, sums in zip(self.gradients, self.dv + self.dk, strict=True):
            gradient.store(tile, sums)

    @cute.jit
    def sweep(self, tile: Tile) -> None:
        config, p, shared = self.config, self.p, self.shared
        step, iteration = self.steps.current(Step.at(tile.top_row), Int32(0)), Int32(0)
        load_keys(config, p, shared, tile)
        load_step(config, p, shared, tile, step, iteration)
        constants = self.softmax.begin(shared.record)
        await_loads()
        while iteration != tile.steps:
            step = self.steps.current(step, iteration)
            if const_expr(config.has_extras):
                if self.warp == 0:
                    self.steps.list_next(read_tile(shared.record), iteration, tile.steps)
            self.add_key_gradients(constants, step, shared.stage(0))
            cute.arch.barrier()
            self.load_following(read_tile(shared.record), step, iteration)
            self.add_query_gradients(read_tile(shared.record), step, iteration)
            step, iteration = step.following(p, config.tile_rows), iteration + 1

    @cute.jit
    def claim(self, record: Int32) -> Int32:
        if self.warp == 0:
            tile, record = self.steps.claim(record, Int32(0))
            write_tile(self.shared.record, tile)
        cute.arch.barrier()
        return record

    @cute.jit
    def load_following(self, tile: Tile, step: Step, iteration: Int32) -> None:
        config, p = self.config, self.p
        if iteration + 1 != tile.steps:
            following = self.steps.current(step.following(p, config.tile_rows), iteration + 1)
            load_step(config, p, self.shared, tile, following, iteration + 1)

    @cute.jit
    def add_key_gradients(self, constants: Constants, step: Step, stage: Stage) -> None:
        config, shared, products = self.config, self.shared, self.products
        if const_expr(config.divides_sums):
            products.share_terms(stage)
            cute.arch.barrier()
        if (products.member < config.scorers) | (config.scorers == config.team):
            self.differentiate(constants, step, stage)
        if const_expr(config.team == 1):
            products.accumulate(self.dk, self.softmax.gradients, stage.q)
        else:
            cute.arch.barrier()
            products.accumulate(self.dv, shared.p, stage.grad_out)
            products.accumulate(self.dk, stage.ds, stage.q)

    def differentiate(self, constants: Constants, step: Step, stage: Stage) -> None:
        """Computes the warp's part of P and dS."""
        products, softmax = self.products, self.softmax
        softmax.begin_step(stage.statistics)
        is_plain = softmax.is_plain(constants, step)
        scores = products.score(SCORES, stage)
        softmax.exponentiate(constants, step, stage.statistics, is_plain, scores)
        softmax.round_weights(scores)
        if not self.config.has_extras:
            self.use_weights(stage)
        dp = products.score(WEIGHT_GRADIENTS, stage)
        softmax.differentiate(constants, step, stage.statistics, scores, dp)
        if self.config.has_extras:
            softmax.drop_weights(constants, step)
            self.use_weights(stage)
        products.share(softmax.gradients, stage.ds)

    def use_weights(self, stage: Stage) -> None:
        if self.config.team == 1:
            self.products.accumulate(self.dv, self.softmax.weights, stage.grad_out)
        else:
            self.products.share(self.softmax.weights, self.shared.p)

    @cute.jit
    def add_query_gradients(self, tile: Tile, step: Step, iteration: Int32) -> None:
        config, p, shared = self.config, self.p, self.shared
        semaphore = semaphore_of(config, p, tile, step, 0)
        rows = dq_rows(config, p, tile, step).after(self.products.band, config.head_dim)
        for number in range_constexpr(len(config.dq_passes)):
            starts = config.dq_passes[number]
            sums = self.products.query_gradients(shared.stage(iteration).ds, starts)
            if (p.deterministic != 0) & (number == 0):
                tile = read_tile(shared.record)
                tiles = self.steps.tiles_to_await(tile, step, Int32(0))
                semaphore_wait(semaphore, tile, step, tiles)
            self.add_to_bands(rows, self.products.column + starts[0], sums)
        if const_expr(not config.pipelined):
            await_loads()
        if p.deterministic != 0:
            if const_expr(config.pipelined):
                cute.arch.barrier()
            semaphore_signal(
                semaphore, read_tile(shared.record).number, cute.arch.thread_idx()[0] == 0
            )

    @cute.jit
    def add_to_bands(self, rows: workspace.DqRows, column: Int32, sums: Constexpr) -> None:
        """Each band's sums are 16 columns of every pitch, from `column` on."""
        if rows.count >= len(sums) * workspace.ROWS:
            for index in range_constexpr(len(sums)):
                self.add_to_band(rows.after(index, self.config.head_dim), column, sums[index])
        elif rows.count > 0:
            for index in range_constexpr(len(sums)):
                self.add_near_end(rows.after(index, self.config.head_dim), column, sums[index])

    @cute.jit
    def add_near_end(self, rows: workspace.DqRows, column: Int32, values: cute.Tensor) -> None:
        if rows.count >= workspace.ROWS:
            self.add_to_band(rows, column, values)
        elif rows.count > 0:
            self.add_to_short_band(rows, column, values)

    def add_to_band(self, rows: workspace.DqRows, column: Int32, values: cute.Tensor) -> None:
        words = 4 if target_of(self.config).has_vector_reductions else 1
        first = column * (workspace.FRAGMENT_BYTES // 8) + cute.arch.lane_idx() * (4 * words)
        own = rows.address + Int64(first)
        for i in range(0, cute.size(values), words):
            fragment = i // 8 * (self.config.dq_pitch // 8) + i // 4 % 2
            run = [values[i + word] for word in range(words)]
            memory.atomic_add(own + (fragment * workspace.FRAGMENT_BYTES + i % 4 * 128), *run)

    def add_to_short_band(self, rows: workspace.DqRows, column: Int32, values: cute.Tensor) -> None:
        rows = rows._replace(address=rows.address + Int64(column * 4))
        own = workspace.short_band_rows(rows, self.config.head_dim)
        for i in range(cute.size(values) // 4):
            fragment = [values[4 * i + word] for word in range(4)]
            along = i // 2 * self.config.dq_pitch + i % 2 * 8
            workspace.add_to_short_band(own, along, fragment, words=1)
