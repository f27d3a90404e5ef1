"""Addresses the arrays that `parameters.strided` declares. No index may be negative."""

from cutlass import Boolean, Float32, Int32, Int64

from aot_build.declaration import Parameters

from ..hardware import memory
from ..hardware.ptx import as_float, select
from ..hardware.runtime_formats import FLOAT32, widen


def offset_in(p: Parameters, name: str, **indices: Int32) -> Int64:
    """How many elements from the array's first one."""
    offset = Int64(0)
    for axis, index in indices.items():
        offset += _widen(index) * getattr(p, f"{name}_{axis}_stride")
    return offset


def address_in(p: Parameters, name: str, item_bytes: int | Int32, **indices: Int32) -> Int64:
    return getattr(p, name) + offset_in(p, name, **indices) * _widen(Int32(item_bytes))


def load_entry(p: Parameters, name: str, wanted: Boolean | bool = True, **indices: Int32) -> Int32:
    """An element of an int32 array, or 0 if it is not wanted."""
    return memory.load_bytes(address_in(p, name, 4, **indices), 4, wanted)[0]


def peek_entry(p: Parameters, name: str, wanted: Boolean, **indices: Int32) -> Int32:
    """The same, before the wait for the kernel before. The value may then be anything."""
    return memory.load_bytes(address_in(p, name, 4, **indices), 4, wanted, relaxed=True)[0]


def load_float(
    p: Parameters, name: str, wanted: Boolean | bool = True, **indices: Int32
) -> Float32:
    """An element of a float32 array, or 0 if it is not wanted."""
    return as_float(load_entry(p, name, wanted, **indices))


def load_any_float(
    p: Parameters, name: str, wanted: Boolean | bool = True, **indices: Int32
) -> Float32:
    """An element of an array that `parameters.any_float` declares, or 0 if it is not wanted."""
    dtype = getattr(p, f"{name}_dtype")
    address = address_in(p, name, select(dtype == FLOAT32, Int32(4), 2), **indices)
    word = memory.load_bytes(address, 4, (dtype == FLOAT32) & wanted)[0]
    half_word = memory.load_bytes(address, 2, (dtype != FLOAT32) & wanted)
    return select(dtype == FLOAT32, as_float(word), widen(half_word, dtype)[0])


def _widen(index: Int32) -> Int64:
    """Without a sign to extend, a 64-bit product takes one multiplication fewer."""
    return Int64(index) & 0xFFFFFFFF
