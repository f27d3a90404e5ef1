"""A warp's mma.sync products. An accumulator is 16 rows, as fragments of 8 columns."""

from cutlass import Float32, Int32, cute

from aot_build.declaration import Traced

from ...common.products import (
    add_scores,
    add_values,
    in_registers,
    in_shared,
    lane_along,
    lane_down,
)
from ...hardware import memory
from ...hardware.mma import multiply
from .config import COLUMN_WARPS, Config, Matrix, SharedStorage


def zeros(columns: int) -> cute.Tensor:
    sums = cute.make_rmem_tensor(columns // 2, Float32)
    sums.fill(0.0)
    return sums


class Products(Traced):
    def __init__(self, config: Config, shared: SharedStorage, warp: Int32) -> None:
        self._config, self._shared = config, shared
        self.member = warp & (config.team - 1)
        self.key = (warp >> (config.team - 1)) * 16  # the warp's first key in the tile
        self.queries = config.tile_rows // config.team  # the warp's columns of S and dP
        self.query = self.member * self.queries
        # The warp computes these bands of dQ, and 16 columns of every 64.
        self.bands = config.tile_rows // 16 * COLUMN_WARPS // config.warps
        self.band, self.column = (warp >> 2) * self.bands, (warp & 3) * 16

    def score(self, keys: Matrix, queries: Matrix) -> cute.Tensor:
        """Returns the warp's keys times its queries: S or dP, transposed."""
        sums = zeros(self.queries)
        left = in_shared(keys.tile, keys.address + lane_down(keys.tile, self.key))
        right = queries.address + lane_along(queries.tile, self.query)
        add_scores(self._config.dtype, sums, left, queries.tile, right)
        return sums

    def share(self, words: cute.Tensor, target: Matrix) -> None:
        """Stores P or dS as (keys, queries)."""
        lane = cute.arch.lane_idx()
        own = target.at(self.key + (lane >> 2), self.query * 2 + (lane & 3) * 4)
        for i in range(cute.size(words)):
            memory.store(target.tile.moved(own, i % 2 * 8, i // 2 * 16), words[i])

    def accumulate(self, sums: cute.Tensor, source: cute.Tensor | Matrix, queries: Matrix) -> None:
        """Adds P or dS times the queries' rows. A team's warps take turns at 32 columns."""
        if isinstance(source, Matrix):
            left = in_shared(source.tile, source.address + lane_down(source.tile, self.key))
        else:
            left = in_registers(source)
        right = queries.address + lane_down(queries.tile, byte=self.member * 64)

        def byte_of(column: int) -> int:
            return 2 * (column // 32 * 32 * self._config.team + column % 32)

        add_values(self._config.dtype, sums, left, queries.tile, right, byte_of=byte_of)

    def query_gradients(self, ds: Matrix) -> list[cute.Tensor]:
        """dS times K, for each of the warp's bands. They share each load of K."""
        k = self._shared.k
        sums = [zeros(16 * k.tile.boxes) for _ in range(self.bands)]
        lefts = [
            ds.address + lane_along(ds.tile, byte=(self.band + i) * 32) for i in range(self.bands)
        ]
        right = k.address + lane_down(k.tile, byte=self.column * 2)
        for key in range(0, self._config.tile_keys, 16):
            rights = [
                memory.load_matrices(k.tile.moved(right, key, box * k.tile.span), 4, transpose=True)
                for box in range(k.tile.boxes)
            ]
            for band_sums, left in zip(sums, lefts, strict=True):
                a = memory.load_matrices(ds.tile.moved(left, key, 0), 4, transpose=True)
                for box, b in enumerate(rights):
                    multiply(self._config.dtype, band_sums, 2 * box, a, b)
        return sums
