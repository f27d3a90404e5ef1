"""Plans the forward kernel for float32 and for the widest heads: one block for each tile."""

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
from ..core.builder import PlanBuilder
from ..core.problem import UNBOUNDED, Problem
from .splits import planned_tiles


def plan_mma(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> None:
    key_width, value_width, size = problem.k.shape[3], problem.v.shape[3], problem.k.item_bytes
    cached_bytes = int(builder.device.l2_bytes * builder.heuristics.forward_l2_share)
    with planned_tiles(builder, problem, kernel) as tiling:
        blocks = tiling.most_tiles * tiling.head_sets
        if blocks >= UNBOUNDED:
            raise Unsupported(f"the call has {blocks} tiles; divide it into calls of under 2^30")
        arguments = {
            **strided("q", problem.q, "batch", "row", "head"),
            **strided("k", problem.k, "batch", "row", "head"),
            **strided("v", problem.v, "batch", "row", "head"),
            **tiling.arguments,
            **mask_arguments(problem),
            **pattern_arguments(problem.mask),
            **scale_arguments(problem.scores),
            **modifier_arguments(problem.scores),
            **dropout_arguments(problem.dropout),
            **paging_arguments(problem.page_table, problem.k),
            **output_arguments(problem),
            "key_width": key_width,
            "value_width": value_width,
            "kv_bytes": size,
            "cached_keys": cached_bytes // ((key_width + value_width) * size),
        }
        builder.launch(kernel, blocks, arguments)
