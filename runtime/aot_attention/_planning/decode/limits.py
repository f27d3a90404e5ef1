"""Where the Hopper forward kernel serves short requests as well as the decode kernel, or better."""

from ..core.builder import PlanBuilder
from ..core.problem import Problem

_WIDEST_HOPPER_HEAD = 256  # Wider heads have only the `forward_mma` family.


def forward_suits_decodes(builder: PlanBuilder, problem: Problem) -> bool:
    """Whether it reads a cache at the memory's speed, however few rows of a tile are used."""
    return _has_fast_forward(builder, problem) and problem.k.dtype == problem.q.dtype


def outgrows_decode(builder: PlanBuilder, problem: Problem, tokens: int) -> bool:
    """Whether the decode kernel's products would take longer than the forward kernel's."""
    rows = tokens * (1 if problem.pack_gqa is False else problem.group)
    return rows > builder.heuristics.decode_faster_rows and _has_fast_forward(builder, problem)


def _has_fast_forward(builder: PlanBuilder, problem: Problem) -> bool:
    return (
        builder.heuristics.forward_hides_padding
        and max(problem.q.shape[3], problem.v.shape[3]) <= _WIDEST_HOPPER_HEAD
    )
