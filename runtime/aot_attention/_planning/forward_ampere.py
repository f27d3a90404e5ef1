"""Plans the Ampere forward kernel: one block for each tile of queries."""

from .._catalog import Kernel
from .._errors import Unsupported
from .arguments import (
    mask_arguments,
    modifier_arguments,
    output_arguments,
    paging_arguments,
    scale_arguments,
    strided,
)
from .builder import PlanBuilder
from .problem import Problem
from .tiling import plan_tiling


def plan_ampere(builder: PlanBuilder, problem: Problem) -> None:
    kernel = _choose_kernel(builder, problem)
    tiling = plan_tiling(builder, problem, kernel.size("tile_rows"))
    arguments = {
        **strided("q", problem.q, "batch", "row", "head"),
        **strided("k", problem.k, "batch", "row", "head"),
        **strided("v", problem.v, "batch", "row", "head"),
        **tiling.arguments,
        **mask_arguments(problem),
        **scale_arguments(problem.scores),
        **modifier_arguments(problem.scores),
        **paging_arguments(problem),
        **output_arguments(problem),
    }
    builder.launch(kernel, tiling.most_tiles * tiling.head_sets, arguments)


def _choose_kernel(builder: PlanBuilder, problem: Problem) -> Kernel:
    for kernel in builder.device.catalog.family("forward_ampere", "sm_80"):
        if kernel.config["dtype"] == problem.q.dtype and (
            kernel.size("head_dim") >= problem.q.shape[3]
            and kernel.size("value_dim") >= problem.v.shape[3]
        ):
            return kernel
    raise Unsupported("this build has no forward_ampere kernel for this call")
