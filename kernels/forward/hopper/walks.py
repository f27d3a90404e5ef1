"""How a consumer steps through a tile's blocks of keys, from the last back.

A walk stands on a block by a mark: one word, from which it knows the block's first key, whether it
needs a mask, and whether it is the last to take.
"""

from cutlass import Boolean, Int32

from aot_build.declaration import Parameters, Traced

from ...common.mask import KeyBlocks, Mask, Span
from ...hardware.warp import uniform
from . import block_list
from .config import Config, SharedStorage
from .rows import Rows
from .tile import Tile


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

    def columns(self, tile: Tile, mark: Int32, iteration: Int32, r: int) -> Span:
        """The columns of the block that one of the thread's rows sees."""
        position = tile.position + self._rows.token(r)
        return Mask.of(self._p).keys_of(position, tile.key_end).shifted(-mark)


class ListWalk(Traced):
    """Takes the blocks that block_list.py lists. An entry may be read once its keys have landed."""

    def __init__(self, p: Parameters, shared: SharedStorage, rows: Rows) -> None:
        self._p, self._shared, self._rows = p, shared, rows

    def start(self, blocks: Int32, iteration: Int32) -> Int32:
        return uniform(block_list.read_entry(self._shared, iteration).mark)

    advance = start

    def goes_on(self, mark: Int32) -> Boolean:
        return ~block_list.is_last(mark)

    is_last = staticmethod(block_list.is_last)
    key = staticmethod(block_list.key_of)
    needs_mask = staticmethod(block_list.needs_mask)

    def columns(self, tile: Tile, mark: Int32, iteration: Int32, r: int) -> Span:
        """The range is read again, from L1: the main loop has no registers to keep it in."""
        p, token, head = self._p, self._rows.token(r), self._rows.head(r)
        halves = block_list.read_entry(self._shared, iteration).halves
        columns = block_list.keys_of_token(p, tile, token).shifted(-self.key(mark))
        return columns.within(block_list.kept_columns(p, tile, halves, token, head))
