"""A variant's settings, and what they put where in shared memory."""

from dataclasses import dataclass
from typing import Literal

from cutlass import Int32

from ...hardware.formats import ELEMENT_BYTES
from ...hardware.shared_memory import Arena, SharedTile

BOX_BYTES = 128
TILE_RECORD_BYTES, ROW_RECORD_BYTES = 64, 28


@dataclass(frozen=True)
class Config:
    """Every option of a call is a run-time branch of every variant."""

    arch: str
    dtype: Literal["float32", "float16", "bfloat16"]
    head_dim: int  # of K and of V
    tile_rows: int
    tile_keys: int
    team: int = 1  # warps that share 16 rows, and take the boxes of the columns in turn
    stages: int = 2  # of K and of V
    min_blocks: int = 1
    wgmma: bool = False  # whether two warpgroups multiply, each as one member of every team

    def __post_init__(self) -> None:
        rules = {
            "team must be 1, 2 or 4": self.team in (1, 2, 4),
            "tile_rows must be 32, 64 or 128": self.tile_rows in (32, 64, 128),
            "tile_keys must be 16, 32 or 64": self.tile_keys in (16, 32, 64),
            "stages must be 1 or 2": self.stages in (1, 2),
            "wgmma needs 16 bits, 64 rows, a team of 2 and 2 stages": not self.wgmma
            or (not self.is_float32 and (self.tile_rows, self.team, self.stages) == (64, 2, 2)),
            "a row must have a multiple of 128 bytes for each warp of a team": (
                self.tile.row_bytes % (BOX_BYTES * self.team) == 0
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def is_float32(self) -> bool:
        return self.dtype == "float32"

    @property
    def item_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def threads(self) -> int:
        return self.tile_rows // 16 * self.team * 32

    @property
    def tile(self) -> SharedTile:
        """A block of K, or of V."""
        return SharedTile(self.tile_keys, self.head_dim * self.item_bytes)


class SharedStorage(Arena):
    def __init__(self, config: Config, base: Int32 | int) -> None:
        super().__init__(base)
        self._config = config
        self._slots = {name: self._take(config.stages * config.tile.size) for name in "kv"}
        # Each warp's terms of a block's scores, which its team adds up.
        self.term_bytes = 16 * config.tile_keys * 4 if config.team > 1 else 0
        self.terms = self._take(config.threads // 32 * self.term_bytes)
        self.tile_record = self._take(TILE_RECORD_BYTES)
        self.row_records = self._take(config.tile_rows * ROW_RECORD_BYTES)

    def slot(self, name: str, turn: Int32) -> Int32:
        """Where the block of "k" or "v" lies that is multiplied in this turn of the main loop."""
        return self._slots[name] + (turn & (self._config.stages - 1)) * self._config.tile.size
