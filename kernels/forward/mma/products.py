"""A warp's two matrix products, for its 16 rows and its own boxes of the columns.

Boxes past the call's head dims are skipped, so a head that is narrower than the variant costs less.
"""

from functools import reduce
from operator import add

from cutlass import Boolean, Float32, Int32, Int64, cute, range_constexpr

from aot_build.declaration import Parameters, Traced

from ...common import float32_products
from ...common.products import add_scores, add_values, in_registers, lane_along, lane_down
from ...hardware import memory, wgmma
from ...hardware.formats import ELEMENT_TYPES
from ...hardware.fragments import by_rows, columns_of, pack_as_operand, transpose_across_row, zeros
from ...hardware.shared_memory import SharedTile
from ...hardware.target import target_of
from .config import BOX_BYTES, Config, SharedStorage

_BOX_STEPS = BOX_BYTES // 32


class Products(Traced):
    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self._config, self._p, self._shared, self._warp = config, p, shared, warp
        self.member = warp & (config.team - 1)
        self._box = SharedTile(config.tile_keys, BOX_BYTES)
        self.boxes = config.tile.boxes // config.team
        self.box_columns = BOX_BYTES // config.item_bytes
        self._queries = cute.make_rmem_tensor(4 * _BOX_STEPS * self.boxes, Int32)
        self.output = zeros(self.box_columns * self.boxes)

    def column_of(self, box: int) -> Int32:
        """Where one of the warp's boxes starts."""
        return (box * self._config.team + self.member) * self.box_columns

    def output_of(self, box: int) -> cute.Tensor:
        return columns_of(self.output, box * self.box_columns, self.box_columns)

    def load_queries(self, r: int, address: Int64, exists: Boolean) -> None:
        """Loads one of the thread's two rows."""
        size, own = self._config.item_bytes, (cute.arch.lane_idx() & 3) * memory.VECTOR_BYTES
        starts = [
            self.column_of(box) * size + own + i for box in range(self.boxes) for i in (0, 64)
        ]
        vectors = [
            memory.load_bytes(address + Int64(byte), 16, exists & (byte < self._p.key_width * size))
            for byte in starts
        ]
        words = [word for vector in vectors for word in transpose_across_row(vector)]
        for i, word in enumerate(words):
            self._queries[2 * i + r] = word

    @cute.jit
    def score(self, scores: cute.Tensor, slot: Int32) -> None:
        """Adds the warp's terms to `scores`."""
        for box in range_constexpr(self.boxes):
            if self.column_of(box) < self._p.key_width:
                self._score_box(scores, box, self._address_of(slot, box))

    def share(self, scores: cute.Tensor) -> None:
        """Leaves the warp's terms for its team."""
        if self._config.team > 1:
            for first in range(0, cute.size(scores), 4):
                memory.store(self._terms(self._warp, first), *(scores[first + i] for i in range(4)))

    def sum_over_team(self, scores: cute.Tensor) -> None:
        """All members get the same bits: two terms commute, and four are added in one order."""
        team = self._config.team
        if team == 1:
            return
        others = [self._warp ^ 1] if team == 2 else [self._warp & -team | i for i in range(team)]
        for first in range(0, cute.size(scores), 4):
            terms = [memory.load_vector(self._terms(warp, first), Float32, 4) for warp in others]
            if team == 2:
                terms.append([scores[first + i] for i in range(4)])
            for i in range(4):
                scores[first + i] = reduce(add, (term[i] for term in terms))

    @cute.jit
    def accumulate(self, weights: cute.Tensor, slot: Int32) -> None:
        operand = self._as_operand(weights)
        for box in range_constexpr(self.boxes):
            if self.column_of(box) < self._p.value_width:
                self._accumulate_box(operand, box, self._address_of(slot, box))

    def _address_of(self, slot: Int32, box: int) -> Int32:
        return slot + (box * self._config.team + self.member) * self._box.size

    def _score_box(self, scores: cute.Tensor, box: int, address: Int32) -> None:
        queries, own = (
            in_registers(self._queries, _BOX_STEPS * box),
            address + lane_along(self._box),
        )
        if self._config.is_float32:
            float32_products.add_scores(
                target_of(self._config), [(scores, queries)], self._box, own
            )
        else:
            add_scores(self._config.dtype, scores, queries, self._box, own)

    def _as_operand(self, weights: cute.Tensor) -> cute.Tensor:
        words = cute.make_rmem_tensor(cute.size(weights) * self._config.item_bytes // 4, Int32)
        pack_as_operand(self._config.dtype, by_rows(weights), words)
        return words

    def _accumulate_box(self, words: cute.Tensor, box: int, address: Int32) -> None:
        sums, weights, tile = self.output_of(box), in_registers(words), self._box
        if self._config.is_float32:
            own = address + float32_products.lane_across(tile)
            float32_products.add_values(target_of(self._config), [(sums, weights)], tile, own)
        else:
            add_values(self._config.dtype, sums, weights, tile, address + lane_down(tile))

    def _terms(self, warp: Int32, element: int) -> Int32:
        own = self._shared.terms + warp * self._shared.term_bytes + cute.arch.lane_idx() * 16
        return own + element * 128


class WarpgroupProducts(Products):
    """`score` and `accumulate` only issue their products, for all the rows of the tile."""

    def _score_box(self, scores: cute.Tensor, box: int, address: Int32) -> None:
        words = 4 * _BOX_STEPS
        queries = cute.make_tensor(self._queries.iterator + words * box, cute.make_layout(words))
        self._start(scores, queries, address, transposed=False)

    def _accumulate_box(self, words: cute.Tensor, box: int, address: Int32) -> None:
        self._start(self.output_of(box), words, address, transposed=True)

    def _start(self, sums: cute.Tensor, a: cute.Tensor, b: Int32, *, transposed: bool) -> None:
        element, columns = ELEMENT_TYPES[self._config.dtype], 2 * cute.size(sums)
        product = wgmma.Product(element, columns, a_in_registers=True, transposed=transposed)
        product.result = cute.make_tensor(sums.iterator, product.result.layout)
        right = product.shared_b(b, self._box, 1)[None, 0, None, 0]
        product.start(product.register_a(a), right, accumulate=True)
        wgmma.commit()
