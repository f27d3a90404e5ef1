"""Plans how the forward kernels find their work, and split-KV.

The host never reads a length, so it only reserves room. A batch with few tiles is cut into equal
shares by the Hopper kernel itself (kernels/common/split_kv.py). Otherwise the kernel that writes
the tables decides how often each sequence is split (kernels/common/split_table.py). Either way, the
combine kernel finds out on the GPU whether it has any work.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..._catalog import Kernel
from ..._plan import Argument
from ..core.arguments import output_arguments
from ..core.builder import PlanBuilder, ceil_div
from ..core.items import DTYPE_CODES
from ..core.problem import UNBOUNDED, Problem
from ..core.split_kv import (
    Workload,
    can_cut_freely,
    plan_combine,
    plan_large_combine,
    plan_split_kv,
    resident_blocks,
)
from ..core.tiling import Tiling, entry_arguments, plan_table, plan_tiling
from ..reading.operands import MAX_SPLITS

_TABLE, _COMBINE = "split_table", "forward_combine"
_LARGE_COMBINE = "large_combine"
_UNSPLIT = dict.fromkeys(("split_table", "partial_outs", "partial_lses", "partial_rows"), 0)
_NO_SHARES = {
    **dict.fromkeys(("split_records", "requests", "partitions", "split_cost", "least_share"), 0),
    **dict.fromkeys(("skipped_tokens", "most_keys", "least_aligned_blocks"), 0),
}


class _Room(NamedTuple):
    most_splits: int  # of one sequence
    slots: int  # of the partial results; each holds one split of one token, for all heads
    spare_tiles: int  # that splits may add


@contextmanager
def planned_tiles(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> Iterator[Tiling]:
    """Surrounds the forward kernel's launch with those of its tables and its combine."""
    tiling = plan_tiling(problem, kernel.size("tile_rows"))
    if work := _find_shares(builder, problem, kernel, tiling):
        yield from _with_shares(builder, problem, kernel, tiling, work)
    else:
        tiling = tiling._replace(arguments=_NO_SHARES | tiling.arguments)
        yield from _with_tables(builder, problem, kernel, tiling)


def _find_shares(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling
) -> Workload | None:
    """None unless the kernel can cut the batch into shares, and that is likely to be faster."""
    if problem.most_splits is not None or "partitions" not in kernel.parameters:
        return None
    batch, rows = problem.q.shape[:2]
    heuristics, multiprocessors = builder.heuristics, builder.device.multiprocessors
    partitions, tile_keys = multiprocessors // tiling.head_sets, kernel.size("tile_keys")
    spread = min(heuristics.shares_requests_each * partitions, heuristics.shares_most_requests)
    if not 0 < batch <= max(heuristics.shares_few_requests, spread):
        return None
    combine = "decode_combine" if _short_tokens(builder, problem, tiling) else _LARGE_COMBINE
    if not builder.has_family(combine):
        return None
    if partitions * tiling.head_sets < heuristics.shares_full_wave * multiprocessors:
        return None
    tiles = ceil_div(rows, tiling.tile_tokens)
    beyond_one_each = tiles if problem.is_packed else batch * (tiles - 1)
    if beyond_one_each > heuristics.shares_most_waves * partitions:
        return None
    work = Workload(
        most_blocks=ceil_div(problem.most_keys(tiling.tile_tokens), tile_keys),
        partitions=partitions,
        splits=None,
        split_cost=heuristics.shares_split_cost,
        least_share=ceil_div(heuristics.shares_least_keys, tile_keys),
        combine=combine,
        most_tiles=tiles,
    )
    return work if can_cut_freely(builder, work, _tile_shape(problem, tiling)) else None


def _short_tokens(builder: PlanBuilder, problem: Problem, tiling: Tiling) -> int | None:
    """The tokens of a request, if the batch looks like decodes or drafts, with no prompt."""
    few = builder.heuristics.packed_decode_rows // tiling.tile_heads
    most = problem.likely_most_tokens
    return problem.equal_tokens(few) or (most if most <= few else None)


def _tile_shape(problem: Problem, tiling: Tiling) -> tuple[int, ...]:
    return (tiling.records, tiling.tile_tokens, *problem.out.shape[2:])


def _with_shares(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling, work: Workload
) -> Iterator[Tiling]:
    split_kv = plan_split_kv(builder, work, _tile_shape(problem, tiling))
    heads, room = problem.out.shape[2], builder.heuristics.shares_l2_share * builder.device.l2_bytes
    key_bytes = (
        problem.k.shape[2] * (problem.k.shape[3] + problem.v.shape[3]) * problem.k.item_bytes
    )
    arguments = {
        **tiling.arguments,
        **split_kv.arguments,
        "split_table": 0,
        "partial_rows": heads,  # The forward kernel counts slots in tokens.
        "least_aligned_blocks": ceil_div(int(room), key_bytes * kernel.size("tile_keys")),
        "skipped_tokens": problem.skipped_tokens,
        "most_keys": problem.most_keys(tiling.tile_tokens),
    }
    yield tiling._replace(most_tiles=split_kv.partitions, arguments=arguments)
    if tokens := _short_tokens(builder, problem, tiling):
        plan_combine(builder, split_kv, problem.out, problem.lse, tokens)
    else:
        plan_large_combine(
            builder, work.combine, split_kv, problem.out, problem.lse, tiling.tile_tokens
        )


def _with_tables(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling
) -> Iterator[Tiling]:
    room = _find_room(builder, problem, kernel, tiling)
    if room is None:
        builder.excuse("num_splits")  # It is an upper bound.
        arguments = tiling.arguments | _UNSPLIT
        if problem.lengths is not None:
            table = arguments | _sequence_arguments(problem, tiling.most_tiles)
            arguments["sequence_table"] = plan_table(builder, tiling.records, table)
        yield tiling._replace(arguments=arguments)
        return

    heads, dim = problem.out.shape[2:]
    words = builder.kernel(_TABLE).size("record_words")
    arguments = tiling.arguments | {
        "split_table": builder.scratch((1 + tiling.records, words), "int32").address,
        "partial_outs": builder.scratch((room.slots, heads, dim), "float32").address,
        "partial_lses": builder.scratch((room.slots, heads), "float32").address,
        "partial_rows": heads,
    }
    most_tiles = tiling.most_tiles + room.spare_tiles
    table = arguments | room._asdict() | _sequence_arguments(problem, most_tiles)
    table |= _policy_arguments(builder, problem, kernel, tiling)
    arguments["sequence_table"] = plan_table(builder, tiling.records, table, _TABLE)
    yield tiling._replace(most_tiles=most_tiles, arguments=arguments)

    combine = builder.kernel(_COMBINE)
    grid = builder.device.multiprocessors * combine.size("min_blocks")
    arguments = (
        arguments | output_arguments(problem) | {"out_dtype": DTYPE_CODES[problem.out.dtype]}
    )
    builder.launch(combine, grid, arguments)


def _find_room(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling
) -> _Room | None:
    """None if no sequence can gain from splits, or the workspace or the build has no means."""
    if problem.most_splits == 1 or not (
        builder.has_family(_TABLE) and builder.has_family(_COMBINE)
    ):
        return None
    batch, rows, heads, dim = problem.out.shape
    table, heuristics = builder.kernel(_TABLE), builder.heuristics
    tokens, keys = rows * (1 if problem.is_packed else batch), problem.most_keys(tiling.tile_tokens)
    wave = ceil_div(count_resident(builder, kernel), tiling.head_sets)  # in token tiles

    if not batch:
        return None
    if problem.most_splits is None:
        splits = min(ceil_div(keys, heuristics.least_split_keys), MAX_SPLITS)
        slots = min(tokens * splits, heuristics.partial_waves * wave * tiling.tile_tokens)
        # The combine kernel counts a sequence's threads in 32 bits, with up to 16 for four columns.
        slots = min(slots, UNBOUNDED // (4 * heads * dim))
        slots = _slots_that_fit(builder, problem, tiling, slots)
        if splits < 2 or slots < 2 or batch > table.size("most_sequences"):
            return None
        return _Room(splits, slots, heuristics.added_waves * wave)

    # This bound is no tighter than the kernel's own rule, so the batch changes no sequence's bits.
    splits, tile_keys = min(problem.most_splits, wave), kernel.size("tile_keys")
    least = ceil_div(heuristics.least_own_split_keys, tile_keys)
    if not problem.is_packed:
        tile_rows = min(rows, tiling.tile_tokens) * tiling.tile_heads
        least = max(least, tile_rows * heuristics.least_own_split_keys_per_row // tile_keys - 1)
        splits = min(splits, wave // ceil_div(rows, tiling.tile_tokens))
    splits = min(splits, ceil_div(keys, tile_keys) // least)
    # A sequence that is split fills at most one wave.
    slots = min(tokens * splits, batch * wave * tiling.tile_tokens)
    fitting = _slots_that_fit(builder, problem, tiling, min(slots, UNBOUNDED - 1))
    if fitting < slots:
        splits, slots = fitting // tokens, fitting
    if splits < 2:
        return None
    return _Room(splits, slots, min(tiling.most_tiles * (splits - 1), batch * wave))


def _slots_that_fit(builder: PlanBuilder, problem: Problem, tiling: Tiling, slots: int) -> int:
    """At most `slots`, for the arrays of `planned_tiles` in their order."""
    heads, dim = problem.out.shape[2:]
    table = (1 + tiling.records) * builder.kernel(_TABLE).size("record_words") * 4

    def overflows(count: int) -> bool:
        return not builder.has_room(table, count * heads * dim * 4, count * heads * 4, table)

    return bisect_left(range(1, slots), True, key=overflows) if overflows(slots) else slots


def count_resident(builder: PlanBuilder, kernel: Kernel) -> int:
    each = resident_blocks(builder.device, kernel) if "min_blocks" in kernel.config else 1
    return builder.device.multiprocessors * each


def _sequence_arguments(problem: Problem, most_tiles: int) -> dict[str, Argument]:
    skipped = problem.skipped_tokens
    return {**entry_arguments(problem), "most_tiles": most_tiles, "skipped_tokens": skipped}


def _policy_arguments(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling
) -> dict[str, Argument]:
    """kernels/support/splitting.py explains these."""
    heuristics, tile_keys = builder.heuristics, kernel.size("tile_keys")
    by_batch = problem.most_splits is None
    least_keys = heuristics.least_split_keys if by_batch else heuristics.least_own_split_keys
    return {
        "by_batch": int(by_batch),
        "tile_keys": tile_keys,
        "slot_vectors": problem.out.shape[2] * problem.out.shape[3] // 4,
        "most_keys": problem.most_keys(tiling.tile_tokens),
        "is_causal": int(problem.mask.right < UNBOUNDED),
        "resident_blocks": count_resident(builder, kernel),
        "least_blocks": ceil_div(least_keys, tile_keys),
        "least_blocks_per_row": heuristics.least_own_split_keys_per_row / tile_keys,
        "item_cost": heuristics.item_cost,
        "partial_row_cost": heuristics.partial_row_cost,
        "combine_cost": heuristics.combine_cost,
    }
