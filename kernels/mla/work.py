"""The parameters that both schedules take, and a thread block's share of the work.

Neighbouring thread blocks are one partition of common/split_kv.py: they take the same splits at one
time, each for its own tile of rows, so the keys come from memory once.

A request is an entry of the batch, or a few tokens of a packed sequence (requests.py). In sparse
attention it is one token, whose `page_table` is its indices and whose length is their count.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, cute

from aot_build.declaration import Parameters

from ..common.mask import KeyBlocks
from ..common.parameters import PAGING, Group, any_float, strided
from ..common.sequences import read_length
from ..common.split_kv import SPLIT_KV, Extent, SplitKV, Tokens
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.warp import across_warp

LATENT, NARROW_LATENT, ROTARY = 512, 256, 64
REQUEST_BYTES = 16

PARAMETERS: Group = {
    **SPLIT_KV,
    **PAGING,
    **strided("cache_seqlens", "batch"),
    **strided("out", "batch", "row", "head"),
    **strided("lse", "batch", "head", "row"),
    **any_float("sinks", "head"),
    "request_table": "address",  # null unless the queries are packed
    "capacity": "i32",  # the most keys that a request can have
    "tokens": "i32",  # the most that a request has
    "heads": "i32",
    "row_tiles": "i32",
    "cut_cost": "i32",  # in blocks: the time that partial results and their combine add to a call
    "rope_bytes": "i32",  # of an element of the rotary cache; 0 if there is no rotary part
    "causal": "i32",  # 0 or 1
    "scale": "f32",
}


class Request(NamedTuple):
    """A record of the request table. Its tokens are the last of its `length` keys."""

    batch: Int32  # indexes the caches or their page table, the queries and the results
    first_token: Int32
    tokens: Int32
    length: Int32  # In the table, it is -1 for a request that has no tokens.


class Split(NamedTuple):
    """Some of a request's keys. The last four fields are its `Request`."""

    blocks: Int32  # of keys; at least 1, and 0 when there are no more splits
    first_key: Int32
    slot: Int32  # of the partial results; -1 if the split is its whole request
    batch: Int32
    first_token: Int32
    tokens: Int32
    length: Int32


def row_tile(p: Parameters) -> Int32:
    return ptx.divide(cute.arch.block_idx()[0], p.row_tiles)[1]


class SplitWalk(SplitKV):
    """The partition's splits, in order. Whole warps use it, after the dependent-launch wait.

    MLA's partial results are large. So if cuts would save no more than `cut_cost` blocks, as with
    128 requests of one length on 132 multiprocessors, the partitions take whole requests in turn.
    """

    def __init__(self, p: Parameters, tile_keys: int) -> None:
        self._blocks = KeyBlocks(Int32(0), tile_keys)
        partition, tile = ptx.divide(cute.arch.block_idx()[0], p.row_tiles)
        keeps_records = (tile == 0) & (cute.arch.thread_idx()[0] == 0)
        self._longest = cute.make_rmem_tensor(1, Int32)  # of the requests that this lane measured
        self._longest[0] = Int32(1)
        super().__init__(p, partition, self._measure_request, keeps_records)
        rounds = ptx.ceil_divide(p.requests, p.partitions)
        whole_share = rounds * (across_warp("max", self._longest[0]) + p.split_cost)
        takes_turns = (p.splits <= 1) & (whole_share - self._share <= p.cut_cost)
        self._turn = cute.make_rmem_tensor(1, Int32)  # the next whole request, or -1 with cuts
        self._turn[0] = select(takes_turns, partition, -1)

    @cute.jit
    def take(self) -> Split:
        p, turn = self._p, self._turn[0]
        split = Split(*[Int32(0)] * len(Split._fields))
        if turn < 0:
            split = self._take_share()
        elif turn < p.requests:
            request = self._read(turn)
            blocks = ptx.maximum(self._blocks.count_to(request.length), 1)
            split = Split(blocks, Int32(0), Int32(-1), *request)
            self._turn[0] = turn + p.partitions
        return split

    def _take_share(self) -> Split:
        split = self.next_split()
        request = self._read(split.request)
        self.record(split, Tokens(request.batch, request.first_token, request.tokens))
        return Split(split.blocks, self._blocks.key(split.first_block), split.slot, *request)

    def _measure_request(self, request: Int32) -> Extent:
        p, length = self._p, self._length(request)
        blocks = self._blocks.count_to(length)
        self._longest[0] = ptx.maximum(self._longest[0], blocks)
        is_left_out = (length < 0) & (p.request_table != 0) & (p.splits == 0)
        return Extent(Int32(~is_left_out), blocks)

    def _length(self, request: Int32) -> Int32:
        """With a request table, `cache_seqlens` is its column of lengths."""
        p = self._p
        return ptx.minimum(read_length(p, "cache_seqlens", request, p.capacity), p.capacity)

    def _read(self, request: Int32) -> Request:
        p = self._p
        is_packed = p.request_table != 0
        address = p.request_table + Int64(request) * REQUEST_BYTES
        listed = Request(*memory.load_bytes(address, REQUEST_BYTES, is_packed))
        return Request(
            batch=select(is_packed, listed.batch, request),
            first_token=listed.first_token,
            tokens=select(is_packed, listed.tokens, p.tokens),
            length=ptx.maximum(self._length(request), 0),
        )
