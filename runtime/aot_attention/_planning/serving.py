"""Divides a call against a cache between the decode and forward kernels, by its shapes alone.

Each kernel reads the lengths and finds its own requests, so any plan is right for any mix.
"""

from .._catalog import Kernel
from .._errors import Unsupported
from .._plan import Call, Plan
from .core.builder import PlanBuilder
from .core.problem import Problem
from .core.selection import candidates_for
from .decode.launch import plan_packed_decode
from .decode.limits import forward_suits_decodes, outgrows_decode
from .forward.attention import plan_forward, read_varlen


def plan_attention_varlen(call: Call) -> Plan:
    builder = PlanBuilder(call)
    problem = read_varlen(builder)
    taken = _plan_short_requests(builder, problem)
    if not taken or taken < problem.q.shape[1]:
        problem = problem._replace(skipped_tokens=taken)
        plan_forward(builder, problem, is_cache=problem.page_table is not None)
    return builder.finish()


def _plan_short_requests(builder: PlanBuilder, problem: Problem) -> int:
    """Plans the decode kernel for the requests of up to some tokens. Returns that number, or 0."""
    kernel = _decode_kernel(builder, problem)
    if kernel is None or outgrows_decode(builder, problem, 1):
        return 0
    (batch, tokens), heuristics = problem.q.shape[:2], builder.heuristics

    def filling_warps(count: int) -> int:
        """As many tokens as fit the warps that `count` tokens need."""
        rows = kernel.size("warp_rows")
        while rows < count * problem.group:
            rows *= 2
        return rows // problem.group

    few = max(heuristics.packed_decode_rows // problem.group, 1)
    if problem.likely_most_tokens <= few:
        tile_tokens = filling_warps(problem.likely_most_tokens)
        if tokens <= kernel.size("most_tiles") * tile_tokens:
            return tokens * plan_packed_decode(builder, problem, kernel, tile_tokens, tokens)
    if batch < heuristics.least_parted_requests or forward_suits_decodes(builder, problem):
        return 0
    tile_tokens = filling_warps(problem.equal_tokens(few) or 1)
    return tile_tokens * plan_packed_decode(builder, problem, kernel, tile_tokens, tile_tokens)


def _decode_kernel(builder: PlanBuilder, problem: Problem) -> Kernel | None:
    """None for a call that only the forward kernel can serve, or whose bits must be its own."""
    operands = problem.q, problem.k, problem.v, problem.out
    if (
        problem.page_table is None
        or problem.most_splits is not None
        or problem.dropout is not None
        or problem.mask.has_arrays
        or (problem.lengths and problem.lengths.seqused_q)
        or not all(view.is_vectorized and all(view.shape) for view in operands)
        or not (problem.key_capacity and builder.has_family("decode_combine"))
    ):
        return None
    try:
        return candidates_for(builder.device, problem, "decode")[0]
    except Unsupported:
        return None
