"""The parameters that both schedules take, and a thread block's share of the work.

Neighbouring thread blocks are one partition of common/split_kv.py: they take the same splits at one
time, each for its own tile of rows, so the keys come from memory once.
"""

from typing import NamedTuple

from cutlass import Int32, cute

from aot_build.declaration import Parameters, Traced

from ..common.mask import KeyBlocks
from ..common.parameters import PAGING, Group, strided
from ..common.sequences import read_length
from ..common.split_kv import SPLIT_KV, Extent, SplitKV, Tokens
from ..hardware import ptx

LATENT, ROTARY = 512, 64

PARAMETERS: Group = {
    **SPLIT_KV,
    **PAGING,
    **strided("cache_seqlens", "batch"),
    **strided("out", "batch", "row", "head"),
    **strided("lse", "batch", "head", "row"),
    "capacity": "i32",  # the most keys that a request can have
    "tokens": "i32",
    "heads": "i32",
    "row_tiles": "i32",
    "causal": "i32",  # 0 or 1
    "scale": "f32",
}


class Split(NamedTuple):
    blocks: Int32  # of keys; at least 1, and 0 when there are no more splits
    batch: Int32
    first_key: Int32
    length: Int32  # of the whole request
    slot: Int32  # of the partial results; -1 if the split is its whole request


def row_tile(p: Parameters) -> Int32:
    return ptx.divide(cute.arch.block_idx()[0], p.row_tiles)[1]


class SplitWalk(Traced):
    """The partition's splits, in order. Whole warps use it, after the dependent-launch wait."""

    def __init__(self, p: Parameters, tile_keys: int) -> None:
        self._p, self._blocks = p, KeyBlocks(Int32(0), tile_keys)
        partition, tile = ptx.divide(cute.arch.block_idx()[0], p.row_tiles)
        keeps_records = (tile == 0) & (cute.arch.thread_idx()[0] == 0)
        self._split_kv = SplitKV(p, partition, self._measure, keeps_records)

    def take(self) -> Split:
        split = self._split_kv.next_split()
        request, _, first_block, blocks, _, slot = split
        self._split_kv.record(split, Tokens(request, Int32(0), self._p.tokens))
        first_key = self._blocks.key(first_block)
        return Split(blocks, request, first_key, self._length(request), slot)

    def _measure(self, request: Int32) -> Extent:
        return Extent(Int32(1), self._blocks.count_to(self._length(request)))

    def _length(self, request: Int32) -> Int32:
        p = self._p
        return ptx.clamp(read_length(p, "cache_seqlens", request, p.capacity), 0, p.capacity)
