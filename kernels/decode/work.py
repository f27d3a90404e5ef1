"""Which query rows a thread block has, and which tokens and keys a request has."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from aot_build.declaration import Parameters, Traced

from ..common.arrays import address_in
from ..common.mask import KeyBlocks, Mask, Span, position_offset
from ..common.parameters import Group, strided
from ..common.sequences import ENTRIES, Sequence, read_entry
from ..common.split_kv import Extent, Split, SplitKV, Tokens
from ..hardware import ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from .config import WARP_ROWS, Config

MOST_TILES = 4  # of tokens, in one request

# A request is an entry of common/sequences.py, and is taken tile_tokens at a time. A head set is
# tile_heads query heads of one KV head. Its row r is token r // tile_heads of head r % tile_heads,
# and its rows make `row_tiles` tiles of 16 << row_bits. Thread block b has tile b % tiles and
# partition b // tiles, so neighbouring thread blocks read the same keys at once.
WORK: Group = {
    **ENTRIES,
    "tile_tokens": "i32",
    "most_tokens": "i32",  # The forward kernel takes the requests that have more.
    "key_alignment": "i32",  # of a request's first block: a power of two
    "heads": "i32",
    "head_dim": "i32",
    "group": "i32",
    "tile_heads": "i32",
    "row_bits": "i32",
    "row_tiles": "i32",
    "tiles": "i32",
    **strided("q", "batch", "row", "head"),
}


class Keys(NamedTuple):
    """A request's keys are the `length` slots from `start` on, in row `batch` of its cache."""

    batch: Int32
    start: Int32
    length: Int32
    position: Int32  # of the first token, counted from `start`
    tokens: Int32

    def slots_of(self, p: Parameters, token: Int32) -> Span:
        return Mask.of(p).keys_of(self.position + token, self.length).shifted(self.start)

    def slots_of_any(self, p: Parameters) -> Span:
        last = self.position + self.tokens - 1
        return Mask.of(p).keys_of_any(self.position, last, self.length).shifted(self.start)

    def slots_of_all(self, p: Parameters) -> Span:
        last = self.position + self.tokens - 1
        return Mask.of(p).keys_of_all(self.position, last, self.length).shifted(self.start)

    def blocks(self, config: Config, p: Parameters) -> KeyBlocks:
        """Returns the request's blocks of keys, which start where a TMA box may."""
        return KeyBlocks(self.slots_of_any(p).first & -p.key_alignment, config.block_keys)


def request_of(p: Parameters, entry: Sequence) -> tuple[Tokens, Keys]:
    tokens, length = entry.query_rows, entry.key_length
    keys = Keys(
        entry.key_batch, entry.key_start, length, position_offset(p, tokens, length), tokens
    )
    return Tokens(entry.batch, entry.query_start, tokens), keys


def current_request(p: Parameters, split_kv: SplitKV) -> tuple[Tokens, Keys]:
    """That of the split which was handed out last."""
    return request_of(p, Sequence(*split_kv.facts()))


def tokens_of(p: Parameters, split: Split, tokens: Tokens) -> Tokens:
    """Those of a request's tokens that a split has."""
    skipped = split.tile * p.tile_tokens
    number = ptx.minimum(tokens.number - skipped, p.tile_tokens)
    return Tokens(tokens.batch, tokens.first + skipped, number)


class Row(NamedTuple):
    token: Int32  # among a split's tokens
    head: Int32


class Tile(Traced):
    """This thread block's query rows, which are the same in every split."""

    def __init__(self, config: Config, p: Parameters) -> None:
        self._config, self._p = config, p
        self._partition, self._index = ptx.divide(cute.arch.block_idx()[0], p.tiles)
        head_set, row_tile = ptx.divide(self._index, p.row_tiles)
        self._first_head = head_set * p.tile_heads
        self._first_row = row_tile * WARP_ROWS << p.row_bits
        self.kv_head = ptx.divide(self._first_head, p.group)[0]

    def row(self, index: Int32) -> Row:
        token, head = ptx.divide(self._first_row + index, self._p.tile_heads)
        return Row(token, self._first_head + head)

    def count_rows(self, tokens: Tokens) -> Int32:
        p = self._p
        return ptx.minimum(tokens.number * p.tile_heads - self._first_row, WARP_ROWS << p.row_bits)

    def query_address(self, tokens: Tokens, row: Row) -> Int64:
        token = tokens.first + row.token
        return address_in(self._p, "q", 2, batch=tokens.batch, row=token, head=row.head)

    def divide_keys(self, keeps_records: bool) -> SplitKV:
        """Waits for the kernel before, so it must precede any trusted use of global memory."""
        is_keeper = Boolean(False)
        if keeps_records:
            is_keeper = (self._index == 0) & (cute.arch.thread_idx()[0] == 0)
        target_of(self._config).dependent_launch_wait()
        return SplitKV(self._p, self._partition, self._measure, is_keeper)

    def _measure(self, request: Int32) -> Extent:
        p, entry = self._p, read_entry(self._p, request)
        keys = request_of(p, entry)[1]
        tiles = select(keys.tokens > p.most_tokens, Int32(0), _count_tiles(p, keys.tokens))
        blocks = keys.blocks(self._config, p).count_to(keys.slots_of_any(p).end)
        return Extent(tiles, blocks, tuple(entry))


def _count_tiles(p: Parameters, tokens: Int32) -> Int32:
    """Up to MOST_TILES, which takes fewer cycles than a division."""
    return sum(Int32(tokens > tile * p.tile_tokens) for tile in range(MOST_TILES))
