"""Cuts packed sequences into requests of at most `tokens` tokens, and lists them in a table.

A thread writes one record, with no scan. With T tokens to a request, sequence s owns the records
from (cu_seqlens[s] + (T - 1) * (s + 1)) // T on, which leaves it all that it needs and at most one
more. That one has no tokens. The rows before and after all sequences count as two without keys.

For example, with T = 4, sequences of 1, 6 and 4 tokens get these records:

    record     0   1   2   3   4   5
    sequence   0   1   1   2   2   after
    tokens     1   4   2   4   0   0
"""

from dataclasses import dataclass

from cutlass import Constexpr, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters

from ..common.parameters import strided
from ..common.sequences import PACKED, bisect_offsets, read_length
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.target import target_of
from .work import REQUEST_BYTES, Request

THREADS = 128


@dataclass(frozen=True)
class Config:
    arch: str


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            **PACKED,
            **strided("cache_seqlens", "batch"),
            "request_table": "address",
            "requests": "i32",
            "packed_tokens": "i32",
            "tokens": "i32",
            "capacity": "i32",
            "causal": "i32",
        },
        threads=THREADS,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"record_bytes": REQUEST_BYTES},
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    record = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    target_of(config).end_prologue()
    if record < p.requests:
        address = p.request_table + Int64(record) * REQUEST_BYTES
        memory.store(address, *_find_request(p, record))


def _find_request(p: Parameters, record: Int32) -> Request:
    def first_record(sequence: Int32, offset: Int32) -> Int32:
        spare = (p.tokens - 1) * (sequence + 1)
        return ptx.divide(ptx.clamp(offset, 0, p.packed_tokens) + spare, p.tokens)[0]

    sequence, start, end = bisect_offsets(
        p, "cu_seqlens", lambda *each: first_record(*each) <= record, p.packed_tokens
    )
    start, end = (ptx.clamp(offset, 0, p.packed_tokens) for offset in (start, end))
    first = ptx.minimum(start + (record - first_record(sequence, start)) * p.tokens, end)
    tokens = ptx.minimum(end - first, p.tokens)
    batch = ptx.clamp(sequence, 0, p.sequences - 1)
    length = ptx.clamp(read_length(p, "cache_seqlens", batch, p.capacity), 0, p.capacity)
    length = ptx.maximum(length - p.causal * (end - first - tokens), 0)
    length = select(batch == sequence, length, 0)
    return Request(batch, first, tokens, select(tokens > 0, length, -1))
