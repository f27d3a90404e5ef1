"""Prefetches the first keys of every request into L2, while other warps still divide the work.

That takes 3 µs on an H200, in which device memory would be idle. It does not matter who reads these
keys or when: the others are loaded to be evicted first, so these stay. Nothing here affects a
result, so it precedes the wait for the kernel before, and trusts nothing that it reads.
"""

from cutlass import Constexpr, Int32, cute

from aot_build.declaration import Parameters

from ..hardware import memory, ptx
from ..hardware.ptx import select
from .arrays import address_in, peek_entry
from .paging import clamp_page, page_of
from .parameters import Group

# It also reads PAGING, ENTRIES and the strides of k and v.
WARMUP: Group = {
    "warm_keys": "i32",  # of each request; 0 for none
    "kv_heads": "i32",
}
_STEP_BYTES = 128


@cute.jit
def warm_cache(
    p: Parameters,
    thread: Int32,
    widths: tuple[Int32, Int32],
    most_width: Constexpr[int],
    item_bytes: Constexpr[int],
) -> None:
    """The grid's `thread`th thread takes one head of one key. `widths` are those of k and v."""
    if p.warm_keys != 0:
        _warm_row(p, thread, widths, most_width, item_bytes)


def _warm_row(
    p: Parameters, thread: Int32, widths: tuple[Int32, Int32], most_width: int, item_bytes: int
) -> None:
    rest, head = ptx.divide(thread, p.kv_heads)
    request, key = ptx.divide(rest, p.warm_keys)
    exists, is_paged, entry = request < p.sequences, p.page_table != 0, page_of(p, key)
    length = peek_entry(p, "seqused_k", exists & (p.seqused_k != 0), batch=request)
    page = peek_entry(p, "page_table", exists & is_paged, batch=request, page=entry)
    page, row = select(is_paged, clamp_page(p, page), request), key - entry * p.page_size
    exists &= (key < length) | (p.seqused_k == 0)
    for name, width in zip("kv", widths, strict=True):
        address = address_in(p, name, item_bytes, batch=page, row=row, head=head)
        for byte in range(0, most_width * item_bytes, _STEP_BYTES):
            memory.prefetch(address + byte, exists & (byte < width * item_bytes))
