"""A variant's settings, and what they put where in shared memory."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cutlass import Int32, cute

from aot_build.declaration import Parameters

from ...hardware import memory
from ...hardware.pipeline import Pipeline, Proxy, Side
from ...hardware.shared_memory import Arena, Buffer, SharedTile
from ...hardware.warp import uniform
from .. import steps, tile, workspace

CONSUMERS, CONSUMER_WARPS = 2, 8
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240
DQ_ROWS = 64  # A consumer computes this many rows of a step's dQ.
_RECORD_SLOTS = 2
STEP_SLOTS = 8  # The loader lists a step at most five after the one that an adder reads.


@dataclass(frozen=True)
class Config:
    dtype: Literal["float16", "bfloat16"]
    head_dim: int
    modifiers: bool = False  # softcap, ALiBi and bias
    stages: int = 2
    key_stages: int = 2
    # Whether dV is multiplied while dS is computed, which holds P in registers twice.
    early_values: bool = True
    # `key_ranges`, `block_mask` and dropout without modifiers. With them, these come too.
    extras: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.head_dim not in (32, 64, 96, 128, 192):
            raise ValueError("head_dim must be 32, 64, 96, 128 or 192")
        if self.extras and self.head_dim == 192:
            raise ValueError("extras needs a head_dim up to 128")

    @property
    def has_extras(self) -> bool:
        return self.extras or self.modifiers

    @property
    def has_early_values(self) -> bool:
        """Dropout needs P whole for dS, and so dV comes after that."""
        return self.early_values and not self.has_extras

    @property
    def tile_keys(self) -> int:
        return 128

    @property
    def tile_rows(self) -> int:
        return 128 if self.head_dim <= 64 else 64

    @property
    def value_dim(self) -> int:
        return min(self.head_dim, 128)

    @property
    def dq_columns(self) -> int:
        """A consumer computes 64 rows by this many columns of a step's dQ."""
        return self.head_dim * self.tile_rows // (CONSUMERS * DQ_ROWS)

    @property
    def dq_tile_bytes(self) -> int:
        return DQ_ROWS * self.dq_columns * 4

    @property
    def is_lean(self) -> bool:
        """Whether P is rounded before dP starts, since registers cannot hold both in float32."""
        return self.modifiers or self.head_dim == 192

    @property
    def has_late_dq(self) -> bool:
        """Whether dQ is a step late, so that no consumer waits for the other's exponentials."""
        return self.head_dim <= 64

    @property
    def held_columns(self) -> int:
        """For how many queries there are registers to load the statistics ahead."""
        return 0 if self.is_lean else 32 if self.head_dim == 64 else self.tile_rows

    @property
    def ds_stages(self) -> int:
        return 1 if self.head_dim == 192 else 2

    def dq_tile_of(self, consumer: Int32) -> tuple[Int32 | int, Int32 | int]:
        """Which tile of a step's dQ a consumer has: its number down the rows, and across."""
        return (consumer, 0) if self.tile_rows > DQ_ROWS else (0, consumer)


@dataclass(frozen=True)
class KeyTile(SharedTile):
    """K, in boxes so narrow that each consumer's columns of dQ come from whole ones."""

    part_bytes: int

    @property
    def part(self) -> SharedTile:
        return SharedTile(self.rows, self.part_bytes)

    @property
    def span(self) -> int:
        return self.part.span


TMA, PRODUCTS = Side(1, Proxy.ASYNC), Side(CONSUMER_WARPS, Proxy.ASYNC)
# Ordinary loads read a step's row statistics.
STEP_READERS = Side(CONSUMER_WARPS, Proxy.ASYNC | Proxy.GENERIC)


class Inputs(Arena):
    """What the loader fills, and `scratch` for the schedule's own use.

    Tiles come first, since swizzling needs them on 1024-byte boundaries.
    """

    def __init__(
        self, config: Any, base: Int32 | int, scratch_bytes: int, adders: int, v_stages: int = 1
    ) -> None:
        """With `v_stages` of 0, V has no room of its own, and lies over the stages of Q."""
        super().__init__(base)
        # Each pipeline is listed with the numbers of warps that fill and release it.
        self._pipelines: list[tuple[Pipeline, int, int]] = []
        keys, rows = config.tile_keys, config.tile_rows
        wanted = {
            "k": (KeyTile(keys, config.head_dim * 2, config.dq_columns * 2), config.key_stages),
            "v": (SharedTile(keys, config.value_dim * 2), v_stages),
            "q": (SharedTile(rows, config.head_dim * 2), config.stages),
            "grad_out": (SharedTile(rows, config.value_dim * 2), config.stages),
            "statistics": (
                SharedTile(rows // workspace.ROWS, workspace.STATISTICS_BYTES),
                config.stages,
            ),
            "records": (SharedTile(1, tile.RECORD_BYTES), _RECORD_SLOTS),
        }
        self.scratch = self._take(scratch_bytes)
        places = {name: (each, self._take(each.size * n)) for name, (each, n) in wanted.items()}
        self.step_ring = self._take(STEP_SLOTS * steps.ENTRY_BYTES * config.has_extras)
        self.k = Buffer(*places["k"], self._pipeline(config.key_stages, TMA, PRODUCTS))
        self.v = Buffer(*places["v"], self._pipeline(1, TMA, PRODUCTS))
        self.steps = self._pipeline(config.stages, TMA, STEP_READERS)
        self.q, self.grad_out, self.statistics = (
            Buffer(*places[name], self.steps) for name in ("q", "grad_out", "statistics")
        )
        writer, readers = Side(1, Proxy.GENERIC), Side(CONSUMER_WARPS + adders, Proxy.GENERIC)
        self.records = Buffer(*places["records"], self._pipeline(_RECORD_SLOTS, writer, readers))

    def steps_of(self, config: Any, p: Parameters) -> steps.Steps:
        return steps.Steps(config, p, self.step_ring, STEP_SLOTS)

    @cute.jit
    def initialize(self) -> None:
        """The whole thread block calls it, and may then use global memory."""
        if cute.arch.thread_idx()[0] == 0:
            for pipeline, filling_warps, releasing_warps in self._pipelines:
                pipeline.initialize(filling_warps, releasing_warps)
        cute.arch.mbarrier_init_fence()
        cute.arch.barrier()
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

    def _pipeline(self, stages: int, filling: Side, releasing: Side) -> Pipeline:
        barriers = self._take(Pipeline.barrier_bytes(stages))
        pipeline = Pipeline(barriers, stages, writer=filling.proxy, reader=releasing.proxy)
        self._pipelines.append((pipeline, filling.warps, releasing.warps))
        return pipeline


class SharedStorage(Inputs):
    def __init__(self, config: Config, base: Int32 | int) -> None:
        self.ds_tile = SharedTile(config.tile_rows, config.tile_keys * 2)
        ds_bytes = config.ds_stages * self.ds_tile.size
        super().__init__(
            config, base, ds_bytes + CONSUMERS * config.dq_tile_bytes, adders=CONSUMERS
        )
        self.ds, self.dq_tiles = self.scratch, self.scratch + ds_bytes
        # TMA reads the tiles too. The writers fence for it themselves, at times together with dS.
        writers, adder = Side(CONSUMER_WARPS // CONSUMERS, Proxy.GENERIC), Side(1, Proxy.GENERIC)
        self._dq_tile_pipelines = [self._pipeline(1, writers, adder) for _ in range(CONSUMERS)]

    def dq_tile_pipeline(self, consumer: Int32) -> Pipeline:
        first = self._dq_tile_pipelines[0]
        return first.at(first.barriers + consumer * Pipeline.barrier_bytes(1))


def shared_base() -> Int32:
    """Left as a symbol, the base would be read from a slow special register in every loop."""
    return uniform(memory.shared_base())
