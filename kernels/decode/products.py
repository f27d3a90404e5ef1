"""A warp's two matrix products, for 16 query rows and one block of keys.

An FP8 cache is widened in registers to float16, whatever the query's dtype (common/narrowing.py).
"""

from cutlass import Boolean, Float32, Int32, Int64, cute

from aot_build.declaration import Traced

from ..common.narrowing import narrow_row
from ..common.products import Widen, add_scores, add_values, in_registers, lane_along, lane_down
from ..hardware import memory, ptx
from ..hardware.formats import widen_fp8, widen_fp8_by_bits
from ..hardware.fragments import by_rows, pack_as_operand
from ..hardware.shared_memory import SharedTile
from ..hardware.target import target_of
from .config import Config

_IN_ORDER, _EVEN_FIRST = (0, 1, 2, 3), (0, 2, 1, 3)


class Products(Traced):
    """The warp has the columns from `first_column` on, of Q, K and V alike."""

    def __init__(self, config: Config, first_column: Int32) -> None:
        self._config, self._first_column = config, first_column
        self._tile = SharedTile(config.block_keys, config.warp_columns * config.cache_item_bytes)
        self._start = first_column * (config.block_keys * config.cache_item_bytes)  # in a block
        self._dtype = "float16" if config.fp8_cache else config.dtype
        self._queries = cute.make_rmem_tensor(config.warp_columns // 4, Int32)
        self.scores = cute.make_rmem_tensor(config.block_keys // 2, Float32)
        self.output = cute.make_rmem_tensor(config.warp_columns // 2, Float32)
        # What takes a widened cache element to its stored value.
        self._widens_by_bits = config.fp8_cache and not target_of(config).has_fp8_conversions
        self.cache_factor = 256.0 if self._widens_by_bits else 1.0

    def has_column(self, column: int) -> Boolean | None:
        """None if every warp has."""
        first = column - column % self._config.warp_columns
        return None if self._config.team == 1 else self._first_column == first

    def load_queries(self, row: int, address: Int64, exists: Boolean, width: Int32) -> Float32:
        """Loads one of the thread's rows. Returns the factor that undoes any scaling of it or K."""
        config, quarter = self._config, cute.arch.lane_idx() & 3
        size = 8 if config.fp8_cache else 4  # as many columns as a word of K holds
        address += Int64(quarter * size + 2 * self._first_column)
        width -= self._first_column
        words = []
        for column in range(0, config.warp_columns, 2 * size):
            words += memory.load_bytes(address + 2 * column, size, exists & (column < width))
        factor = Float32(self.cache_factor)
        if self._dtype != config.dtype:
            words, inverse = narrow_row(words)
            factor *= inverse
        for i, word in enumerate(words):
            self._queries[2 * i + row] = word
        return factor

    def score(self, slot: Int32) -> None:
        tile, queries = self._tile, in_registers(self._queries)
        self.scores.fill(0.0)
        own, widen = slot + self._start + lane_along(tile), self._widener(_IN_ORDER)
        add_scores(self._dtype, self.scores, queries, tile, own, widen=widen)

    def add_partner(self, own: Int32, other: Int32, barrier: Int32) -> None:
        """Exchanges scores with the team's other warp, through those buffers. Both get the sum."""
        scores, lane = self.scores, cute.arch.lane_idx()
        places = [(i, lane * 16 + i * 128) for i in range(0, cute.size(scores), 4)]
        for i, byte in places:
            memory.store(own + byte, *(scores[i + j] for j in range(4)))
        cute.arch.barrier(barrier_id=barrier, number_of_threads=64)
        for i, byte in places:
            for j, part in enumerate(memory.load_vector(other + byte, Float32, 4)):
                scores[i + j] = ptx.unfused_sum(scores[i + j], part)

    def accumulate(self, slot: Int32) -> None:
        """Adds the scores, which are weights by now, times V to the output."""
        tile, weights = self._tile, cute.make_rmem_tensor(self._tile.rows // 4, Int32)
        pack_as_operand(self._dtype, by_rows(self.scores), weights)
        own = slot + self._config.tile.size + self._start + lane_down(tile)
        widen = self._widener(_EVEN_FIRST)
        add_values(self._dtype, self.output, in_registers(weights), tile, own, widen=widen)

    def output_runs(self, row: int) -> list[list[Float32]]:
        """The thread's runs of adjacent columns. Those of a row's four lanes take turns."""
        values = by_rows(self.output)
        order = _EVEN_FIRST if self._config.fp8_cache else (0, 1)
        starts = range(0, self._config.warp_columns // 4, len(order))
        return [[values[row, start + i] for i in order] for start in starts]

    def _widener(self, order: tuple[int, int, int, int]) -> Widen | None:
        return (lambda word: self._widen(word, order)) if self._config.fp8_cache else None

    def _widen(self, word: Int32, order: tuple[int, int, int, int]) -> list[Int32]:
        """Four FP8 values, taken in that order, as two float16 pairs."""
        if self._widens_by_bits:
            return [widen_fp8_by_bits(word, *order[:2]), widen_fp8_by_bits(word, *order[2:])]
        if order != _IN_ORDER:
            word = ptx.permute_bytes(word, word, sum(byte << 4 * i for i, byte in enumerate(order)))
        return widen_fp8("float16", word)
