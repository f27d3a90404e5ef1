"""From scores to weights P, and from dP to dS, for a warp's 16 keys and some of a step's queries.

Both schedules hold these transposed: a thread's two rows are keys, and its columns are queries.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, const_expr, cute

from aot_build.declaration import Parameters, Traced

from ..common.dropout import DropoutRow
from ..common.mask import UNBOUNDED, Mask, Span, keep_columns
from ..common.softmax import LOG2_E
from ..hardware import memory, ptx
from ..hardware.formats import ELEMENT_BYTES
from ..hardware.fragments import THREAD_ROWS, by_rows, pack_as_operand, row_length
from ..hardware.ptx import select
from ..hardware.warp import uniform
from . import modifiers, patterns, workspace
from .modifiers import Corner
from .tile import Sizes, Step, Tile, read_tile


class Constants(NamedTuple):
    """What a warp keeps in registers for a whole tile."""

    record: Int32  # the tile's, in shared memory
    multiplier: Float32
    value_scale: Float32
    # A step whose row lies from the first of these to the last needs no mask or modifier.
    first_plain: Int32
    last_plain: Int32
    dropout: DropoutRow  # the thread's first

    def is_clear(self, step: Step) -> Boolean:
        return (step.row >= self.first_plain) & (step.row <= self.last_plain)


class Softmax(Traced):
    """`key` and `column` are the warp's first, within the tile.

    The methods' `statistics` is the address of a step's row statistics in shared memory. The
    statistics of the first `held` columns are loaded ahead of their use, by `begin_step`.
    """

    def __init__(
        self, sizes: Sizes, p: Parameters, key: Int32, column: Int32, columns: int, held: int = 0
    ) -> None:
        self._sizes, self._p = sizes, p
        self._key, self._column, self._columns = key, column, columns
        words = columns * ELEMENT_BYTES[sizes.dtype] // 8
        self.weights = cute.make_rmem_tensor(words, Int32)  # P, as an A operand
        self.gradients = cute.make_rmem_tensor(words, Int32)  # dS, likewise
        self._held_bands = held // workspace.ROWS
        # EXPONENT, and then DELTA in its place. The last word is IS_HUGE.
        self._held = cute.make_rmem_tensor(4 * self._held_bands + 1, Float32)

    def begin(self, record: Int32) -> Constants:
        p, tile = self._p, read_tile(record)
        key = tile.number * self._sizes.tile_keys + self._key
        # The rows past the sequence's end need no mask: their statistics give weights of 0.
        clear = Mask.of(p).queries_of_all(key, key + 15, tile.offset, UNBOUNDED)
        is_plain = self._key + 16 <= tile.keys
        if self._sizes.modifiers:
            is_plain &= ~modifiers.are_given(p)
        last = select(is_plain, clear.end - self._columns - self._column, -1)
        first = clear.first - self._column
        dropout = DropoutRow.of(key + (cute.arch.lane_idx() >> 2), is_transposed=True)
        return Constants(
            record, tile.scale * LOG2_E, tile.value_scale, uniform(first), uniform(last), dropout
        )

    def begin_step(self, statistics: Int32) -> None:
        """Starts the loads that `is_plain` and `exponentiate` need first."""
        band = cute.arch.lane_idx() & (self._columns // workspace.ROWS - 1)
        flag = self._own(statistics) + band * workspace.STATISTICS_BYTES + workspace.IS_HUGE
        self._held[4 * self._held_bands] = memory.load(flag, Float32)
        self._hold(statistics, workspace.EXPONENT)

    def is_plain(self, constants: Constants, step: Step) -> Boolean:
        return Boolean(cute.arch.vote_all_sync(constants.is_clear(step) & self._has_no_huge_row()))

    @cute.jit
    def exponentiate(
        self,
        constants: Constants,
        step: Step,
        statistics: Int32,
        is_plain: Boolean,
        scores: cute.Tensor,
    ) -> None:
        """Leaves P in `scores`.

        Modifiers need more registers, so with them it leaves P rounded in `weights`, and in
        `gradients` its product with the softcap's derivative.
        """
        if const_expr(self._sizes.modifiers):
            self.gradients.fill(0)  # or the last step's would stay in registers until here
        rows = by_rows(scores)
        if is_plain:
            self._multiply_add(rows, constants.multiplier, statistics, workspace.EXPONENT)
            self._raise(statistics, rows)
        else:
            self._find_exponents(constants, step, statistics, rows)
            self._mask(read_tile(constants.record), step, rows)
            self._raise(statistics, rows)
        if const_expr(self._sizes.has_extras):
            if cute.arch.vote_any_sync(step.is_partial != 0):
                self._hide(read_tile(constants.record), step, rows)
        if const_expr(self._sizes.modifiers):
            self._pack(scores, self.weights)
            if self._p.softcap != 0.0:
                dtype = modifiers.derivative_dtype(self._sizes.dtype)
                modifiers.multiply_by_operand(dtype, scores, self.gradients)
                self._pack(scores, self.gradients)
            else:
                self.gradients.store(self.weights.load())

    def round_weights(self, scores: cute.Tensor) -> None:
        """With extras, that is part of `exponentiate` or of `differentiate`."""
        if not self._sizes.has_extras:
            self._pack(scores, self.weights)

    @cute.jit
    def drop_weights(self, constants: Constants, step: Step) -> None:
        """Makes `weights` ready for dV. It follows `differentiate`, which needs them whole.

        Without modifiers, `differentiate` has already dropped them from `scores`.
        """
        if const_expr(self._sizes.modifiers):
            if self._p.drop_threshold != 0:
                self._drop_rounded(constants, step)

    @cute.jit
    def differentiate(
        self,
        constants: Constants,
        step: Step,
        statistics: Int32,
        scores: cute.Tensor | None,
        products: cute.Tensor,
    ) -> None:
        """Fills `gradients` from dP. Without `scores`, it takes P from `weights`."""
        p, rows = self._p, by_rows(products)
        if const_expr(self._sizes.modifiers):
            if p.drop_threshold != 0:
                self._drop(constants, step, rows)
            self._multiply_add(rows, constants.value_scale, statistics, workspace.DELTA)
            if p.dbias_accum != 0:
                corner = self._corner(read_tile(constants.record), step)
                modifiers.add_bias_gradient(self._sizes.dtype, p, corner, self.weights, rows)
            modifiers.multiply_by_operand(self._sizes.dtype, products, self.gradients)
            self._pack(products, self.gradients)
        elif const_expr(not self._sizes.has_extras):
            self._differentiate_plainly(constants, statistics, scores, products)
        elif p.drop_threshold == 0:
            # Each branch rounds its own results. At head dim 64, they would spill where both meet.
            self._differentiate_plainly(constants, statistics, scores, products)
            self._pack(scores, self.weights)
        else:
            self._differentiate_and_drop(constants, step, statistics, by_rows(scores), rows)
            self._pack(products, self.gradients)
            self._pack(scores, self.weights)

    def _differentiate_plainly(
        self,
        constants: Constants,
        statistics: Int32,
        scores: cute.Tensor | None,
        products: cute.Tensor,
    ) -> None:
        self._multiply_add(by_rows(products), constants.value_scale, statistics, workspace.DELTA)
        if scores is None:
            modifiers.multiply_by_operand(self._sizes.dtype, products, self.weights)
        else:
            products.store(products.load() * scores.load())
        self._pack(products, self.gradients)

    def _differentiate_and_drop(
        self,
        constants: Constants,
        step: Step,
        statistics: Int32,
        weights: cute.Tensor,
        products: cute.Tensor,
    ) -> None:
        """dS is P * delta + (what is kept of P) * dP, so one selection serves both dS and dV."""
        kept = self._kept(constants, step)
        for i, delta in enumerate(self._vector(statistics, workspace.DELTA)):
            for r in THREAD_ROWS:
                share = weights[r, i] * delta
                weights[r, i] = select(next(kept[r]), weights[r, i], Float32(0.0))
                product = products[r, i] * constants.value_scale
                products[r, i] = ptx.fma(weights[r, i], product, share)

    def _drop(self, constants: Constants, step: Step, rows: cute.Tensor) -> None:
        for r, kept in enumerate(self._kept(constants, step)):
            for i, is_kept in enumerate(kept):
                rows[r, i] = select(is_kept, rows[r, i], Float32(0.0))

    def _drop_rounded(self, constants: Constants, step: Step) -> None:
        for r, kept in enumerate(self._kept(constants, step)):
            for i, is_kept in enumerate(kept):
                index, others = i // 2 * 2 + r, 0xFFFF if i % 2 else -0x10000
                if self._sizes.dtype == "float32":
                    index, others = 2 * i + r, 0
                word = self.weights[index]
                self.weights[index] = select(is_kept, word, word & others)

    def _kept(self, constants: Constants, step: Step) -> list[Iterator[Boolean]]:
        """For each of the thread's rows, whether dropout keeps each weight."""
        first = constants.dropout.in_stream(step.stream)
        return [
            row.kept(self._p, step.row + self._column, self._columns // 4, is_transposed=True)
            for row in (first, first.eight_keys_on())
        ]

    def _hide(self, tile: Tile, step: Step, rows: cute.Tensor) -> None:
        first_key = tile.number * self._sizes.tile_keys
        keys = Span(first_key + self._key, first_key + tile.keys)
        head, row = tile.first_head + step.member, step.row + self._column
        patterns.hide(self._p, tile, head, row, keys, rows)

    def _has_no_huge_row(self) -> Boolean:
        return ptx.as_word(self._held[4 * self._held_bands]) == 0

    @cute.jit
    def _find_exponents(
        self, constants: Constants, step: Step, statistics: Int32, rows: cute.Tensor
    ) -> None:
        """For a step that is not plain. It masks nothing."""
        if const_expr(self._sizes.modifiers):
            if modifiers.are_given(self._p):
                self._modify(read_tile(constants.record), step, statistics, rows)
            else:
                self._find_unmodified_exponents(constants, statistics, rows)
        else:
            self._find_unmodified_exponents(constants, statistics, rows)

    @cute.jit
    def _find_unmodified_exponents(
        self, constants: Constants, statistics: Int32, rows: cute.Tensor
    ) -> None:
        if cute.arch.vote_all_sync(self._has_no_huge_row()):
            self._multiply_add(rows, constants.multiplier, statistics, workspace.EXPONENT)
        else:
            self._find_exponents_beside_huge_rows(constants, statistics, rows)

    def _find_exponents_beside_huge_rows(
        self, constants: Constants, statistics: Int32, rows: cute.Tensor
    ) -> None:
        """Only queries with a huge LSE take the exact path, so the others keep their bits."""
        scale, own = read_tile(constants.record).scale, self._own_columns(statistics)
        for i in range(row_length(rows)):
            place = own + i // 4 * workspace.STATISTICS_BYTES + i % 4 * 4
            shift, offset = (
                memory.load(place + at, Float32) for at in (workspace.SHIFT, workspace.EXPONENT)
            )
            for r in THREAD_ROWS:
                exact = bounded_exponent(ptx.unfused_product(rows[r, i], scale) + shift)
                fused = ptx.fma(rows[r, i], constants.multiplier, offset)
                rows[r, i] = select(ptx.absolute(shift) > workspace.HUGE_LSE, exact, fused)

    def _modify(self, tile: Tile, step: Step, statistics: Int32, rows: cute.Tensor) -> None:
        """Rounds the scores in natural units, as the forward pass did, so that huge ones cancel."""
        corner = self._corner(tile, step)
        hook = modifiers.Modifiers(self._sizes.dtype, self._p, corner, self.gradients)
        hook.apply(rows, (tile.scale,))
        self._multiply_add(rows, Float32(1.0), statistics, workspace.SHIFT)
        for i in range(row_length(rows)):
            for r in THREAD_ROWS:
                rows[r, i] = bounded_exponent(rows[r, i])

    def _mask(self, tile: Tile, step: Step, rows: cute.Tensor) -> None:
        corner = self._corner(tile, step)
        for r in THREAD_ROWS:
            length = select(corner.keys > 8 * r, corner.row + corner.queries, 0)
            queries = Mask.of(self._p).queries_of(corner.key + 8 * r, corner.offset, length)
            keep_columns(rows, r, queries.shifted(-corner.row))

    def _raise(self, statistics: Int32, rows: cute.Tensor) -> None:
        self._hold(statistics, workspace.DELTA)
        rows.store(cute.math.exp2(rows.load(), fastmath=True))

    def _corner(self, tile: Tile, step: Step) -> Corner:
        key, row = self._key + (cute.arch.lane_idx() >> 2), step.row + self._column
        return Corner(
            batch=tile.batch,
            head=tile.first_head + step.member,
            row=row,
            key=tile.number * self._sizes.tile_keys + key,
            queries=tile.query_length - row,
            keys=tile.keys - key,
            offset=tile.offset,
        )

    def _multiply_add(
        self, rows: cute.Tensor, factor: Float32, statistics: Int32, vector: int
    ) -> None:
        """The addend is each query's entry in one of the statistics' vectors."""
        for i, addend in enumerate(self._vector(statistics, vector)):
            for r in THREAD_ROWS:
                rows[r, i] = ptx.fma(rows[r, i], factor, addend)

    def _vector(self, statistics: Int32, vector: int) -> Iterator[Float32]:
        """Yields the entry of each of the thread's columns."""
        for band in range(self._columns // workspace.ROWS):
            if band < self._held_bands and vector != workspace.SHIFT:
                yield from (self._held[4 * band + i] for i in range(4))
            else:
                yield from self._load(statistics, vector, band)

    def _hold(self, statistics: Int32, vector: int) -> None:
        for band in range(self._held_bands):
            for i, value in enumerate(self._load(statistics, vector, band), 4 * band):
                self._held[i] = value

    def _load(self, statistics: Int32, vector: int, band: int) -> list[Float32]:
        own = self._own_columns(statistics) + vector
        return memory.load_vector(own + band * workspace.STATISTICS_BYTES, Float32, 4)

    def _own(self, statistics: Int32) -> Int32:
        return statistics + self._column * (workspace.STATISTICS_BYTES // workspace.ROWS)

    def _own_columns(self, statistics: Int32) -> Int32:
        return self._own(statistics) + (cute.arch.lane_idx() & 3) * 16

    def _pack(self, values: cute.Tensor, words: cute.Tensor) -> None:
        pack_as_operand(self._sizes.dtype, by_rows(values), words)


def bounded_exponent(log_weight: Float32) -> Float32:
    """Returns the exponent in base 2. No weight may pass 1, whatever the rounding."""
    return ptx.at_most(log_weight * LOG2_E, 0.0)
