"""A variant's settings, and what they put where in shared memory."""

from dataclasses import dataclass, field
from typing import Literal

from cutlass import Int32

from aot_build.declaration import Traced

from ...hardware.formats import ELEMENT_BYTES
from ...hardware.shared_memory import Arena, SharedTile
from .. import steps, tile, workspace

STEP_SLOTS = 2


@dataclass(frozen=True)
class Config:
    dtype: Literal["float32", "float16", "bfloat16"]
    head_dim: int
    value_dim: int
    tile_rows: int
    tile_keys: int
    team: int = 1  # warps that share 16 keys: they divide the queries, and then the columns
    modifiers: bool = True  # softcap, ALiBi and bias, as run-time branches
    # Whether warps divide the columns that S and dP sum over, and not the queries.
    divides_sums: bool = field(default=False, repr=False)
    min_blocks: int = field(default=1, repr=False)
    arch: str = field(default="sm_80", repr=False)
    pipelined = False  # whether a step's buffers have two stages

    def __post_init__(self) -> None:
        rules = {
            "head_dim and value_dim must be multiples of 64": not (
                self.head_dim % 64 or self.value_dim % 64
            ),
            "tile_rows must be 16, 32, 64 or 128": self.tile_rows in (16, 32, 64, 128),
            "team must be 1, 2, 4 or 8": self.team in (1, 2, 4, 8),
            "a team's warps must each have a multiple of 32 columns": not (
                self.head_dim % (32 * self.team) or self.value_dim % (32 * self.team)
            ),
            "head_dim must have 16 columns for each warp of a band": not (
                self.head_dim % self.dq_pitch
            ),
            "divides_sums needs teams, equal head dims, and 32 columns for each owner": (
                not self.divides_sums
                or (
                    self.team > 1
                    and self.head_dim == self.value_dim
                    and self.head_dim % (32 * self.owners) == 0
                )
            ),
            "tile_keys * team must be 64 or 128": self.tile_keys * self.team in (64, 128),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def has_extras(self) -> bool:
        return self.modifiers

    @property
    def item_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def scorers(self) -> int:
        """The warps of a team that compute P and dS. Each needs a band of queries."""
        return min(self.team, self.tile_rows // workspace.ROWS)

    @property
    def key_bands(self) -> int:
        """Of 16 keys, in a warp's dK and dV. With two, it splits a third fewer float32 operands."""
        return 2 if self.dtype == "float32" and self.divides_sums and self.tile_keys > 16 else 1

    @property
    def owners(self) -> int:
        """The warps that have the same keys' dK and dV, and take turns at 32 columns."""
        return self.team * self.key_bands

    @property
    def dq_pitch(self) -> int:
        """A warp computes 16 of every so many columns of dQ."""
        bands = self.tile_rows // workspace.ROWS
        return max(64, 16 * self.warps * min(self.key_bands, bands) // bands)

    @property
    def dq_passes(self) -> list[range]:
        """Each has the starts of the pitches of dQ that are in registers at once."""
        starts = range(0, self.head_dim, self.dq_pitch)
        count = 4 if self.head_dim * self.item_bytes <= 512 else 2
        return [starts[first : first + count] for first in range(0, len(starts), count)]

    @property
    def warps(self) -> int:
        return self.tile_keys // 16 * self.team

    @property
    def threads(self) -> int:
        return 32 * self.warps


class Matrix(Traced):
    def __init__(self, tile: SharedTile, address: Int32) -> None:
        self.tile, self.address = tile, address

    def at(self, row: Int32, byte: Int32) -> Int32:
        return self.address + self.tile.offset(row, byte)


class Stage(Traced):
    """The buffers of one step."""

    def __init__(self, q: Matrix, grad_out: Matrix, ds: Matrix, statistics: Int32) -> None:
        self.q, self.grad_out, self.ds, self.statistics = q, grad_out, ds, statistics


class SharedStorage(Arena):
    def __init__(self, config: Config, base: Int32 | int) -> None:
        super().__init__(base)
        self._stages = stages = 1 + config.pipelined
        self._item_bytes = config.item_bytes
        self.k = self._matrix(config.tile_keys, config.head_dim)
        self.v = self._matrix(config.tile_keys, config.value_dim)
        self.q = self._matrix(config.tile_rows, config.head_dim, stages)
        self.grad_out = self._matrix(config.tile_rows, config.value_dim, stages)
        if config.divides_sums:
            # One for each owner: the terms of S and of dP in turn, for a run of the columns.
            layout = SharedTile(config.tile_keys, 4 * config.tile_rows)
            self.terms = [Matrix(layout, self._take(layout.size)) for _ in range(config.owners)]
        if config.divides_sums and config.dtype == "float32":
            self.p, self.ds = self.terms[:2]  # A warp writes over only the terms that it has read.
        else:
            self.ds = self._matrix(config.tile_keys, config.tile_rows, stages)
            if config.team > 1:
                self.p = self._matrix(config.tile_keys, config.tile_rows)
        self.band_bytes = config.tile_rows // workspace.ROWS * workspace.STATISTICS_BYTES
        self.statistics = self._take(self.band_bytes * stages)
        self.record = self._take(tile.RECORD_BYTES)
        self.step_ring = self._take(STEP_SLOTS * steps.ENTRY_BYTES * config.has_extras)

    def stage(self, iteration: Int32 | int) -> Stage:
        slot = iteration & 1 if self._stages == 2 else 0
        q, grad_out, ds = (
            Matrix(each.tile, each.address + slot * each.tile.size)
            for each in (self.q, self.grad_out, self.ds)
        )
        return Stage(q, grad_out, ds, self.statistics + slot * self.band_bytes)

    def _matrix(self, rows: int, columns: int, stages: int = 1) -> Matrix:
        layout = SharedTile(rows, self._item_bytes * columns)
        return Matrix(layout, self._take(layout.size * stages))
