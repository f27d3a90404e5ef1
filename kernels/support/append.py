"""Writes new keys and values into their caches, dividing by scales and quantising on the way.

An item is 8 columns of one token and head: the key's columns come first, then the value's.
A token's place comes from `slots` if that is given, and otherwise from its sequence's length.
With `k_scale_cache`, each 128 columns of a key are divided by a scale of their own, which the 16
threads that hold them work out. A head's items then fill whole warps.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters

from ..common.arrays import address_in, load_entry
from ..common.items import ITEMS, coordinates, thread_number
from ..common.parameters import Group, strided
from ..common.runs import Run, load_run, store_run
from ..common.sequences import PACKED, Token, find_token
from ..hardware import memory, ptx
from ..hardware.ptx import as_float, as_word, select
from ..hardware.runtime_formats import FLOAT8, narrow, quantize, widen
from ..hardware.target import target_of

THREADS = 256
LENGTH = 8
GROUP_BITS = 7  # 2^7 columns share a scale
ONE = 0x3F800000  # the bits of 1.0


@dataclass(frozen=True)
class Config:
    arch: str


def _operand(name: str) -> Group:
    return {
        **strided(name, "batch", "row", "head", "column"),
        **strided(f"{name}_cache", "page", "row", "head", "column"),
        **strided(f"{name}_scales", "batch", "head"),
        f"{name}_scale": "f32",
        f"{name}_dim": "i32",
        f"{name}_cache_dtype": "i32",
        f"{name}_converts": "i32",  # if not, bits are copied
    }


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            **ITEMS,
            **PACKED,
            **_operand("k"),
            **_operand("v"),
            **strided("cache_seqlens", "batch"),
            **strided("cache_batch_idx", "batch"),
            **strided("page_table", "batch", "page"),
            **strided("slots", "row"),  # each is page * page_size + row
            "slot_bytes": "i32",  # 4 or 8
            "cache_batches": "i32",  # rows of the page table, or else pages
            "capacity": "i32",  # of one sequence, or with slots of the whole cache
            "pages": "i32",  # a contiguous cache has one for each batch entry
            "page_size": "i32",
            "dtype": "i32",
            **strided("k_scale_cache", "page", "row", "head", "group"),
        },
        threads=THREADS,
        min_blocks=6,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={"item_columns": LENGTH, "group_columns": 1 << GROUP_BITS},
    )


class Slot(NamedTuple):
    page: Int32
    row: Int32
    exists: Boolean


class Columns(NamedTuple):
    """Which columns of one head a thread moves."""

    is_key: Boolean
    head: Int32
    first: Int32


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    item = thread_number(THREADS)
    batch, row, head, vector = coordinates(p, item)
    key_vectors = (p.k_dim + (LENGTH - 1)) >> 3
    is_key = vector < key_vectors
    columns = Columns(is_key, head, select(is_key, vector, vector - key_vectors) * LENGTH)
    source = _run_in(p, "", columns, p.dtype, batch=batch, row=row)
    target_of(config).end_prologue()
    if item < p.items:
        # The values are in flight while the slot is looked up.
        words = [Int32(0)] * 4
        if p.dtype == FLOAT8:
            words = load_run(source, 1, LENGTH) + words[2:]
        else:
            words = load_run(source, 2, LENGTH)
        token = find_token(p, batch, row)
        slot = Slot(Int32(0), Int32(0), Boolean(False))
        if p.slots != 0:
            slot = _read_slot(p, row)
        else:
            slot = _find_slot(p, token)
        group_scale = Float32(1.0)
        if p.k_scale_cache != 0:
            group_scale = _store_group_scale(p, widen(words, p.dtype), slot, columns)
        own = _Operand(p, is_key)
        if slot.exists:
            if own.x_converts != 0:
                values = _divided(own, widen(words, p.dtype), group_scale, token, columns)
                if own.x_cache_dtype == FLOAT8:
                    words = quantize(values, target_of(config)) + words[2:]
                else:
                    words = narrow(values, p.dtype)
            target = _run_in(p, "_cache", columns, own.x_cache_dtype, page=slot.page, row=slot.row)
            if own.x_cache_dtype == FLOAT8:
                store_run(target, 1, words[:2])
            else:
                store_run(target, 2, words)


class _Operand(Parameters):
    """The parameters of k or of v, as a thread's columns say, under the name x."""

    def __init__(self, p: Parameters, is_key: Boolean) -> None:
        super().__init__(
            {
                name: select(is_key, getattr(p, f"k{name[1:]}"), getattr(p, f"v{name[1:]}"))
                for name in _operand("x")
            }
        )


def _run_in(p: Parameters, suffix: str, columns: Columns, dtype: Int32, **place: Int32) -> Run:
    own, name = _Operand(p, columns.is_key), f"x{suffix}"
    size = select(dtype == FLOAT8, Int32(1), 2)
    address = address_in(own, name, size, **place, head=columns.head, column=columns.first)
    step = getattr(own, f"{name}_column_stride") * Int64(size)
    return Run(address, step, own.x_dim - columns.first)


def _read_slot(p: Parameters, row: Int32) -> Slot:
    address = address_in(p, "slots", p.slot_bytes, row=row)
    (low,) = memory.load_bytes(address, 4)
    (high,) = memory.load_bytes(address + 4, 4, p.slot_bytes == 8)
    return Slot(*ptx.divide(low, p.page_size), (high == 0) & _within(low, p.capacity))


@cute.jit
def _find_slot(p: Parameters, token: Token) -> Slot:
    length = load_entry(p, "cache_seqlens", token.exists, batch=token.sequence)
    is_mapped = token.exists & (p.cache_batch_idx != 0)
    mapped = load_entry(p, "cache_batch_idx", is_mapped, batch=token.sequence)
    page = select(is_mapped, mapped, token.sequence)
    row = length + token.index  # a sum that wraps is negative
    exists = token.exists & _within(page, p.cache_batches) & _within(row, p.capacity)
    if exists & (p.page_table != 0):
        entry, row = ptx.divide(row, p.page_size)
        page = load_entry(p, "page_table", batch=page, page=entry)
        exists = _within(page, p.pages)
    return Slot(page, row, exists)


def _within(index: Int32, count: Int32) -> Boolean:
    return (index >= 0) & (index < count)


def _store_group_scale(
    p: Parameters, values: list[Float32], slot: Slot, columns: Columns
) -> Float32:
    """The least power of two, from 2^-126 on, that brings a key's group within FP8's range.

    That loses no precision, and a value times its scale is exact in 16 bits. A value's scale is 1.
    """
    largest = reduce(cute.arch.fmax, map(ptx.absolute, values), Float32(0.0))
    for distance in (1, 2, 4, 8):
        largest = cute.arch.fmax(largest, cute.arch.shuffle_sync_bfly(largest, distance))
    # FP8 ends at 1.75 * 2^8. A larger mantissa than 1.75's carries into the exponent.
    exponent = ((as_word(largest) + 0x1FFFFF) >> 23) - 8
    scale = as_float(ptx.maximum(exponent, 1) << 23)
    group, column = ptx.divide(columns.first, 1 << GROUP_BITS)
    place = {"page": slot.page, "row": slot.row, "head": columns.head, "group": group}
    is_first = slot.exists & columns.is_key & (column == 0)
    memory.store(address_in(p, "k_scale_cache", 4, **place), scale, where=is_first)
    return select(columns.is_key, scale, 1.0)


def _divided(
    own: _Operand, values: list[Float32], group_scale: Float32, token: Token, columns: Columns
) -> list[Float32]:
    entry = address_in(own, "x_scales", 4, batch=token.sequence, head=columns.head)
    scale = (
        own.x_scale * group_scale * as_float(memory.load_bytes(entry, 4, own.x_scales != 0, ONE)[0])
    )
    return [ptx.exact_quotient(value, scale) for value in values]
