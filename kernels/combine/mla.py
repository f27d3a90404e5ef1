"""large.py's merge, for the partial results of common/compact_partials.py."""

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters

from ..common.arrays import address_in
from ..common.compact_partials import SCALE_BYTES, VECTOR_VALUES, load_compact
from ..common.merge import State
from ..common.split_kv import Tokens
from ..hardware import memory, ptx
from ..hardware.fragments import transpose_across_row
from ..hardware.runtime_formats import narrow
from .large import Config, Vectors, declare_merge, merge_cuts

_MOST_PARTITIONS = 512  # With more, a group of threads would not hold a fragment's four lanes.


def declare(config: Config) -> Declaration:
    facts = {"scale_bytes": SCALE_BYTES, "most_partitions": _MOST_PARTITIONS}
    return declare_merge(config, _COMPACT, min_blocks=3, facts=facts)


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    merge_cuts(config, p, _COMPACT)


def _store(
    p: Parameters, tokens: Tokens, row: Int32, vector: Int32, state: State, where: Boolean
) -> None:
    """Whole warps call it, since four lanes trade their pairs for neighbouring columns."""
    token, head = ptx.divide(row, p.heads)
    place = {"batch": tokens.batch, "row": tokens.first + token, "head": head}
    where &= token < tokens.number
    words = transpose_across_row(narrow(state.normalized(), p.out_dtype, is_mean=True))
    address = address_in(p, "out", 2, **place) + Int64(vector * memory.VECTOR_BYTES)
    memory.store(address, *words, where=where)
    stores_lse = where & (vector == 0) & (p.lse != 0)
    memory.store(address_in(p, "lse", 4, **place), state.lse(), where=stores_lse)


_COMPACT = Vectors(VECTOR_VALUES, load_compact, _store)
