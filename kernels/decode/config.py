"""A variant's settings, and what they put where in shared memory."""

from dataclasses import dataclass
from typing import Literal

from cutlass import Int32

from ..hardware.formats import FP8
from ..hardware.pipeline import Pipeline, pipeline_for_loads
from ..hardware.shared_memory import Arena, SharedTile
from ..hardware.target import target_of

WARP_ROWS = 16
_HEAD_DIMS = (64, 128, 192, 256, 384, 512)
_SCRATCH_PADDING = 32  # bytes after each row, which put a warp's stores in different banks
_HOPPER_SHARED_STEPS = (132, 164, 196)  # KiB


@dataclass(frozen=True)
class Config:
    arch: str
    dtype: Literal["float16", "bfloat16"]
    head_dim: int  # of K and of V
    block_keys: int
    stages: int
    kv_dtype: Literal["", "float8_e4m3fn"] = ""  # if it is not the query's
    consumers: int = 4  # warps, or teams of them
    producers: int = 4
    store_columns: int = 64  # The consumers merge and store this many columns at a time.
    min_blocks: int = 1

    def __post_init__(self) -> None:
        rules = {
            "head_dim must be 64, 128, 192, 256, 384 or 512": self.head_dim in _HEAD_DIMS,
            "block_keys must be 16, 32, 64 or 128": self.block_keys in (16, 32, 64, 128),
            "consumers and producers must be powers of two that divide stages": all(
                warps in (1, 2, 4, 8) and self.stages % warps == 0
                for warps in (self.consumers, self.producers)
            ),
            "store_columns must be 32, 64 or 128, and divide head_dim": (
                self.store_columns in (32, 64, 128) and self.warp_columns % self.store_columns == 0
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def team(self) -> int:
        """The warps of a consumer, which divide the columns. One has registers for 256 of them."""
        return 1 if self.head_dim <= 256 else 2

    @property
    def consumer_warps(self) -> int:
        return self.consumers * self.team

    @property
    def warp_columns(self) -> int:
        return self.head_dim // self.team

    @property
    def fp8_cache(self) -> bool:
        return self.kv_dtype == FP8

    @property
    def cache_item_bytes(self) -> int:
        return 1 if self.fp8_cache else 2

    @property
    def tile(self) -> SharedTile:
        """A block of K, or of V."""
        return SharedTile(self.block_keys, self.head_dim * self.cache_item_bytes)


def with_room_beside(size: int) -> int:
    """The shared memory to declare, so that the combine kernel can wait on the same multiprocessor.

    The driver sets aside the least step that holds a thread block, and each block takes 1 KiB more
    than it declares. A block that would leave no room for another declares a little more.
    """
    steps = (kib * 1024 for kib in _HOPPER_SHARED_STEPS)
    return next((step for step in steps if step - 2048 < size <= step - 1024), size)


class SharedStorage(Arena):
    """A pipeline whose slots hold a block of K and then of V, and the consumers' unmerged rows."""

    def __init__(self, config: Config, base: Int32 | int) -> None:
        rows = config.consumers * WARP_ROWS
        super().__init__(base)
        self._slot_bytes = 2 * config.tile.size
        self._slots = self._take(config.stages * self._slot_bytes)
        self.scratch_row_bytes = config.store_columns * 4 + _SCRATCH_PADDING
        self.outputs = self._take(rows * self.scratch_row_bytes)
        self.lses = self._take(rows * 4)
        # Each member of a team has two buffers for its part of the scores.
        self.part_bytes = WARP_ROWS * config.block_keys * 4
        self.parts = self._take(2 * config.consumer_warps * self.part_bytes * (config.team > 1))
        barriers = self._take(Pipeline.barrier_bytes(config.stages))
        self.pipeline = pipeline_for_loads(barriers, config.stages, target_of(config))

    def slot_address(self, iteration: Int32) -> Int32:
        return self._slots + self.pipeline.slot(iteration) * self._slot_bytes
