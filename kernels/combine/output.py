"""Stores what the split-KV combine kernels have merged."""

from typing import NamedTuple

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


class Destination(NamedTuple):
    """Where four columns of a row of out go, and with the first four its LSE."""

    out: Int64
    lse: Int64  # or null

    @staticmethod
    def at(p: Parameters, place: dict[str, Int32], column: Int32) -> "Destination":
        size = ptx.select(p.out_dtype == FLOAT32, Int32(4), 2)
        out = address_in(p, "out", size, **place) + Int64(column * size)
        lse = ptx.select((column == 0) & (p.lse != 0), address_in(p, "lse", 4, **place), 0)
        return Destination(out, lse)

    @staticmethod
    def in_tile(p: Parameters, tokens: Tokens, row: Int32, column: Int32) -> "Destination":
        """A tile's rows are its tokens times its heads."""
        token, head = ptx.divide(row, p.heads)
        place = {"batch": tokens.batch, "row": tokens.first + token, "head": head}
        return Destination.at(p, place, column)

    def pinned(self) -> "Destination":
        return Destination(*map(ptx.pinned, self))

    def store(self, p: Parameters, state: State, where: Boolean) -> None:
        values, is_float32 = state.normalized(), p.out_dtype == FLOAT32
        words = narrow(values, p.out_dtype, is_mean=True)
        memory.store(self.out, *words, where=where & ~is_float32)
        memory.store(self.out, *values, where=where & is_float32)
        memory.store(self.lse, state.lse(), where=where & (self.lse != 0))
