"""The Hopper backward pass: a persistent thread block of a producer and two consumer warpgroups.

In the producer warpgroup, warp 0 claims tiles and loads, and warps 1 and 2 add dQ to dq_accum. Each
consumer owns 64 keys of the tile, and their dK and dV. It computes S and dP transposed, so that P
and dS feed those two products from registers. Only dS goes through shared memory: with both halves
of it, each consumer computes a tile of dQ.

These products use most of shared memory's bandwidth, and any other access waits hundreds of cycles
behind them. So the statistics are loaded before they are needed, and dQ is stored beside dV and dK,
which read half as much. No product is in flight across the loop's end, or issued under a condition:
ptxas would serialise them all.
"""

from typing import Any

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ...common.parameters import Group
from ...hardware import memory, tma, wgmma
from ...hardware.formats import ELEMENT_TYPES
from ...hardware.warp import uniform
from .. import modifiers, workspace
from ..output import KEY_GRADIENTS, QUERY_GRADIENT, KeyGradient
from ..softmax import Constants, Softmax
from ..steps import EXTRAS, extras_facts
from ..tile import WORK, Step, read_tile
from . import products
from .adders import add_dq_tiles
from .config import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    Config,
    Inputs,
    SharedStorage,
    shared_base,
)
from .producers import await_tile, load_tile, load_tiles

_DS_FREE_BARRIER = 7  # two named barriers, for a dS that has one stage
_FACTS = ("tile_rows", "tile_keys", "value_dim", "modifiers")  # Not all are fields of Config.


def declare(config: Config) -> Declaration:
    own: Group = {**QUERY_GRADIENT, "may_finish_dq": "i32"}
    return declare_with(config, SharedStorage(config, base=0), own, dq_needs_clearing=False)


def declare_with(
    config: Any, shared: Inputs, own: Group, *, dq_needs_clearing: bool
) -> Declaration:
    parameters: Group = WORK | KEY_GRADIENTS | (modifiers.PARAMETERS if config.modifiers else {})
    parameters |= own | (EXTRAS if config.has_extras else {})
    for name in ("q", "k", "v", "grad_out"):
        parameters |= tma.rows_map(name)
    return Declaration(
        parameters=parameters,
        threads=(1 + CONSUMERS) * wgmma.THREADS,
        shared_bytes=shared.size,
        waits_for_predecessor=True,
        facts={
            **{name: getattr(config, name) for name in _FACTS},
            **{
                f"{name}_span": getattr(shared, name).tile.span
                for name in ("q", "k", "v", "grad_out")
            },
            **extras_facts(config),
            "dq_is_vectorized": True,
            "dq_needs_clearing": dq_needs_clearing,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared, warp = SharedStorage(config, shared_base()), uniform(Int32(cute.arch.warp_idx()))
    shared.initialize()
    if warp < 4:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp == 0:
            load_tiles(config, p, shared, load_tile)
        elif warp <= CONSUMERS:
            add_dq_tiles(config, p, shared, warp - 1)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        Consumer(config, p, shared, warp - 4).run()


class Consumer(Traced):
    """`number` counts the tiles, `loaded` those that have steps, and `iteration` the steps."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared = config, p, shared
        self.warp, self.group = warp, warp >> 2
        self.softmax = Softmax(
            config, p, warp * 16, Int32(0), config.tile_rows, config.held_columns
        )
        self.grad_k = KeyGradient(config.dtype, p, "grad_k", warp * 16)
        self.grad_v = KeyGradient(config.dtype, p, "grad_v", warp * 16)
        element = ELEMENT_TYPES[config.dtype]
        self.s, self.dp = (wgmma.Product(element, config.tile_rows) for _ in range(2))
        self.dv, self.dk = (
            wgmma.Product(element, width, a_in_registers=True, transposed=True)
            for width in (config.value_dim, config.head_dim)
        )
        self.dq = wgmma.Product(element, config.dq_columns, transposed=True)

    @cute.jit
    def run(self) -> None:
        shared = self.shared
        number, loaded, iteration = Int32(0), Int32(0), Int32(0)
        self.release_ds()
        steps = await_tile(shared, number)
        while steps >= 0:
            record = shared.records.slot_address(number)
            self.dv.result.fill(0.0)
            self.dk.result.fill(0.0)
            if steps > 0:
                self.sweep(record, loaded, iteration, iteration + steps)
                loaded, iteration = loaded + 1, iteration + steps
            tile = read_tile(record)
            self.grad_v.store(tile, self.dv.result)
            self.grad_k.store(tile, self.dk.result)
            shared.records.pipeline.release(number)
            number += 1
            steps = await_tile(shared, number)
        self.acquire_ds()

    @cute.jit
    def sweep(self, record: Int32, loaded: Int32, first: Int32, end: Int32) -> None:
        config, shared, constants = self.config, self.shared, self.softmax.begin(record)
        step, iteration = Step.at(uniform(read_tile(record).top_row)), first
        shared.k.pipeline.wait_full(loaded)
        shared.v.pipeline.wait_full(loaded)
        while iteration != end:
            step = shared.steps_of(config, self.p).current(step, iteration)
            self.differentiate(constants, step, loaded, iteration, end)
            if const_expr(config.has_late_dq):
                self.finish_with_late_dq(loaded, iteration, first)
            elif const_expr(config.ds_stages == 1):
                self.finish_in_turn(loaded, iteration)
            else:
                self.finish(loaded, iteration)
            step, iteration = step.following(self.p, config.tile_rows), iteration + 1
        if const_expr(config.has_late_dq):
            products.await_gradients(self.group, end - 1)
            self.start_dq_tile(loaded, end - 1)
            wgmma.wait(0)
            self.hand_over(end - 1)
        shared.k.pipeline.release(loaded)

    def differentiate(
        self, constants: Constants, step: Step, loaded: Int32, iteration: Int32, end: Int32
    ) -> None:
        """The first half of a step, which leaves P and dS in registers."""
        config, shared, softmax, scores = self.config, self.shared, self.softmax, self.s.result
        statistics, own = shared.statistics.slot_address(iteration), (self.group, loaded)
        shared.steps.wait_full(iteration)
        softmax.begin_step(statistics)
        products.score(self.s, shared.k, own, shared.q, iteration)
        if not config.is_lean:
            products.score(self.dp, shared.v, own, shared.grad_out, iteration)
        is_plain = softmax.is_plain(constants, step)
        wgmma.wait(0 if config.is_lean else 1)
        softmax.exponentiate(constants, step, statistics, is_plain, scores)
        if config.is_lean or config.has_early_values:
            softmax.round_weights(scores)
        if config.has_early_values:
            self.start_values(iteration)
        if config.is_lean:
            products.score(self.dp, shared.v, own, shared.grad_out, iteration)
        wgmma.wait(1 if config.has_early_values and not config.is_lean else 0)
        shared.v.pipeline.release(loaded, where=iteration + 1 == end)
        weights = None if config.is_lean else scores
        softmax.differentiate(constants, step, statistics, weights, self.dp.result)
        if not (config.is_lean or config.has_early_values):
            softmax.round_weights(scores)
        softmax.drop_weights(constants, step)

    def finish(self, loaded: Int32, iteration: Int32) -> None:
        """dV covers the wait for the other consumer's dS, and dK the hand-over of dQ."""
        self.store_ds(iteration)
        if not self.config.has_early_values:
            self.start_values(iteration)
        products.publish_gradients(self.group, iteration)
        products.await_gradients(self.group, iteration)
        self.start_dq_tile(loaded, iteration)
        self.start_keys(iteration)
        wgmma.wait(1)
        self.hand_over(iteration)
        self.end_step(iteration)

    @cute.jit
    def finish_with_late_dq(self, loaded: Int32, iteration: Int32, first: Int32) -> None:
        """Computes the dQ of the step before. In a tile's first step, that result is unused."""
        pipeline = self.shared.dq_tile_pipeline(self.group)
        if iteration != first:
            products.await_gradients(self.group, iteration - 1)
        self.start_dq_tile(loaded, iteration - 1)
        if const_expr(not self.config.has_early_values):
            self.start_values(iteration)
        self.start_keys(iteration)
        if iteration != first:
            pipeline.wait_empty(iteration - 1)
        wgmma.wait(1 if self.config.has_early_values else 2)
        if iteration != first:
            self.store_dq_tile()
        self.store_ds(iteration)
        products.publish_gradients(self.group, iteration)  # Its fence serves dQ too.
        if iteration != first:
            pipeline.publish(iteration - 1)
        self.end_step(iteration)

    def finish_in_turn(self, loaded: Int32, iteration: Int32) -> None:
        """At head dim 192, registers have room for dQ only once dK is done with dS."""
        self.acquire_ds()
        self.store_ds(iteration)
        if not self.config.has_early_values:
            self.start_values(iteration)
        self.start_keys(iteration)
        products.publish_gradients(self.group, iteration)
        self.end_step(iteration)
        products.await_gradients(self.group, iteration)
        self.start_dq_tile(loaded, iteration)
        wgmma.wait(0)
        self.release_ds()
        self.hand_over(iteration)

    def end_step(self, iteration: Int32) -> None:
        wgmma.wait(0)
        self.shared.steps.release(iteration, needs_fence=False)  # Publishing dS has fenced.

    def start_values(self, iteration: Int32) -> None:
        products.accumulate(self.dv, self.softmax.weights, self.shared.grad_out, iteration)

    def start_keys(self, iteration: Int32) -> None:
        products.accumulate(self.dk, self.softmax.gradients, self.shared.q, iteration)

    def store_ds(self, iteration: Int32) -> None:
        """With two stages, the other consumer's last dS shows that it is done with this stage."""
        layout = self.shared.ds_tile
        target = self.shared.ds + (iteration & (self.config.ds_stages - 1)) * layout.size
        products.store_transposed(self.softmax.gradients, layout, target, self.warp * 16)

    def acquire_ds(self) -> None:
        if self.config.ds_stages == 1:
            products.await_other(_DS_FREE_BARRIER, self.group)

    def release_ds(self) -> None:
        if self.config.ds_stages == 1:
            products.signal_other(_DS_FREE_BARRIER, self.group)

    def start_dq_tile(self, loaded: Int32, iteration: Int32) -> None:
        shared, stages = self.shared, self.config.ds_stages
        rows, columns = self.config.dq_tile_of(self.group)
        ds = self.dq.shared_a(shared.ds, shared.ds_tile, stages)
        a = ds[None, rows, None, iteration & (stages - 1)]
        products.query_dq_tile(self.dq, a, shared.k, loaded, columns)

    def hand_over(self, iteration: Int32) -> None:
        pipeline = self.shared.dq_tile_pipeline(self.group)
        pipeline.wait_empty(iteration)
        self.store_dq_tile()
        memory.fence_async_proxy()
        pipeline.publish(iteration)

    def store_dq_tile(self) -> None:
        band = self.shared.dq_tiles + self.warp * (self.config.dq_tile_bytes // 4)
        own = band + cute.arch.lane_idx() * 16
        for fragment in range(self.config.dq_columns // 8):
            four = [self.dq.result[4 * fragment + i] for i in range(4)]
            memory.store(own + fragment * workspace.FRAGMENT_BYTES, *four)
