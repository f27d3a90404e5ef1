"""How a consumer steps through a tile's blocks of keys, from the last back.

A walk stands on a block by a mark: one word, from which it knows the block's first key, whether it
needs a mask, and whether it is the last to take.
"""

from cutlass import Boolean, Int32, cute

from aot_build.declaration import Parameters, Traced

from ...common.mask import KeyBlocks, Mask, Span
from ...hardware.fragments import THREAD_ROWS
from ...hardware.warp import uniform
from . import block_list
from .config import Config, SharedStorage
from .rows import Rows
from .tile import Tile, read_tile


class RunWalk(Traced):
    """Takes every block of one run of keys. Its mark is the key."""

    def __init__(self, config: Config, p: Parameters, rows: Rows, tile: Tile) -> None:
        self._p, self._rows = p, rows
        first, last = tile.position + rows.first_token, tile.position + rows.last_token
        clear_first, clear_end = Mask.of(p).keys_of_all(first, last, tile.key_end)
        # This warp needs no mask on a block that starts from the first of these to the last.
        self._clear_last = uniform(clear_end) - config.tile_keys
        self._blocks = KeyBlocks(uniform(tile.first_key), config.tile_keys)
        self._clear_first = uniform(clear_first)

    def start(self, blocks: Int32, iteration: Int32) -> Int32:
        return self._blocks.key(blocks - 1)

    def advance(self, mark: Int32, iteration: Int32) -> Int32:
        return self._blocks.before(mark)

    def goes_on(self, mark: Int32) -> Boolean:
        return self._blocks.has_before(mark)

    def is_last(self, mark: Int32) -> Boolean:
        return mark == self._blocks.first_key

    def key(self, mark: Int32) -> Int32:
        return mark

    def needs_mask(self, mark: Int32) -> Boolean:
        return (mark < self._clear_first) | (mark > self._clear_last)

    def columns(self, tile: Tile, mark: Int32, iteration: Int32) -> list[Span]:
        """The columns of the block that each of the thread's rows sees."""
        positions = (tile.position + self._rows.token(r) for r in THREAD_ROWS)
        return [Mask.of(self._p).keys_of(own, tile.key_end).shifted(-mark) for own in positions]


class ListWalk(Traced):
    """Takes the blocks that block_list.py lists. An entry may be read once its keys have landed."""

    def __init__(self, p: Parameters, shared: SharedStorage, rows: Rows, number: Int32) -> None:
        self._p, self._shared, self._rows, self._number = p, shared, rows, number
        self._held = cute.make_rmem_tensor((3, 2), Int32)  # each row's keys, and its line
        self._held.fill(-1)

    def start(self, blocks: Int32, iteration: Int32) -> Int32:
        return uniform(block_list.read_entry(self._shared, iteration).mark)

    advance = start

    def goes_on(self, mark: Int32) -> Boolean:
        return ~block_list.is_last(mark)

    is_last = staticmethod(block_list.is_last)
    key = staticmethod(block_list.key_of)
    needs_mask = staticmethod(block_list.needs_mask)

    def columns(self, tile: Tile, mark: Int32, iteration: Int32) -> list[Span]:
        self._look_up_rows()
        halves, held = block_list.read_entry(self._shared, iteration).halves, self._held
        spans = (Span(held[0, r], held[1, r]).shifted(-self.key(mark)) for r in THREAD_ROWS)
        kept = (block_list.kept_columns(halves, held[2, r]) for r in THREAD_ROWS)
        return list(map(Span.within, spans, kept))

    @cute.jit
    def _look_up_rows(self) -> None:
        """It waits for the tile's first masked block, since many tiles have none."""
        if self._held[0, 0] < 0:
            self._hold_row(0)
            self._hold_row(1)

    def _hold_row(self, r: int) -> None:
        p, tile, token = self._p, read_tile(self._shared, self._number), self._rows.token(r)
        self._held[0, r], self._held[1, r] = block_list.keys_of_token(p, tile, token)
        self._held[2, r] = block_list.line_of(p, tile, token, self._rows.head(r))
