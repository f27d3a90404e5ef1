"""Finds a key in a paged cache, by the PAGING parameters."""

from cutlass import Int32, Int64, cute

from aot_build.declaration import Parameters

from ..hardware import memory, ptx
from .arrays import address_in, load_entry


def page_of(p: Parameters, slot: Int32) -> Int32:
    """`slot // page_size`, in a fifth of a division's instructions."""
    return ptx.high_word(2 * slot, p.page_multiplier, p.page_shift)


def clamp_page(p: Parameters, page: Int32) -> Int32:
    return ptx.clamp(page, 0, p.pages - 1)


def locate_key(
    p: Parameters, batch: Int32, key: Int32, key_end: Int32 | None
) -> tuple[Int32, Int32]:
    """The page and the row in it. The table is not read for a key at or past `key_end`, if any.

    It has no branch, so that the loads of several keys are in flight together.
    """
    entry = page_of(p, key)
    page = load_entry(p, "page_table", key_end is None or key < key_end, batch=batch, page=entry)
    return clamp_page(p, page), key - entry * p.page_size


def prefetch_pages(p: Parameters, batch: Int32, batches: Int32, keys: Int32) -> None:
    """A warp brings the first 1,024 entries of a row of the page table into L2, if it exists."""
    entry = cute.arch.lane_idx() * 32
    exists = (p.page_table != 0) & (batch < batches) & (Int64(entry) * p.page_size < keys)
    memory.prefetch(address_in(p, "page_table", 4, batch=batch, page=entry), exists)


@cute.jit
def locate_slot(p: Parameters, batch: Int32, key: Int32, key_end: Int32) -> tuple[Int32, Int32]:
    """A key's indices on the first two axes of a cache that may or may not be paged."""
    page, row = batch, key
    if p.page_table != 0:
        page, row = locate_key(p, batch, key, key_end)
    return page, row
