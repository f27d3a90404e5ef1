"""Stores what the split-KV combine kernels have merged."""

from cutlass import Boolean, Int32, Int64

from aot_build.declaration import Parameters

from ..common.arrays import address_in
from ..common.merge import State
from ..common.parameters import OUTPUT, Group
from ..common.split_kv import PARTIALS, Tokens
from ..hardware import memory, ptx
from ..hardware.runtime_formats import FLOAT32, narrow

MERGED: Group = {**OUTPUT, "out_dtype": "i32"}
COMBINE: Group = {**PARTIALS, **MERGED, "heads": "i32"}


def store_merged(
    p: Parameters, place: dict[str, Int32], column: Int32, state: State, where: Boolean
) -> None:
    """Stores four columns of a row of out, and with the first four its LSE."""
    values, is_float32 = state.normalized(), p.out_dtype == FLOAT32
    size = ptx.select(is_float32, Int32(4), 2)
    address = address_in(p, "out", size, **place) + Int64(column * size)
    memory.store(address, *narrow(values, p.out_dtype, is_mean=True), where=where & ~is_float32)
    memory.store(address, *values, where=where & is_float32)
    stores_lse = where & (column == 0) & (p.lse != 0)
    memory.store(address_in(p, "lse", 4, **place), state.lse(), where=stores_lse)


def store_request_row(
    p: Parameters, tokens: Tokens, row: Int32, column: Int32, state: State, where: Boolean
) -> None:
    """The same for one of a tile's rows, which are its tokens times its heads."""
    token, head = ptx.divide(row, p.heads)
    place = {"batch": tokens.batch, "row": tokens.first + token, "head": head}
    store_merged(p, place, column, state, where & (token < tokens.number))
