"""The blocks of keys that a tile takes, from the last back. Every warp finds the same ones.

Blocks start on multiples of `tile_keys`, so a row's bits do not depend on its neighbours.
"""

from cutlass import Int32, cute, range_constexpr

from aot_build.declaration import Parameters, Traced

from ...common.mask import Span
from ...common.patterns import hull, is_block_kept, touched_blocks
from ...common.split_table import blocks_of_split
from ...hardware import ptx
from ...hardware.ptx import select
from ...hardware.warp import any_bits
from .config import Config, SharedStorage
from .tile import Row, read_row, read_tile

NO_BLOCK = -(2**20)  # in place of a block's first key; none of its keys is wanted
_LEAST_MASK_BLOCK = 64


class Walk(Traced):
    """It looks at a window of 32 blocks at a time, and keeps those still to take as bits."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage) -> None:
        self._config, self._p, self._shared = config, p, shared
        tile, size, shift = read_tile(shared), config.tile_keys, config.tile_keys.bit_length() - 1
        seen = hull([row.keys for row in self._lane_rows()])
        first = seen.first & -size
        blocks = ptx.maximum(seen.end - first + (size - 1), 0) >> shift
        own = blocks_of_split(blocks, tile.split, tile.splits)
        # The keys to load. Others may hold NaN, or lie in no page.
        self.wanted = seen.within(Span(first + own.first * size, first + own.end * size))
        self._window, self._bits = (cute.make_rmem_tensor(1, Int32) for _ in range(2))
        self._window[0], self._bits[0] = (first + own.end * size + 63) & -64, Int32(0)

    @cute.jit
    def take(self) -> Int32:
        """Returns the first key of the next block, or NO_BLOCK."""
        p, size = self._p, self._config.tile_keys
        while (self._bits[0] == 0) & (self._window[0] > self.wanted.first):
            self._window[0] -= 32 * size
            self._bits[0] = touched_blocks(self.wanted, self._window[0], size)
            if (p.key_ranges != 0) | (p.block_mask != 0):
                self._bits[0] &= self._visible_blocks(self._window[0])
        bits = self._bits[0]
        bit = ptx.floor_log2(bits | 1)
        self._bits[0] = bits & ~(Int32(1) << bit)
        return select(bits != 0, self._window[0] + bit * size, NO_BLOCK)

    @cute.jit
    def _visible_blocks(self, window: Int32) -> Int32:
        """The bits of the window's blocks in which some row sees a key."""
        p, size, rows = self._p, self._config.tile_keys, self._lane_rows()
        batch, visible = read_tile(self._shared).batch, Int32(0)
        for i in range_constexpr(len(rows)):
            row = rows[i]
            touched = touched_blocks(row.keys, window, size)
            for key in range(window, window + 32 * size, _LEAST_MASK_BLOCK):
                bits = touched & touched_blocks(Span(key, key + _LEAST_MASK_BLOCK), window, size)
                is_kept = is_block_kept(p, batch, row.head, row.token, key, bits != 0)
                visible |= select(is_kept, bits, 0)
        return any_bits(visible)

    def _lane_rows(self) -> list[Row]:
        starts = range(0, self._config.tile_rows, 32)
        return [read_row(self._shared, first + cute.arch.lane_idx()) for first in starts]
