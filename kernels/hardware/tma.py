"""TMA: loads of a tensor map's boxes, and bulk copies and reductions of plain bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from aot_build.declaration import Parameters, ParameterType

from . import ptx

_ROW_AXIS = 2**30
_LONGEST_BOX = 256
# Results of createpolicy, for all of a load's lines. With its evict_normal in place of the second,
# dense prefill took 5% longer on an H200.
_EVICT_FIRST, _NO_POLICY = 0x12F0000000000000, 0x1000000000000000


def _descriptor(tensor_map: Any) -> Int64:
    return Int64(tensor_map.get_ptr().toint())


def prefetch_descriptor(tensor_map: Any) -> None:
    ptx.asm("prefetch.tensormap [$0];", [], _descriptor(tensor_map))


def cache_policy(evicts_first: Boolean) -> Int64:
    """For data that is read once, L2 should evict it before anything else."""
    return ptx.select(evicts_first, Int64(_EVICT_FIRST), _NO_POLICY)


def load_box(
    tensor_map: Any,
    corner: Sequence[Int32 | int],
    target: Int32,
    barrier: Int32,
    *,
    policy: Int64 | None = None,
    cluster: int = 1,
) -> None:
    """With a cluster, the box goes to the same place in each of its thread blocks."""
    rank, operands = len(corner), [target, _descriptor(tensor_map), barrier, *corner]
    opcode = (
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
    )
    places = f"[$0], [$1, {ptx.registers(3, rank)}], [$2]"
    if cluster > 1:
        opcode, places = f"{opcode}.multicast::cluster", f"{places}, ranks"
    if policy is not None:
        opcode, places = f"{opcode}.L2::cache_hint", f"{places}, ${len(operands)}"
        operands.append(policy)
    text = f"{opcode} {places};"
    if cluster > 1:
        text = f"{{ .reg .b16 ranks; mov.b16 ranks, {2**cluster - 1}; {text} }}"
    ptx.asm(text, [], *operands)


def load_bulk(target: Int32, source: Int64, size: int, barrier: Int32) -> None:
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx.asm(text, [], target, source, size, barrier)


def store_bulk(target: Int64, source: Int32, size: int) -> None:
    ptx.asm("cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;", [], target, source, size)


def add_bulk(target: Int64, source: Int32, size: int) -> None:
    """Starts to add floats in shared memory to floats in global memory."""
    text = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;"
    ptx.asm(text, [], target, source, size)


def commit_bulk() -> None:
    ptx.asm("cp.async.bulk.commit_group;", [])


def await_bulk(*, reads_only: bool = False, pending: int = 0) -> None:
    """Waits for this thread's committed operations, or only until they have read their source.

    The last `pending` groups of them may go on.
    """
    ptx.asm(f"cp.async.bulk.wait_group{'.read' * reads_only} {pending};", [])


def prefetch_box(tensor_map: Any, corner: Sequence[Int32 | int]) -> None:
    """Brings a box into L2."""
    rank = len(corner)
    text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global.tile [$0, {ptx.registers(1, rank)}];"
    ptx.asm(text, [], _descriptor(tensor_map), *corner)


def rows_map(name: str) -> dict[str, ParameterType]:
    """The parameters of a map that `load_rows` reads."""
    return {f"{name}_map": "tensor_map", f"{name}_row_step": "i32", f"{name}_head_step": "i32"}


class RowRun(NamedTuple):
    """`count` rows of one head from row `first` on. A count under 1 or over the box is fine."""

    first: Int32
    count: Int32
    head: Int32 | int
    batch: Int32 | int  # or page


def load_rows(
    p: Parameters,
    name: str,
    column: Int32 | int,
    run: RowRun,
    target: Int32,
    barrier: Int32,
    policy: Int64 | None = None,
) -> None:
    """Loads one box: the run's rows, and zeros after them."""
    corner = rows_corner(p, name, column, run)
    load_box(getattr(p, f"{name}_map"), corner, target, barrier, policy=policy)


def rows_corner(p: Parameters, name: str, column: Int32 | int, run: RowRun) -> tuple[Any, ...]:
    """TMA clips only at a map's bounds, and rows past a sequence's end may hold NaN.

    So the map's axes are (column, row, wrap, place, batch). `row` is 2^30 long and the box starts
    `count` before its end, which does the clipping. `place` counts rows and heads together, and
    says where the run ends. `wrap` takes the 2^30 rows off again, modulo 2^64: moving the base
    back instead would fault, since TMA reads from the base for every row that it fills with zeros.
    """
    count = ptx.clamp(run.count, 0, _LONGEST_BOX)
    place = (run.first + count) * getattr(p, f"{name}_row_step")
    place += run.head * getattr(p, f"{name}_head_step")
    return column, _ROW_AXIS - count, _ROW_AXIS, place, run.batch
