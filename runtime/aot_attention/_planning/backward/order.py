"""How the backward pass's tiles of keys are divided and ordered (kernels/backward/tile.py)."""

import math
from typing import NamedTuple

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Argument, Load
from ..core.builder import PlanBuilder, ceil_div
from ..core.load import busiest, mean_steps
from ..core.problem import UNBOUNDED, Lengths, Problem
from ..core.tiling import count_tiles, length_arguments, plan_table


class Grid(NamedTuple):
    blocks: int
    splits: int  # of each GQA group's work; their gradients of k and v are added up afterwards


def packs_keys(problem: Problem) -> bool:
    return problem.lengths is not None and problem.lengths.cu_seqlens_k is not None


def choose_splits(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> int:
    """Into how many equal sets a GQA group is cut, for there to be enough tiles."""
    batch, keys, kv_heads, _ = problem.k.shape
    tiles = (1 if packs_keys(problem) else batch) * ceil_div(keys, kernel.size("tile_keys"))
    waves = builder.heuristics.backward_full_waves * builder.heuristics.backward_least_waves
    wanted = ceil_div(int(waves * builder.device.multiprocessors), tiles * kv_heads)
    group = max(problem.group, 1)
    splits = next((n for n in range(wanted, group) if not group % n), group)
    whole_waves = tiles * kv_heads / builder.device.multiprocessors
    if splits > 1 and problem.mask.is_bounded and whole_waves >= 1:
        # The longest tile of a causal mask has twice the mean one's rows.
        gain = problem.q.shape[1] * group * (1 - whole_waves / 2)
        if gain < builder.heuristics.backward_split_rows * splits * whole_waves:
            return 1
    return splits


def count_load(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> Load:
    """Packed sequences are taken to be of equal length."""
    if not all(problem.k.shape):
        return Load(1, 0, 0)
    batch, keys, kv_heads, _ = problem.k.shape
    keys = ceil_div(keys, batch) if packs_keys(problem) else keys
    queries = ceil_div(problem.q.shape[1], batch if problem.is_packed else 1)
    tile_keys, splits = kernel.size("tile_keys"), choose_splits(builder, problem, kernel)
    steps = mean_steps(problem.mask, keys, queries, tile_keys, kernel.size("tile_rows"))
    tiles = batch * kv_heads * splits * ceil_div(keys, tile_keys)
    are_equal = not problem.mask.is_bounded and problem.lengths is None
    return busiest(tiles, steps * problem.group / splits, builder.device.multiprocessors, are_equal)


def plan_key_tiles(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, splits: int
) -> tuple[int, dict[str, Argument]]:
    """The most tiles that the call can have, and the arguments with which a kernel finds one.

    For ragged sequences, this launches the kernel that writes their table.
    """
    batch, keys, kv_heads, _ = problem.k.shape
    tile_keys, head_sets = kernel.size("tile_keys"), kv_heads * splits
    records, most_tiles = count_tiles(batch, keys, tile_keys, packs_keys(problem))
    if most_tiles * head_sets >= UNBOUNDED:
        raise Unsupported(
            f"the call has {most_tiles * head_sets} tiles; divide it into calls of under 2^30"
        )
    arguments: dict[str, Argument] = {
        "sequence_table": 0,
        "records": records,
        "key_rows": keys,
        "head_sets": head_sets,
        "splits": splits,
        "cached_rows": _cached_rows(builder, problem, splits),
    }
    if problem.lengths is not None:
        # The table's kernel calls the axis that is cut into tiles "queries". Here it is the keys.
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, *_ = problem.lengths
        table = {
            **length_arguments(Lengths(cu_seqlens_k, cu_seqlens_q, seqused_k, seqused_q)),
            "records": records,
            "query_rows": keys,
            "key_rows": problem.q.shape[1],
            "sequences": batch,
            "key_batches": batch,
            "paged": 0,
            "tile_tokens": tile_keys,
            "most_tiles": most_tiles,
        }
        arguments["sequence_table"] = plan_table(builder, records, table)
    return most_tiles * head_sets, arguments


def dense_order(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, grid: Grid, deterministic: bool
) -> dict[str, Argument]:
    """The order in which blocks take the tiles of the dense backward pass.

    A head set is one sequence's share of a GQA group. Sets are taken a section at a time, and
    within a section by tile. With sections of two sets A and B, the order is A0 B0 A1 B1 and so on.
    """
    heuristics, (batch, keys, kv_heads, _) = builder.heuristics, problem.k.shape
    sets, set_heads = max(batch, 1) * kv_heads * grid.splits, problem.group // grid.splits
    cached = _cached_rows(builder, problem, grid.splits) // max(problem.q.shape[1], 1)
    section = 1
    if deterministic:
        section = min(
            max(cached, heuristics.least_ordered_sets), heuristics.most_ordered_sets, sets
        )
    elif not (kernel.size("dq_needs_clearing") or problem.mask.has_arrays):
        section = min(max(math.floor(heuristics.leading_section_share * cached), 1), sets)
    last = 1
    if problem.mask.is_bounded or problem.mask.is_patterned:
        # The last section is wide enough for its short tiles to fill in behind its long ones.
        tiles = ceil_div(keys, kernel.size("tile_keys"))
        last = ceil_div(heuristics.backward_least_waves * grid.blocks, tiles)
        room = math.floor(heuristics.last_section_overflow * cached)
        last = min(last, max(room, heuristics.least_last_sets))
    return {
        "set_heads": set_heads,
        "may_finish_dq": int(_finishing_pays(builder, problem, grid)),
        "section_sets": section,
        "bulk_sets": max(sets - last, 0) // section * section,
        "run_tiles": min(max(2 * set_heads - 1, 1), heuristics.longest_tile_run),
    }


def _finishing_pays(builder: PlanBuilder, problem: Problem, grid: Grid) -> bool:
    """Whether a block's only tile should write grad_q, which saves bytes but lengthens its step."""
    rows = problem.q.shape[1] * problem.group // grid.splits
    is_busy = 2 * grid.blocks > builder.device.multiprocessors
    return is_busy or rows <= builder.heuristics.most_finished_rows


def _cached_rows(builder: PlanBuilder, problem: Problem, splits: int) -> int:
    """The query tokens of one head set whose Q, dO and dq_accum stay in L2."""
    dim, value_dim = problem.k.shape[3], problem.v.shape[3]
    token_bytes = 4 * dim + problem.q.item_bytes * (dim + value_dim)
    row_bytes = max(problem.group // splits, 1) * token_bytes
    return int(builder.device.l2_bytes * builder.heuristics.backward_l2_share) // row_bytes
