"""Brings a kernel's parameters into the constant cache while the kernel before still runs."""

from functools import reduce
from operator import xor

from cutlass import Int32, Int64

from aot_build.declaration import Parameters

from ..common import ptx

_STEP = 4  # parameters: at most 32 bytes


def touch_parameters(p: Parameters) -> None:
    """The compiler must read them all to decide on a pause that does not matter."""
    numbers = [value for value in vars(p).values() if isinstance(value, Int32 | Int64)]
    mixed = reduce(xor, map(Int32, [*numbers[::_STEP], numbers[-1]]))
    ptx.asm("@$0 nanosleep.u32 1;", [], mixed == 0x12345677)
