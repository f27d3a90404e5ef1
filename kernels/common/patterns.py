"""Masks that are read from arrays: a range of keys for each query, and a boolean for each block.

Both narrow what `Mask` leaves. Unlike it they follow no order, so a tile looks for its blocks: a
warp tests 32 of them at a time, and keeps the answers as the bits of a word.
"""

from cutlass import Boolean, Int32

from aot_build.declaration import Parameters

from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.warp import across_warp
from .arrays import address_in, load_entry
from .mask import UNBOUNDED, Span
from .parameters import Group, strided

PATTERNS: Group = {
    **strided("key_ranges", "batch", "row", "side"),  # int32; its rows are those of q
    **strided("block_mask", "batch", "head", "row", "key"),  # boolean
    "mask_block": "i32",  # 64 or 128
}


def read_range(p: Parameters, batch: Int32, row: Int32, wanted: Boolean | bool = True) -> Span:
    """The keys that a row of q keeps, clamped: all with no `key_ranges`, and none if not wanted."""
    is_read = (p.key_ranges != 0) & wanted
    first, end = (
        load_entry(p, "key_ranges", is_read, batch=batch, row=row, side=Int32(i)) for i in (0, 1)
    )
    end = select((p.key_ranges == 0) & wanted, Int32(UNBOUNDED), end)
    return Span(ptx.clamp(first, 0, UNBOUNDED), ptx.clamp(end, 0, UNBOUNDED))


def mask_index(p: Parameters, index: Int32) -> Int32:
    """The row or column of `block_mask` that a query or a key lies in."""
    return index >> (5 + (p.mask_block >> 6))


def is_block_kept(
    p: Parameters, batch: Int32, head: Int32, query: Int32, key: Int32, wanted: Boolean
) -> Boolean:
    """Whether `block_mask`, if there is one, keeps a query's key. It is false if not wanted."""
    place = {"batch": batch, "head": head, "row": mask_index(p, query), "key": mask_index(p, key)}
    address = address_in(p, "block_mask", 1, **place)
    return wanted & (memory.load_bytes(address, 1, wanted & (p.block_mask != 0), 1)[0] != 0)


def hull(spans: list[Span]) -> Span:
    """The least span that holds the spans of all lanes. Empty ones do not count."""
    first, end = Int32(UNBOUNDED), Int32(0)
    for span in spans:
        first = select(span.first < span.end, ptx.minimum(first, span.first), first)
        end = select(span.first < span.end, ptx.maximum(end, span.end), end)
    return Span(across_warp("min", first), across_warp("max", end))


def overlap(span: Span) -> Span:
    """What the spans of all lanes have in common."""
    return Span(across_warp("max", span.first), across_warp("min", span.end))


def touched_blocks(span: Span, first_key: Int32, size: int) -> Int32:
    """Bit b says whether the span has a key in the `b`th block of `size` keys from `first_key`.

    `size` is a power of two.
    """
    shift = size.bit_length() - 1
    first = ptx.maximum((span.first - first_key) >> shift, 0)
    end = ptx.maximum((span.end - first_key + (size - 1)) >> shift, 0)
    return select(span.first < span.end, ptx.bits_from(first) & ~ptx.bits_from(end), 0)
