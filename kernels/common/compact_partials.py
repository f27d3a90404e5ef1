"""Partial results at half the size of float32, for MLA's free cuts.

A row is `out_dim` float16 values, and then a float32 scale for each 64 of them. narrowing.py
chooses those. A vector is what one lane of a fragment holds of 32 columns.
"""

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from aot_build.declaration import Parameters

from ..hardware import memory
from ..hardware.formats import pack_pair, unpack_pair
from ..hardware.memory import VECTOR_BYTES
from ..hardware.ptx import as_float
from .merge import EMPTY_LSE_BITS, State
from .narrowing import largest_of, scales_for
from .split_kv import partial_addresses

VECTOR_VALUES = 8
SCALE_BYTES = 32  # of a row
_SCALE_COLUMNS = 64


def store_compact(
    p: Parameters,
    slot: Int32,
    row: Int32,
    column: Int32,
    values: cute.Tensor,
    factor: Float32,
    where: Boolean,
) -> None:
    """Stores a lane's values times `factor`. They are of 64 to 256 columns from `column` on."""
    count, lane = cute.size(values), cute.arch.lane_idx() & 3
    scale, inverse = scales_for(largest_of([values[i] for i in range(count)]))
    address = _address(p, slot, row, p.out_dim * 2 + (column >> 4) + lane * 4)
    memory.store(address, scale * factor, where=where & (lane < count * 4 // _SCALE_COLUMNS))
    address = _address(p, slot, row, column * 2 + lane * VECTOR_BYTES)
    for first in range(0, count, VECTOR_VALUES):
        pairs = range(first, first + VECTOR_VALUES, 2)
        words = [pack_pair("float16", values[i] * inverse, values[i + 1] * inverse) for i in pairs]
        memory.store(address + first * 8, *words, where=where)


def load_compact(p: Parameters, slot: Int32, row: Int32, vector: Int32, exists: Boolean) -> State:
    """A vector of a split's result. One that does not exist is empty."""
    lse = partial_addresses(p, slot, row)[1]
    own = as_float(memory.load_bytes(lse, 4, exists, EMPTY_LSE_BITS)[0])
    (scale,) = memory.load_bytes(
        _address(p, slot, row, p.out_dim * 2 + (vector >> 3) * 4), 4, exists
    )
    words = memory.load_bytes(_address(p, slot, row, vector * VECTOR_BYTES), VECTOR_BYTES, exists)
    halves = [half for word in words for half in unpack_pair("float16", word)]
    return State.of(own, [half * as_float(scale) for half in halves])


def _address(p: Parameters, slot: Int32, row: Int32, byte: Int32) -> Int64:
    """A slot has under 2^31 bytes."""
    row_bytes = p.out_dim * 2 + SCALE_BYTES
    start = p.partial_outs + Int64(slot) * Int64(p.partial_rows * row_bytes)
    return start + Int64(Uint32(row * row_bytes + byte))
