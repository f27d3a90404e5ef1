"""Plans the order of work items under masks in arrays (kernels/common/work_order.py)."""

from ..._catalog import Kernel
from ..._plan import Argument
from ..core.arguments import mask_arguments, pattern_arguments
from ..core.builder import PlanBuilder, ceil_div
from ..core.problem import Problem
from ..core.tiling import Tiling
from .splits import count_resident

_FAMILY = "work_order"
_UNORDERED: dict[str, Argument] = {"work_order": 0, "first_ordered": 0, "work_items": 0}


def plan_order(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling
) -> dict[str, Argument]:
    """Launches the kernels that write the order, and returns the forward kernel's arguments.

    There is none if a table of sequences gives one, if all items run at once, or if the build or
    the workspace has no means. It changes no result.
    """
    if not problem.mask.has_arrays or tiling.arguments["sequence_table"]:
        return _UNORDERED
    items, resident = tiling.most_tiles * tiling.head_sets, count_resident(builder, kernel)
    if items <= resident or not builder.has_family(_FAMILY):
        return _UNORDERED
    ordering = builder.kernel(_FAMILY)
    count = min(items, ordering.size("most_items"))
    if not builder.has_room(4 * (1 + count)):
        return _UNORDERED
    order = builder.scratch((1 + count,), "int32").address
    own: dict[str, Argument] = {
        "work_order": order,
        "first_ordered": items - count,
        "work_items": items,
    }
    arguments = tiling.arguments | own | mask_arguments(problem) | pattern_arguments(problem.mask)
    for sorts, grid in enumerate((ceil_div(count, ordering.threads // 32), 1)):
        step = arguments | {"sorts": sorts, "resident_blocks": resident}
        builder.launch(ordering, grid, step, feeds=order)
    return own
