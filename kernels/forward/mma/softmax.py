"""From a block's products to its weights: the modifiers, the masks, the softmax and dropout."""

from cutlass import Boolean, Float32, Int32, const_expr, cute

from aot_build.declaration import Parameters, Traced

from ...common.arrays import address_in
from ...common.dropout import DropoutRow
from ...common.mask import Span, keep_columns
from ...common.patterns import hull, is_block_kept, overlap
from ...common.scores import Place, Scales, ScoreModifiers, read_slope, scale_exactly
from ...common.softmax import SIXTEEN_BIT_WEIGHTS, Softmax
from ...hardware import memory, ptx
from ...hardware.formats import unpack_pair
from ...hardware.fragments import (
    THREAD_ROWS,
    by_rows,
    column_offset,
    first_column,
    row_length,
    scale_rows,
    zeros,
)
from ...hardware.ptx import as_float, select
from .config import Config, SharedStorage
from .tile import Row, read_row, read_tile


class BlockSoftmax(Softmax):
    """Adds up a block's weights before they join the total, as the float32 products do.

    One at a time, the small weights of a long row would lose bits that a float32 result shows.
    """

    def __init__(self) -> None:
        super().__init__(SIXTEEN_BIT_WEIGHTS)
        self._earlier = zeros(4)
        nothing = zeros(8)
        nothing.fill(-Float32.inf)
        self.begin(by_rows(nothing), Float32(1.0))

    @cute.jit
    def take(self, rows: cute.Tensor, output: cute.Tensor) -> None:
        """Turns scores in natural units into weights, and rescales the output if it must."""
        self._total.fill(0.0)
        if self.advance(rows, Float32(1.0)):
            scale_rows(by_rows(output), self.rescale)
            self._earlier.store(self._earlier.load() * self.rescale.load())
        self._earlier.store(self._earlier.load() + self._total.load())

    def finish(self, row: int, scale: Float32) -> tuple[Float32, Float32]:
        self._total[row] = self._earlier[row]
        return super().finish(row, scale)


class WarpRows(Traced):
    """A warp's 16 rows, from row `first` of the tile on."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, first: Int32) -> None:
        self.config, self.p, self.shared, self._first = config, p, shared, first
        keys = read_row(shared, first + (cute.arch.lane_idx() & 15)).keys
        self._seen, self._unmasked = hull([keys]), overlap(keys)
        self.softmax = BlockSoftmax()

    def own(self, r: int) -> Row:
        return read_row(self.shared, self._first + (cute.arch.lane_idx() >> 2) + 8 * r)

    def see_any(self, key: Int32) -> Boolean:
        """Whether some row may see a key of the block."""
        return (key < self._seen.end) & (key + self.config.tile_keys > self._seen.first)

    @cute.jit
    def weigh(self, scores: cute.Tensor, key: Int32, output: cute.Tensor) -> None:
        p, rows = self.p, by_rows(scores)
        _Modifiers(self, key).apply(rows, (read_tile(self.shared).scale,))
        if ~self._unmasked.holds(key, self.config.tile_keys) | (p.block_mask != 0):
            self._mask(rows, key)
        self.softmax.take(rows, output)
        if p.drop_threshold != 0:
            self._drop(rows, key)

    def _mask(self, rows: cute.Tensor, key: Int32) -> None:
        for r in THREAD_ROWS:
            row, batch = self.own(r), read_tile(self.shared).batch
            sees_any = ptx.maximum(key, row.first_key) < row.key_end
            is_kept = is_block_kept(self.p, batch, row.head, row.token, key, sees_any)
            keep_columns(
                rows, r, Span(row.first_key, select(is_kept, row.key_end, 0)).shifted(-key)
            )

    def _drop(self, rows: cute.Tensor, key: Int32) -> None:
        for r in THREAD_ROWS:
            row = self.own(r)
            DropoutRow.of(row.token).in_stream(row.stream).drop(self.p, key, rows, r)


class _Modifiers(ScoreModifiers):
    """Modifies the block that starts at `key`. It reads the bias straight from global memory."""

    def __init__(self, warp: WarpRows, key: Int32) -> None:
        super().__init__(warp.p, warp.config.is_float32)
        self._warp, self._key = warp, key

    def place(self, r: int) -> Place:
        row, tile = self._warp.own(r), read_tile(self._warp.shared)
        return Place(tile.batch, row.head, row.token + tile.offset, self._key + first_column())

    def slope(self, r: int) -> Float32:
        return read_slope(self.p, self.place(r), self._warp.own(r).is_written != 0)

    @cute.jit
    def add_bias(self, rows: cute.Tensor, scales: Scales) -> None:
        scale_exactly(rows, scales[0])
        if self.p.bias_bytes == 4:
            self._add_bias(rows, 4)
        elif self.p.bias_bytes == 1:
            self._add_bias(rows, 1)
        elif const_expr(not self._warp.config.is_float32):
            if self.p.bias_bytes == 2:
                self._add_bias(rows, 2)

    def _add_bias(self, rows: cute.Tensor, size: int) -> None:
        p, dtype = self.p, self._warp.config.dtype
        for r in THREAD_ROWS:
            row, (batch, head, _, key) = self._warp.own(r), self.place(r)
            address = address_in(p, "bias", size, batch=batch, head=head, row=row.token, key=key)
            for i in range(row_length(rows)):
                word = memory.load_bytes(address, size, key + column_offset(i) < row.key_end)[0]
                # As products, the offsets would be kept in registers from block to block.
                address = ptx.opaque_sum(address, p.bias_key_stride * (size * (1, 7)[i % 2]))
                if size == 1:
                    rows[r, i] = select(word != 0, rows[r, i], -Float32.inf)
                else:
                    rows[r, i] += as_float(word) if size == 4 else unpack_pair(dtype, word)[0]
