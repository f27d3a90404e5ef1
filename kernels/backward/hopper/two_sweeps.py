"""The Hopper backward pass at head dims 192 and 256 without modifiers: it sweeps the queries twice.

Registers hold dK or dV of 128 keys, but not both. So the first sweep computes S and dV, and the
second S again, dP, dK and dQ. That is six products where wide.py has five, but half the additions
to dq_accum, whose rate in L2 is what bounds wide.py.

The first sweep has two stages of Q and dO. In the second, V lies over those of Q, and those of dO
hold one block of Q and one of dO. dP comes first and dQ last, which leaves time to load each.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ...common.parameters import Group
from ...hardware import wgmma
from ...hardware.formats import ELEMENT_TYPES
from ...hardware.shared_memory import Buffer, SharedTile
from ...hardware.warp import uniform
from ..output import QUERY_GRADIENT, KeyGradient
from ..softmax import Constants, Softmax
from ..tile import Step, Tile, read_tile
from . import adders, products
from .config import (
    CONSUMER_REGISTERS,
    CONSUMERS,
    PRODUCER_REGISTERS,
    PRODUCTS,
    STEP_READERS,
    TMA,
    Inputs,
    shared_base,
)
from .kernel import declare_with
from .producers import STEP, await_tile, load_keys, load_step, load_tiles

_DS = SharedTile(64, 256)


@dataclass(frozen=True)
class Config:
    dtype: Literal["float16", "bfloat16"]
    head_dim: int
    tile_rows, tile_keys = 64, 128
    stages, key_stages = 2, 1
    modifiers = has_extras = False

    def __post_init__(self) -> None:
        if self.head_dim not in (192, 256):
            raise ValueError("head_dim must be 192 or 256")

    @property
    def value_dim(self) -> int:
        return self.head_dim

    @property
    def dq_columns(self) -> int:
        return self.head_dim // CONSUMERS


class _SecondSweep(NamedTuple):
    q: Buffer
    statistics: Buffer
    grad_out: Buffer


class SharedStorage(Inputs):
    def __init__(self, config: Config, base: Int32 | int) -> None:
        super().__init__(config, base, 2 * _DS.size, adders=0, v_stages=0)
        queries, flows = self._pipeline(1, TMA, STEP_READERS), self._pipeline(1, TMA, PRODUCTS)
        tile, address = self.grad_out.tile, self.grad_out.address
        self.second = _SecondSweep(
            q=Buffer(tile, address, queries),
            statistics=Buffer(self.statistics.tile, self.statistics.address, queries),
            grad_out=Buffer(tile, address + tile.size, flows),
        )


def declare(config: Config) -> Declaration:
    # The planner sets `has_one_tile` if no sequence can have more, and then clears nothing.
    own: Group = {**QUERY_GRADIENT, "has_one_tile": "i32"}
    return declare_with(config, SharedStorage(config, base=0), own, dq_needs_clearing=True)


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared, warp = SharedStorage(config, shared_base()), uniform(Int32(cute.arch.warp_idx()))
    shared.initialize()
    if warp < 4:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp == 0:
            load_tiles(config, p, shared, _load_tile)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        Consumer(config, p, shared, warp - 4).run()


@cute.jit
def _load_tile(
    config: Constexpr, p: Parameters, shared: SharedStorage, tile: Tile, loaded: Int32, first: Int32
) -> None:
    """The sweeps share memory, so the loads of each wait until the one before it has ended."""
    load_keys(p, "k", shared.k, loaded, tile)  # A tile releases K last of all.
    step, end = Step.at(tile.top_row), first + tile.steps
    for iteration in cutlass.range(first, end, unroll=1):
        load_step(config, p, shared, iteration, tile, step, STEP)
        step = step.following(p, config.tile_rows)
    shared.steps.wait_empty(end - 1 + config.stages)
    load_keys(p, "v", shared.v, loaded, tile)
    step = Step.at(tile.top_row)
    for iteration in cutlass.range(first, end, unroll=1):
        load_step(config, p, shared.second, iteration, tile, step, ("grad_out",))
        load_step(config, p, shared.second, iteration, tile, step, ("q", "statistics"))
        step = step.following(p, config.tile_rows)


class Consumer(Traced):
    """`number` counts the tiles, `loaded` those that have steps, and `iteration` the steps."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared = config, p, shared
        self.warp, self.group = warp, warp >> 2
        self.softmax = Softmax(config, p, warp * 16, Int32(0), config.tile_rows, held=64)
        self.grad_k = KeyGradient(config.dtype, p, "grad_k", warp * 16)
        self.grad_v = KeyGradient(config.dtype, p, "grad_v", warp * 16)
        element = ELEMENT_TYPES[config.dtype]
        self.s, self.dp = (wgmma.Product(element, config.tile_rows) for _ in range(2))
        # dV, and then dK.
        self.sums = wgmma.Product(element, config.head_dim, a_in_registers=True, transposed=True)
        self.dq = wgmma.Product(element, config.dq_columns, transposed=True)

    @cute.jit
    def run(self) -> None:
        shared = self.shared
        number, loaded, iteration = Int32(0), Int32(0), Int32(0)
        steps = await_tile(shared, number)
        while steps >= 0:
            record, end = shared.records.slot_address(number), iteration + steps
            self.sums.result.fill(0.0)
            if steps > 0:
                shared.k.pipeline.wait_full(loaded)
                self.sweep(self.add_values, record, iteration, end)
            self.grad_v.store(read_tile(record), self.sums.result)
            self.sums.result.fill(0.0)
            if steps > 0:
                shared.v.pipeline.wait_full(loaded)
                self.sweep(self.add_keys_and_queries, record, iteration, end)
                shared.v.pipeline.release(loaded)
                shared.k.pipeline.release(loaded)
                loaded += 1
            self.grad_k.store(read_tile(record), self.sums.result)
            shared.records.pipeline.release(number)
            number, iteration = number + 1, end
            steps = await_tile(shared, number)

    @cute.jit
    def sweep(self, take_step: Constexpr, record: Int32, iteration: Int32, end: Int32) -> None:
        constants, tile = self.softmax.begin(record), Tile(*map(uniform, read_tile(record)))
        step = Step.at(tile.top_row)
        while iteration != end:
            take_step(constants, tile, step, iteration)
            step, iteration = step.following(self.p, self.config.tile_rows), iteration + 1

    def add_values(self, constants: Constants, tile: Tile, step: Step, iteration: Int32) -> None:
        shared, softmax = self.shared, self.softmax
        statistics = shared.statistics.slot_address(iteration)
        shared.steps.wait_full(iteration)
        softmax.begin_step(statistics)
        products.score(self.s, shared.k, (self.group, Int32(0)), shared.q, iteration)
        is_plain = softmax.is_plain(constants, step)
        wgmma.wait(0)
        softmax.exponentiate(constants, step, statistics, is_plain, self.s.result)
        softmax.round_weights(self.s.result)
        products.accumulate(self.sums, softmax.weights, shared.grad_out, iteration)
        wgmma.wait(0)
        shared.steps.release(iteration)

    def add_keys_and_queries(
        self, constants: Constants, tile: Tile, step: Step, iteration: Int32
    ) -> None:
        shared, softmax, own = self.shared, self.softmax, (self.group, Int32(0))
        q, statistics, grad_out = shared.second
        grad_out.pipeline.wait_full(iteration)
        products.score(self.dp, shared.v, own, grad_out, iteration)
        q.pipeline.wait_full(iteration)
        softmax.begin_step(statistics.address)
        products.score(self.s, shared.k, own, q, iteration)
        wgmma.wait(1)
        grad_out.pipeline.release(iteration)
        is_plain = softmax.is_plain(constants, step)
        wgmma.wait(0)
        softmax.exponentiate(constants, step, statistics.address, is_plain, self.s.result)
        softmax.differentiate(constants, step, statistics.address, self.s.result, self.dp.result)

        # Both consumers are done with the dS of two steps ago.
        ds = shared.scratch + (iteration & 1) * _DS.size
        products.store_transposed(softmax.gradients, _DS, ds, self.warp * 16)
        products.accumulate(self.sums, softmax.gradients, q, iteration)
        products.publish_gradients(self.group, iteration)
        products.await_gradients(self.group, iteration)
        a = self.dq.shared_a(shared.scratch, _DS, 2)[None, 0, None, iteration & 1]
        products.query_dq_tile(self.dq, a, shared.k, Int32(0), self.group)
        wgmma.wait(1)
        q.pipeline.release(iteration, needs_fence=False)  # Publishing dS has fenced.
        wgmma.wait(0)
        self.hand_over(tile, step)

    @cute.jit
    def hand_over(self, tile: Tile, step: Step) -> None:
        config, p, result = self.config, self.p, self.dq.result
        if p.has_one_tile != 0:
            adders.finish_from_registers(config, p, tile, step, self.warp, result)
        else:
            steps, column = self.shared.steps_of(config, p), self.group * config.dq_columns
            adders.add_from_registers(config, p, steps, tile, step, self.group, column, [result])
