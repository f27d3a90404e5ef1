"""Chooses the forward kernel, and hands the problem to the planner of its family."""

from ..._catalog import Kernel
from ..._plan import Load
from ..core.builder import PlanBuilder, ceil_div
from ..core.load import busiest, mean_steps
from ..core.problem import Problem
from ..core.selection import candidates_for
from ..core.tiling import choose_tile_heads
from .ampere import plan_ampere
from .hopper import plan_hopper
from .mma import plan_mma

_PLANNERS = {"forward_hopper": plan_hopper, "forward_ampere": plan_ampere, "forward_mma": plan_mma}


def launch_forward(builder: PlanBuilder, problem: Problem) -> None:
    kernel = _choose_kernel(builder, problem)
    _PLANNERS[kernel.family](builder, problem, kernel)


def _choose_kernel(builder: PlanBuilder, problem: Problem) -> Kernel:
    """Neither the batch nor the number of keys plays a part, so a request's bits ignore them."""
    batch, queries, heads, _ = problem.q.shape
    mask = problem.mask

    def group_load(kernel: Kernel, queries: int, keys: int) -> Load:
        """Of one GQA group of one sequence."""
        tile_heads = choose_tile_heads(problem, kernel.size("tile_rows"))
        tokens = kernel.size("tile_rows") // tile_heads
        tiles = ceil_div(queries, tokens) * ceil_div(problem.group, tile_heads)
        steps = mean_steps(mask, queries, keys, tokens, kernel.size("tile_keys"))
        return Load(0, tiles, tiles * steps)

    def load(kernel: Kernel) -> Load:
        sharing = max(batch, 1) if problem.is_packed else 1
        keys = problem.key_capacity // (1 if problem.page_table else sharing)
        group = group_load(kernel, ceil_div(queries, sharing), keys)
        tiles = int(group.tile) * batch * heads // problem.group
        steps = group.step / group.tile
        are_equal = not mask.is_bounded and problem.lengths is None
        return busiest(tiles, steps, builder.device.multiprocessors, are_equal)

    def deciding(kernel: Kernel) -> Load:
        return group_load(kernel, queries, queries)

    kernels = candidates_for(builder.device, problem, *_PLANNERS)
    return builder.choose(kernels, load, None if problem.is_packed else deciding)
