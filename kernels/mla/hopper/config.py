"""A variant's settings, its shared memory, and the barriers that guard it.

The stages take turns to hold each split's queries, and then each of its blocks of keys. A stage is
boxes of 64 rows by 64 columns: eight or four of the latent, and then the rotary one. TMA loads it
in two halves, of which half 1 has the rotary box. A gathered stage is all half 1. Once a block has
been scored its rotary box is dead, so its weights are written there.
"""

from dataclasses import dataclass, field
from typing import Literal

from cutlass import Boolean, Int32, cute

from ...hardware import mbarrier, memory
from ...hardware.mbarrier import BARRIER_BYTES
from ...hardware.pipeline import ClusterPipeline, Pipeline, Proxy
from ...hardware.shared_memory import Arena, SharedTile
from ...hardware.warp import first_lane, uniform
from ..work import LATENT, NARROW_LATENT, ROTARY, Split

TILE_ROWS = TILE_KEYS = 64
BOX = SharedTile(TILE_KEYS, ROTARY * 2)
WARPS = 4  # of a warpgroup
GATHERING_ARRIVALS = 33  # of a warp: one for each lane's copies, and one for its own stores

_FACTOR_BYTES = TILE_ROWS * 4
_SPLIT_SLOTS, _SPLIT_BYTES = 8, 32  # the loader is at most five splits ahead of the accumulator
_NORMALIZER_SLOTS = {3: 2, 5: 4}  # by the stages, which bound how far the scorer can be ahead


@dataclass(frozen=True)
class Config:
    dtype: Literal["float16", "bfloat16"]
    cluster: int  # thread blocks that take neighbouring row tiles and share their loads
    # Whether cp.async loads the stages, and not TMA: for small pages, indices, FP8 and scales.
    gathers: bool = field(default=False, repr=False)
    narrow: bool = field(default=False, repr=False)  # whether the latent is 256 wide, not 512
    # Whether FP8 latents are widened to float16 under bfloat16 queries, in a quarter of the
    # instructions. Their rows have no scales of their own.
    half_latents: bool = field(default=False, repr=False)
    arch: str = field(default="sm_90", repr=False)

    def __post_init__(self) -> None:
        if self.cluster not in (1, 2):
            raise ValueError("cluster must be 1 or 2")
        if self.half_latents and not (self.gathers and self.dtype == "bfloat16"):
            raise ValueError("half_latents needs gathers and bfloat16")

    @property
    def latent_dtype(self) -> str:
        """Of a stage's latents, and so of the latent queries and the weights."""
        return "float16" if self.half_latents else self.dtype

    @property
    def latent_dim(self) -> int:
        return NARROW_LATENT if self.narrow else LATENT

    @property
    def stages(self) -> int:
        return 5 if self.narrow else 3

    @property
    def stage(self) -> SharedTile:
        return SharedTile(TILE_KEYS, (self.latent_dim + ROTARY) * 2)

    @property
    def rotary_offset(self) -> int:
        return self.stage.size - BOX.size

    @property
    def scorer_fences(self) -> bool:
        """Whether blocks reach the scorer with no proxy fence after cp.async has written them."""
        return self.gathers and self.cluster == 1

    @property
    def halves(self) -> tuple[int, ...]:
        """Those that are filled and released on their own."""
        return (1,) if self.gathers else (0, 1)


class StagePipeline(ClusterPipeline):
    def is_empty(self, iteration: Int32) -> Boolean:
        """Does not wait. All lanes get the same answer."""
        is_empty = mbarrier.is_complete(self._empty_barrier(iteration), self._lap(iteration) + 1)
        return Boolean(cute.arch.vote_all_sync(is_empty))


class SharedStorage(Arena):
    def __init__(self, config: Config, base: Int32 | int) -> None:
        super().__init__(base)
        self._config, stages = config, config.stages
        self._stages = self._take(stages * config.stage.size)
        self.rotary_queries = self._take(BOX.size)
        self._rescales = self._take(stages * _FACTOR_BYTES)
        self._normalizers = self._take(_NORMALIZER_SLOTS[stages] * _FACTOR_BYTES)
        self._query_scales = self._take(_FACTOR_BYTES)
        self._splits = self._take(_SPLIT_SLOTS * _SPLIT_BYTES)
        self._found = self._take(stages * WARPS * 4)
        # The schedule fences its few ordinary accesses to a stage where wgmma needs them fenced.
        by_tma = {"writer": Proxy.ASYNC, "reader": Proxy.ASYNC}
        self.loaded = [
            StagePipeline(self._take(Pipeline.barrier_bytes(stages)), stages, **by_tma)
            for _ in range(2)
        ]
        # Nothing releases these: waiting for a free stage keeps their writers from overtaking.
        self.weighted = self._signal(stages, reader=Proxy.GENERIC | Proxy.ASYNC)
        self._described = self._signal(_SPLIT_SLOTS, reader=Proxy.GENERIC)
        self._landed = self._take(WARPS * stages * BARRIER_BYTES)

    def initialize(self) -> None:
        config = self._config
        arrivals = WARPS * GATHERING_ARRIVALS if config.gathers else 2
        for half in config.halves:
            # The accumulator releases both halves, and the scorer half 1.
            self.loaded[half].initialize(arrivals, (1 + half) * WARPS * config.cluster)
        for signal, warps in ((self.weighted, WARPS), (self._described, 1)):
            for slot in range(signal.stages):
                mbarrier.initialize(signal.barriers + slot * BARRIER_BYTES, warps)
        for index in range(WARPS * config.stages * config.gathers):
            mbarrier.initialize(self._landed + index * BARRIER_BYTES, 32)

    def landed(self, warp: Int32) -> Pipeline:
        """Tells a gathering warp that its copies have landed, which it can ask without waiting."""
        stages = self._config.stages
        barriers = self._landed + warp * (stages * BARRIER_BYTES)
        return Pipeline(barriers, stages, writer=Proxy.GENERIC, reader=Proxy.GENERIC)

    def outlive_partner(self, pipeline: Pipeline, iteration: Int32) -> None:
        """Waits for every stage, since the other thread block's releases need this one alive."""
        if self._config.cluster > 1:
            for stage in range(pipeline.stages):
                pipeline.wait_empty(iteration + stage)

    def stage(self, iteration: Int32) -> Int32:
        return self._stages + self.loaded[0].slot(iteration) * self._config.stage.size

    def found_keys(self, iteration: Int32) -> Int32:
        """Where a word lies for each gathering warp, with a bit set for each key that it found."""
        return self._found + self.loaded[0].slot(iteration) * (WARPS * 4)

    def rescales(self, iteration: Int32, row: Int32) -> Int32:
        """Where a thread's two factors lie, by which the output is multiplied before a block."""
        return self._rescales + self.loaded[0].slot(iteration) * _FACTOR_BYTES + _pair_offset(row)

    def query_scales(self, row: Int32) -> Int32:
        """Where the two factors lie that a thread's products with `half_latents` lack."""
        return self._query_scales + _pair_offset(row)

    def normalizers(self, number: Int32, row: Int32) -> Int32:
        """Where the two factors lie that normalise the output of the `number`th split."""
        slot = number & (_NORMALIZER_SLOTS[self._config.stages] - 1)
        return self._normalizers + slot * _FACTOR_BYTES + _pair_offset(row)

    def publish_split(self, number: Int32, split: Split) -> None:
        for index, value in enumerate(split):
            memory.store(self._split(number) + 4 * index, value, where=first_lane())
        self._described.publish(number)

    def read_split(self, number: Int32) -> Split:
        """The fields that go unused cost nothing, so read again rather than hold registers."""
        return Split(*(memory.load(self._split(number) + 4 * i) for i in range(len(Split._fields))))

    def await_split(self, number: Int32) -> Int32:
        """Waits for a split's record. Returns its number of blocks, or 0 if there are no more."""
        self._described.wait_full(number)
        return uniform(self.read_split(number).blocks)

    def _signal(self, slots: int, reader: Proxy) -> Pipeline:
        return Pipeline(
            self._take(slots * BARRIER_BYTES), slots, writer=Proxy.GENERIC, reader=reader
        )

    def _split(self, number: Int32) -> Int32:
        return self._splits + self._described.slot(number) * _SPLIT_BYTES


def _pair_offset(row: Int32) -> Int32:
    """`row` is the first of a thread's two, counted in the tile."""
    return ((row >> 4) * 8 + (row & 7)) * 8
