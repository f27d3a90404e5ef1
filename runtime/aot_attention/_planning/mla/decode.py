"""Plans `mla_decode`: its checks, and copies of the queries and output where they need one."""

from ..._errors import InvalidArgument, Unsupported
from ..._plan import Call, Plan
from ..core.builder import PlanBuilder
from ..core.problem import UNBOUNDED
from ..core.staging import writable
from ..core.view import View
from ..reading.checks import exact, flag, read_offsets
from ..reading.operands import read_page_table, read_splits
from ..reading.options import FLOATS, read_results
from .launch import plan_kernels
from .operands import check_scale, read_cache, read_queries, stage_queries
from .problem import LatentProblem


def plan_mla_decode(call: Call) -> Plan:
    builder = PlanBuilder(call)
    check_scale(builder)
    offsets = read_offsets(builder, "cu_seqlens_q") if "cu_seqlens_q" in call.arrays else None
    axes = ("batch", "seqlen_q", "heads") if offsets is None else ("tokens", "heads")
    q_latent, q_rope = read_queries(builder, axes)
    *outer, tokens, heads, _ = q_latent.shape
    batch = outer[0] if offsets is None else offsets.shape[0] - 1
    page_table = read_page_table(builder, batch)
    cache = read_cache(builder, q_latent, is_paged=page_table is not None)
    if page_table is None and cache.latent.shape[0] != batch:
        raise InvalidArgument(
            f"{'q_latent' if offsets is None else 'cu_seqlens_q'} has a batch of {batch}, but "
            f"latent_cache has {cache.latent.shape[0]}. A paged cache needs page_table."
        )
    lengths = exact(builder, "cache_seqlens", (batch,), "int32")
    sinks = exact(builder, "sinks", (heads,), *FLOATS)
    causal, splits = flag("causal", builder.option("causal")), read_splits(builder)
    out, lse = read_results(builder, q_latent.shape, q_latent.dtype, (*outer, heads, tokens))
    if 0 in out.shape:
        return builder.finish()

    def batched(view: View) -> View:
        """With no sequence at all, the packed rows still need an entry to be written in."""
        return view if offsets is None else view.with_axis(0, max(batch, 1))

    q_latent = batched(stage_queries(builder, q_latent))
    q_rope = q_rope and batched(stage_queries(builder, q_rope))
    with writable(builder, out) as target:
        problem = LatentProblem(
            q_latent, q_rope, cache, batched(target), lse and batched(lse), sinks,
            lengths if batch else None, page_table, offsets, causal, splits,
        )  # fmt: skip
        if problem.capacity >= UNBOUNDED:
            raise Unsupported(
                f"page_table has room for {problem.capacity} keys a request: pass its first "
                "columns only, with room for under 2^30"
            )
        plan_kernels(builder, problem)
    return builder.finish()
