"""A warp's mma.sync products. An accumulator is 16 rows, as fragments of 8 columns."""

from operator import itemgetter

from cutlass import Int32, cute

from aot_build.declaration import Traced

from ...common import float32_products
from ...common.products import (
    Operands,
    add_scores,
    add_values,
    in_registers,
    in_shared,
    lane_along,
    lane_down,
)
from ...hardware import memory
from ...hardware.fragments import zeros
from ...hardware.mma import multiply
from ...hardware.shared_memory import SharedTile
from ...hardware.target import target_of
from .config import COLUMN_WARPS, Config, Matrix, SharedStorage


class Products(Traced):
    def __init__(self, config: Config, shared: SharedStorage, warp: Int32) -> None:
        self._config, self._shared = config, shared
        teams = config.tile_keys // 16
        self.member = warp >> (teams.bit_length() - 1)
        self.key = (warp & (teams - 1)) * 16  # the warp's first key in the tile
        self.queries = config.tile_rows // config.scorers  # the warp's columns of S and dP
        self.query = self.member * self.queries
        # The warp computes these bands of dQ, and 16 columns of every 64.
        self.bands = config.tile_rows // 16 * COLUMN_WARPS // config.warps
        self.band, self.column = (warp >> 2) * self.bands, (warp & 3) * 16

    def score(self, keys: Matrix, queries: Matrix) -> cute.Tensor:
        """Returns the warp's keys times its queries: S or dP, transposed."""
        sums = zeros(self.queries)
        left = in_shared(keys.tile, keys.address + lane_down(keys.tile, self.key))
        right = queries.address + lane_along(queries.tile, self.query)
        self._add_scores(sums, left, queries.tile, right)
        return sums

    def share(self, words: cute.Tensor, target: Matrix) -> None:
        """Stores P or dS as (keys, queries)."""
        lane = cute.arch.lane_idx()
        own = target.at(
            self.key + (lane >> 2), self.query * self._config.item_bytes + (lane & 3) * 4
        )
        for i in range(cute.size(words)):
            memory.store(target.tile.moved(own, i % 2 * 8, i // 2 * 16), words[i])

    def accumulate(self, sums: cute.Tensor, source: cute.Tensor | Matrix, queries: Matrix) -> None:
        """Adds P or dS times the queries' rows. A team's warps take turns at 32 columns."""
        if isinstance(source, Matrix):
            left = in_shared(source.tile, source.address + lane_down(source.tile, self.key))
        else:
            left = in_registers(source)
        self._add_values(sums, left, queries)

    def query_gradients(self, ds: Matrix, starts: range) -> list[cute.Tensor]:
        """dS times some groups of 64 columns of K, for each of the warp's bands."""
        sums = [zeros(16 * len(starts)) for _ in range(self.bands)]
        self._add_query_gradients(sums, ds, starts)
        return sums

    def _byte_of(self, column: int) -> int:
        """Where one of the warp's columns of dK or dV lies in a row, from its first one."""
        return self._config.item_bytes * (column // 32 * 32 * self._config.team + column % 32)

    def _add_scores(self, sums: cute.Tensor, left: Operands, tile: SharedTile, own: Int32) -> None:
        add_scores(self._config.dtype, sums, left, tile, own)

    def _add_values(self, sums: cute.Tensor, left: Operands, queries: Matrix) -> None:
        right = queries.address + lane_down(queries.tile, byte=self.member * 64)
        add_values(self._config.dtype, sums, left, queries.tile, right, byte_of=self._byte_of)

    def _add_query_gradients(self, sums: list[cute.Tensor], ds: Matrix, starts: range) -> None:
        """The bands share each load of K."""
        k = self._shared.k
        lefts = [
            ds.address + lane_along(ds.tile, byte=(self.band + i) * 32) for i in range(self.bands)
        ]
        right = k.address + lane_down(k.tile, byte=self.column * 2)
        for key in range(0, self._config.tile_keys, 16):
            rights = [
                memory.load_matrices(k.tile.moved(right, key, 2 * start), 4, transpose=True)
                for start in starts
            ]
            for band_sums, left in zip(sums, lefts, strict=True):
                a = memory.load_matrices(ds.tile.moved(left, key, 0), 4, transpose=True)
                for box, b in enumerate(rights):
                    multiply(self._config.dtype, band_sums, 2 * box, a, b)


class Float32Products(Products):
    """P and dS lie in shared memory as in an operand: each 8 queries have the even first."""

    def _add_scores(self, sums: cute.Tensor, left: Operands, tile: SharedTile, own: Int32) -> None:
        float32_products.add_scores(target_of(self._config), sums, left, tile, own)

    def _add_values(self, sums: cute.Tensor, left: Operands, queries: Matrix) -> None:
        right = queries.address + float32_products.lane_across(queries.tile, self.member * 128)
        float32_products.add_values(
            target_of(self._config), sums, left, queries.tile, right, self._byte_of
        )

    def _add_query_gradients(self, sums: list[cute.Tensor], ds: Matrix, starts: range) -> None:
        k = self._shared.k
        own = k.address + float32_products.lane_across(k.tile, self.column * 4)

        def left(band: Int32) -> Operands:
            start = ds.address + float32_products.lane_across(ds.tile, band * 64, even_first=True)
            in_order = itemgetter(0, 2, 1, 3)
            return lambda step: in_order(float32_products.load_columns(ds.tile, start, 8 * step, 0))

        def right(step: int, column: int) -> list[Int32]:
            return float32_products.load_columns(k.tile, own, 8 * step, 4 * starts[column // 16])

        bands = [(band_sums, left(self.band + i)) for i, band_sums in enumerate(sums)]
        float32_products.add_products(
            target_of(self._config), bands, self._config.tile_keys // 8, right
        )
