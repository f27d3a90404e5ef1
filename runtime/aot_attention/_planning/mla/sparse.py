"""Plans `sparse_mla`, in which each token is a request of its own."""

from ..._plan import Call, Plan
from ..core.builder import PlanBuilder
from ..core.staging import writable
from ..reading.checks import exact, required
from ..reading.options import FLOATS, read_results
from .launch import plan_kernels
from .operands import check_scale, read_cache, read_queries, stage_queries
from .problem import LatentProblem


def plan_sparse_mla(call: Call) -> Plan:
    builder = PlanBuilder(call)
    check_scale(builder)
    q_latent, q_rope = read_queries(builder, ("tokens", "heads"))
    tokens, heads, _ = q_latent.shape
    cache = read_cache(builder, q_latent, is_paged=True)
    slots = required(builder, "indices", ("tokens", "slots")).shape[1]
    indices = exact(builder, "indices", (tokens, slots), "int32")
    counts = exact(builder, "counts", (tokens,), "int32")
    sinks = exact(builder, "sinks", (heads,), *FLOATS)
    out, lse = read_results(builder, q_latent.shape, q_latent.dtype, (heads, tokens))
    if 0 in out.shape:
        return builder.finish()

    if lse is not None:
        lse = lse._replace(shape=lse.shape[::-1], strides=lse.strides[::-1]).with_axis(2, 1)
    q_latent = stage_queries(builder, q_latent).with_axis(1, 1)
    q_rope = q_rope and stage_queries(builder, q_rope).with_axis(1, 1)
    with writable(builder, out) as target:
        out = target.with_axis(1, 1)
        problem = LatentProblem(q_latent, q_rope, cache, out, lse, sinks, counts, indices)
        plan_kernels(builder, problem._replace(is_sparse=True))
    return builder.finish()
