"""A warp's mma.sync products. An accumulator is 16 rows, as fragments of 8 columns."""

from functools import reduce
from operator import add, itemgetter

from cutlass import Int32, cute

from aot_build.declaration import Traced

from ...common import float32_products
from ...common.float32_products import Bands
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
from ...hardware.fragments import by_rows, pack_as_operand, zeros
from ...hardware.mma import multiply
from ...hardware.ptx import as_float, select
from ...hardware.shared_memory import SharedTile
from ...hardware.target import target_of
from .config import Config, Matrix, SharedStorage, Stage

SCORES, WEIGHT_GRADIENTS = range(2)  # S and dP


class Products(Traced):
    def __init__(self, config: Config, shared: SharedStorage, warp: Int32) -> None:
        self._config, self._shared = config, shared
        teams = config.tile_keys // 16
        self.member = warp >> (teams.bit_length() - 1)
        self.key = (warp & (teams - 1)) * 16  # the warp's first key in the tile
        self.queries = config.tile_rows // config.scorers  # the warp's columns of S and dP
        self.query = (self.member & (config.scorers - 1)) * self.queries
        # It has dK and dV for the bands of 16 keys that start here, and for its turns of columns.
        groups = teams // config.key_bands
        self.owner, first = warp >> (groups.bit_length() - 1), (warp & (groups - 1)) * 16
        self.owned_keys = [first * config.key_bands + 16 * i for i in range(config.key_bands)]
        # The warp computes these bands of dQ, and 16 columns of every pitch.
        across = config.dq_pitch // 16
        self.bands = config.tile_rows // 16 * across // config.warps
        self.band = (warp >> (across.bit_length() - 1)) * self.bands
        self.column = (warp & (across - 1)) * 16

    def score(self, product: int, stage: Stage) -> cute.Tensor:
        """Returns the warp's keys times its queries: S or dP, transposed."""
        if self._config.divides_sums:
            return self._sum_terms(self._shared.terms[product::2])
        keys, queries = self._factors(stage)[product]
        sums, right = zeros(self.queries), queries.address + lane_along(queries.tile, self.query)
        self._add_scores([(sums, rows_of(keys, self.key))], queries.tile, right)
        return sums

    def share_terms(self, stage: Stage) -> None:
        """Even owners take a run of the columns of S each, and odd ones of dP, for all queries."""
        config, first = self._config, self._shared.terms[0]

        def run_of(even: Matrix, odd: Matrix) -> Matrix:
            run = SharedTile(even.tile.rows, even.tile.row_bytes * 2 // config.owners)
            start = select((self.owner & 1) == 0, even.address, odd.address)
            return Matrix(run, start + (self.owner >> 1) * run.size)

        keys, queries = map(run_of, *self._factors(stage))
        bands = [(zeros(config.tile_rows), rows_of(keys, key)) for key in self.owned_keys]
        self._add_scores(bands, queries.tile, queries.address + lane_along(queries.tile))
        target = Matrix(first.tile, first.address + self.owner * first.tile.size)
        for key, (sums, _) in zip(self.owned_keys, bands, strict=True):
            words = cute.make_rmem_tensor(cute.size(sums), Int32)
            pack_as_operand("float32", by_rows(sums), words)
            store_operand(words, target, key, 0)

    def share(self, words: cute.Tensor, target: Matrix) -> None:
        """Stores P or dS as (keys, queries)."""
        store_operand(words, target, self.key, self.query * self._config.item_bytes)

    def accumulate(
        self, sums: list[cute.Tensor], source: cute.Tensor | Matrix, queries: Matrix
    ) -> None:
        """Adds P or dS times the queries' rows, for each band of the owned keys."""
        if isinstance(source, Matrix):
            lefts = [rows_of(source, key) for key in self.owned_keys]
        else:
            lefts = [in_registers(source)]
        self._add_values(list(zip(sums, lefts, strict=True)), queries)

    def query_gradients(self, ds: Matrix, starts: range) -> list[cute.Tensor]:
        """dS times some pitches of the columns of K, for each of the warp's bands."""
        sums = [zeros(16 * len(starts)) for _ in range(self.bands)]
        self._add_query_gradients(sums, ds, starts)
        return sums

    def _factors(self, stage: Stage) -> list[tuple[Matrix, Matrix]]:
        return [(self._shared.k, stage.q), (self._shared.v, stage.grad_out)]

    def _sum_terms(self, terms: list[Matrix]) -> cute.Tensor:
        sums = zeros(self.queries)
        for step in range(self.queries // 8):
            loaded = [rows_of(matrix, self.key, 4 * self.query)(step) for matrix in terms]
            for i, words in enumerate(zip(*loaded, strict=True), 4 * step):
                by_rows(sums)[i % 2, i // 2] = reduce(add, map(as_float, words))
        return sums

    def _byte_of(self, column: int) -> int:
        """Where one of the warp's columns of dK or dV lies in a row, from its first one."""
        return self._config.item_bytes * (column // 32 * 32 * self._config.owners + column % 32)

    def _add_scores(self, bands: Bands, tile: SharedTile, own: Int32) -> None:
        add_scores(self._config.dtype, *bands[0], tile, own)

    def _add_values(self, bands: Bands, queries: Matrix) -> None:
        right = queries.address + lane_down(queries.tile, byte=self.owner * 64)
        add_values(self._config.dtype, *bands[0], queries.tile, right, byte_of=self._byte_of)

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

    def _add_scores(self, bands: Bands, tile: SharedTile, own: Int32) -> None:
        float32_products.add_scores(target_of(self._config), bands, tile, own)

    def _add_values(self, bands: Bands, queries: Matrix) -> None:
        right = queries.address + float32_products.lane_across(queries.tile, self.owner * 128)
        target = target_of(self._config)
        float32_products.add_values(target, bands, queries.tile, right, self._byte_of, in_two=True)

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
            target_of(self._config), bands, self._config.tile_keys // 8, right, in_two=True
        )


def rows_of(matrix: Matrix, first: Int32, byte: Int32 | int = 0) -> Operands:
    """16 of its rows as A, from that byte on."""
    return in_shared(matrix.tile, matrix.address + lane_down(matrix.tile, first, byte))


def store_operand(words: cute.Tensor, target: Matrix, first: Int32, byte: Int32 | int) -> None:
    """Stores what `rows_of` loads."""
    lane = cute.arch.lane_idx()
    own = target.at(first + (lane >> 2), byte + (lane & 3) * 4)
    for i in range(cute.size(words)):
        memory.store(target.tile.moved(own, i % 2 * 8, i // 2 * 16), words[i])
