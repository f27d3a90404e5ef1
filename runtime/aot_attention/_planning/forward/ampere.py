"""Plans the Ampere forward kernel: one block for each tile of queries."""

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..core.arguments import (
    dropout_arguments,
    mask_arguments,
    modifier_arguments,
    output_arguments,
    paging_arguments,
    pattern_arguments,
    scale_arguments,
    strided,
)
from ..core.builder import PlanBuilder, ceil_div
from ..core.problem import UNBOUNDED, Problem
from ..core.tiling import Tiling
from .order import plan_order
from .splits import planned_tiles

_MOST_BLOCKS = 2**31 - 1


def plan_ampere(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> None:
    with planned_tiles(builder, problem, kernel) as tiling:
        _launch(builder, problem, kernel, tiling)


def _launch(builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling) -> None:
    blocks = tiling.most_tiles * tiling.head_sets
    if blocks > _MOST_BLOCKS:
        raise Unsupported(f"the call needs {blocks} blocks, over a grid's limit: divide the batch")
    bias = problem.scores.bias
    arguments = {
        **strided("q", problem.q, "batch", "row", "head"),
        **strided("k", problem.k, "batch", "row", "head"),
        **strided("v", problem.v, "batch", "row", "head"),
        **tiling.arguments,
        **mask_arguments(problem),
        **pattern_arguments(problem.mask),
        **plan_order(builder, problem, kernel, tiling),
        **dropout_arguments(problem.dropout),
        **scale_arguments(problem.scores),
        **modifier_arguments(problem.scores),
        **paging_arguments(problem.page_table, problem.k),
        **output_arguments(problem),
        "key_width": problem.k.shape[3],
        "value_width": problem.v.shape[3],
        "kv_bytes": problem.k.item_bytes,
        "bias_is_aligned": int(bias is not None and bias.has_aligned_rows),
        "keeps_order": int(problem.is_invariant),
        "group_sets": ceil_div(problem.group, tiling.tile_heads),
        "tile_heads_inverse": ceil_div(2**16, tiling.tile_heads),
        "section_streams": _section_streams(builder, problem, tiling),
    }
    builder.launch(kernel, blocks, arguments)


def _section_streams(builder: PlanBuilder, problem: Problem, tiling: Tiling) -> int:
    """How many head sets run side by side, longest tiles first. It changes no result."""
    kv_heads = problem.k.shape[2]
    sharing = tiling.head_sets // kv_heads  # head sets that read one KV head
    if problem.mask.right == UNBOUNDED:
        return sharing
    keys = problem.key_capacity
    if problem.is_packed and problem.page_table is None:
        keys //= max(problem.q.shape[0], 1)
    head_bytes = max(keys, 1) * (problem.k.shape[3] + problem.v.shape[3]) * problem.k.item_bytes
    heads = int(builder.device.l2_bytes * builder.heuristics.section_l2_share) // head_bytes
    return sharing * max(min(heads, problem.q.shape[0] * kv_heads), 1)
