"""The Hopper backward pass for head dims over 128, where no warpgroup can hold both dK and dV.

The two consumers share 64 keys. The first computes S, P and dV, and the second dP, dS and dK. P
goes from the first to the second, and dS back. Each waits for the other's before it writes its own
again, so one buffer of each is enough. They divide the columns of dQ, and add them to dq_accum from
registers: shared memory has no room to stage them.
"""

from dataclasses import dataclass
from typing import Literal

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ...hardware import memory, wgmma
from ...hardware.formats import ELEMENT_TYPES
from ...hardware.shared_memory import SharedTile
from ...hardware.warp import uniform
from ..output import KeyGradient
from ..softmax import Constants, Softmax
from ..tile import Step, read_tile
from . import adders, products
from .config import CONSUMER_REGISTERS, PRODUCER_REGISTERS, Inputs, shared_base
from .kernel import declare_with
from .producers import await_tile, load_tile, load_tiles

_DQ_COLUMNS = 64  # of one product
_DS = SharedTile(64, 128)
_VECTOR_BYTES = 16 * wgmma.THREADS  # four words of each thread
_WEIGHT_BYTES = 8 * _VECTOR_BYTES
_P_BARRIER, _DS_BARRIER = 1, 2


@dataclass(frozen=True)
class Config:
    dtype: Literal["float16", "bfloat16"]
    head_dim: int
    value_dim: int
    stages: int = 2
    key_stages: int = 1
    tile_rows = tile_keys = 64
    dq_columns = _DQ_COLUMNS
    modifiers = has_extras = True

    def __post_init__(self) -> None:
        if self.head_dim not in (192, 256) or self.value_dim not in (128, 192, 256):
            raise ValueError("head_dim must be 192 or 256, and value_dim 128, 192 or 256")


def _lay_out(config: Config, base: Int32 | int) -> Inputs:
    return Inputs(config, base, _DS.size + _WEIGHT_BYTES, adders=0)


def declare(config: Config) -> Declaration:
    return declare_with(config, _lay_out(config, base=0), {}, dq_needs_clearing=True)


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared, warp = _lay_out(config, shared_base()), uniform(Int32(cute.arch.warp_idx()))
    shared.initialize()
    if warp < 4:
        cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
        if warp == 0:
            load_tiles(config, p, shared, load_tile)
    else:
        cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
        if warp < 8:
            Consumer(config, p, shared, warp - 4, index=0).run()
        else:
            Consumer(config, p, shared, warp - 8, index=1).run()


class Consumer(Traced):
    """`number` counts the tiles, `loaded` those that have steps, and `iteration` the steps."""

    def __init__(
        self, config: Config, p: Parameters, shared: Inputs, warp: Int32, index: int
    ) -> None:
        self.config, self.p, self.shared, self.warp, self.index = config, p, shared, warp, index
        self.softmax = Softmax(config, p, warp * 16, Int32(0), config.tile_rows)
        name, width = (("grad_v", config.value_dim), ("grad_k", config.head_dim))[index]
        self.gradient = KeyGradient(config.dtype, p, name, warp * 16)
        element = ELEMENT_TYPES[config.dtype]
        self.scores = wgmma.Product(element, config.tile_rows)  # S or dP
        self.sums = wgmma.Product(element, width, a_in_registers=True, transposed=True)
        boxes = range(config.head_dim // _DQ_COLUMNS)[2 * index : 2 * index + 2]
        self.dq_tiles = {box: wgmma.Product(element, _DQ_COLUMNS, transposed=True) for box in boxes}
        self.dq_results = [product.result for product in self.dq_tiles.values()]

    @cute.jit
    def run(self) -> None:
        config, p, shared = self.config, self.p, self.shared
        number, loaded, iteration = Int32(0), Int32(0), Int32(0)
        steps = await_tile(shared, number)
        while steps >= 0:
            record = shared.records.slot_address(number)
            self.sums.result.fill(0.0)
            if steps > 0:
                constants = self.softmax.begin(record)
                listed, end = shared.steps_of(config, p), iteration + steps
                shared.k.pipeline.wait_full(loaded)
                shared.v.pipeline.wait_full(loaded)
                while iteration != end:
                    step = listed.read(iteration)
                    shared.steps.wait_full(iteration)
                    if const_expr(self.index == 0):
                        self.start_values(constants, step, loaded, iteration)
                    else:
                        self.start_keys(constants, step, loaded, iteration)
                    shared.v.pipeline.release(loaded, where=iteration + 1 == end)
                    self.start_dq_tiles(loaded)
                    wgmma.wait(len(self.dq_tiles))
                    # The fence for dS comes after both consumers' loads of the statistics.
                    shared.steps.release(iteration, needs_fence=False)
                    wgmma.wait(0)
                    shared.k.pipeline.release(loaded, where=iteration + 1 == end)
                    tile = read_tile(record)
                    adders.add_from_registers(
                        config, p, listed, tile, step, self.index, 128 * self.index, self.dq_results
                    )
                    iteration += 1
                loaded += 1
            self.gradient.store(read_tile(record), self.sums.result)
            shared.records.pipeline.release(number)
            number += 1
            steps = await_tile(shared, number)

    def start_values(
        self, constants: Constants, step: Step, loaded: Int32, iteration: Int32
    ) -> None:
        shared, softmax = self.shared, self.softmax
        statistics = shared.statistics.slot_address(iteration)
        products.score(self.scores, shared.k, (Int32(0), loaded), shared.q, iteration)
        softmax.begin_step(statistics)
        is_plain = softmax.is_plain(constants, step)
        wgmma.wait(0)
        softmax.exponentiate(constants, step, statistics, is_plain, self.scores.result)
        for address, words, first in self.exchanged():
            memory.store(address, *(words[first + i] for i in range(4)))
        cute.arch.barrier_arrive(barrier_id=_P_BARRIER, number_of_threads=2 * wgmma.THREADS)
        softmax.drop_weights(constants, step)
        products.accumulate(self.sums, softmax.weights, shared.grad_out, iteration)
        cute.arch.barrier(barrier_id=_DS_BARRIER, number_of_threads=2 * wgmma.THREADS)

    def start_keys(self, constants: Constants, step: Step, loaded: Int32, iteration: Int32) -> None:
        shared, softmax, dp = self.shared, self.softmax, self.scores.result
        products.score(self.scores, shared.v, (Int32(0), loaded), shared.grad_out, iteration)
        cute.arch.barrier(barrier_id=_P_BARRIER, number_of_threads=2 * wgmma.THREADS)
        for address, words, first in self.exchanged():
            for i, word in enumerate(memory.load_vector(address, Int32, 4), first):
                words[i] = word
        wgmma.wait(0)
        softmax.differentiate(constants, step, shared.statistics.slot_address(iteration), dp, dp)
        products.store_transposed(softmax.gradients, _DS, shared.scratch, self.warp * 16)
        memory.fence_async_proxy()
        cute.arch.barrier_arrive(barrier_id=_DS_BARRIER, number_of_threads=2 * wgmma.THREADS)
        products.accumulate(self.sums, softmax.gradients, shared.q, iteration)
        adders.synchronize(self.index)

    def exchanged(self) -> list[tuple[Int32, cute.Tensor, int]]:
        """Where the words that `exponentiate` leaves pass to the other consumer, in fours."""
        own = self.shared.scratch + _DS.size + (self.warp * 32 + cute.arch.lane_idx()) * 16
        tensors = (self.softmax.weights, self.softmax.gradients)
        return [(own + i * _VECTOR_BYTES, tensors[i // 4], i % 4 * 4) for i in range(8)]

    def start_dq_tiles(self, loaded: Int32) -> None:
        for box, product in self.dq_tiles.items():
            ds = product.shared_a(self.shared.scratch, _DS, 1)[None, 0, None, 0]
            products.query_dq_tile(product, ds, self.shared.k, loaded, box)
