"""Chooses the forward kernel, and hands the problem to the planner of its family."""

from collections.abc import Iterator, Sequence
from functools import partial

from ..._catalog import Kernel
from ..._plan import Load
from ..core.builder import PlanBuilder, ceil_div
from ..core.load import busiest, mean_steps
from ..core.problem import Problem
from ..core.selection import any_with, candidates_for, cheapest
from ..core.tiling import choose_tile_heads
from .ampere import plan_ampere
from .hopper import plan_hopper
from .mma import plan_mma

_PLANNERS = {"forward_hopper": plan_hopper, "forward_ampere": plan_ampere, "forward_mma": plan_mma}
_SMALL_TILE = 64  # rows of the Hopper variants that run several thread blocks on a multiprocessor


def launch_forward(builder: PlanBuilder, problem: Problem) -> None:
    kernel = _choose_kernel(builder, problem)
    _PLANNERS[kernel.family](builder, problem, kernel)


def _choose_kernel(builder: PlanBuilder, problem: Problem) -> Kernel:
    """Neither the batch nor the number of keys plays a part, so a request's bits ignore them."""
    batch, queries, heads, _ = problem.q.shape
    mask, heuristics = problem.mask, builder.heuristics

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

    def row_cost(kernel: Kernel) -> float:
        """Of all the rows of a group's tiles, used or not, for each key."""
        columns = kernel.size("head_dim") + kernel.size("value_dim") + heuristics.softmax_columns
        return deciding(kernel).tile * kernel.size("tile_rows") * columns

    kernels = candidates_for(builder.device, problem, *_PLANNERS)
    least = row_cost(cheapest(kernels, deciding))
    for other, slowdown in _lower_tiles(builder, problem, kernels):
        if (cost := row_cost(other) * slowdown) < least:
            kernels, least = (other, *kernels), cost
    return builder.choose(kernels, load, None if problem.is_packed else deciding)


def _lower_tiles(
    builder: PlanBuilder, problem: Problem, usual: Sequence[Kernel]
) -> Iterator[tuple[Kernel, float]]:
    """Variants whose tiles may have fewer empty rows, each with what a row then costs.

    Packed calls, whose lengths are unknown, have none, and nor have those that serve a cache.
    """
    if problem.is_packed or problem.page_table is not None or problem.most_splits is None:
        return
    heuristics, mask, (_, queries, _, dim) = builder.heuristics, problem.mask, problem.q.shape
    find = partial(any_with, builder.device, problem, "forward_hopper")
    wider = find(tile_rows=2 * _SMALL_TILE)
    # No tuned costs weigh an FP8 cache's two tiles.
    weighed = usual[:1] if problem.k.item_bytes == 1 else usual
    if wider and wider not in weighed and problem.q.item_bytes == 2:
        yield wider, heuristics.wider_kernel_cost
    small = find(tile_rows=_SMALL_TILE)
    # Its thread blocks would spread over a margin too.
    if small is None or builder.call.options.get("sm_margin"):
        return
    if mask.block_mask is not None and mask.mask_block == _SMALL_TILE and small in usual:
        yield small, 0.0  # A larger tile would multiply hidden blocks.
    # Small tiles load K and V twice as often, which doubles the time if rows end inside sectors.
    elif dim % 16 == 0 or queries <= _SMALL_TILE:
        is_narrow = small.size("head_dim") <= 64
        yield small, heuristics.narrow_small_tile_cost if is_narrow else heuristics.small_tile_cost
