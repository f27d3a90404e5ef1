"""Plans `attention_with_kvcache`: its checks, and the choice between decode and prefill kernels."""

import math

from ..._errors import InvalidArgument, Unsupported
from ..._plan import Call, Plan
from ..core.builder import PlanBuilder
from ..core.problem import UNBOUNDED, Lengths, Problem
from ..core.view import View
from ..forward.attention import plan_forward
from ..reading.checks import exact, required
from ..reading.operands import BATCHED, MAX_HEAD_DIM, PAGED, check_operands, read_splits
from ..reading.options import (
    FP8,
    output_dtype,
    read_mask,
    read_pack_gqa,
    read_results,
    read_scores,
)
from .launch import plan_decode
from .limits import outgrows_decode

_CONTIGUOUS = ("batch", "capacity", "kv_heads", "dim")
_VECTORS = ("cache_seqlens", "cache_batch_idx", "cache_leftpad")


def plan_attention_with_kvcache(call: Call) -> Plan:
    builder = PlanBuilder(call)
    problem, splits = _read_problem(builder), read_splits(builder)
    if not math.prod(problem.out.shape):
        return builder.finish()
    tokens, heuristics = problem.q.shape[1], builder.heuristics
    is_short = problem.q.shape[3] <= MAX_HEAD_DIM and (
        tokens <= heuristics.decode_tokens or tokens * problem.group <= heuristics.decode_rows
    )
    if is_short and problem.q.dtype not in (FP8, "float32"):
        prefers_forward = splits is None and outgrows_decode(builder, problem, tokens)
        if prefers_forward and (plan := _forward_with_room(call)):
            return plan
        plan_decode(builder, problem, splits)
    else:
        plan_forward(builder, problem._replace(most_splits=splits), is_cache=True)
    return builder.finish()


def _forward_with_room(call: Call) -> Plan | None:
    """None if the build has no forward variant, or the workspace has no room for all its splits."""
    builder = PlanBuilder(call._replace(workspace_limit=None))
    problem = _read_problem(builder)._replace(most_splits=read_splits(builder))
    try:
        plan_forward(builder, problem, is_cache=True)
    except Unsupported:
        return None
    plan, limit = builder.finish(), call.workspace_limit
    return plan if limit is None or plan.workspace_bytes <= limit else None


def _read_problem(builder: PlanBuilder) -> Problem:
    is_paged = "page_table" in builder.call.arrays
    q = required(builder, "q", BATCHED)
    axes = PAGED if is_paged else _CONTIGUOUS
    k, v = (_addressable(required(builder, name, axes)) for name in ("k_cache", "v_cache"))
    check_operands(q, k, v)
    batch, tokens, heads, _ = q.shape
    used, indices, padding = (exact(builder, name, (batch,), "int32") for name in _VECTORS)
    lengths = Lengths(seqused_k=used, cache_batch_idx=indices, cache_leftpad=padding)
    table = _read_table(builder) if is_paged else None
    rows = table or k
    if rows.shape[0] < (batch if indices is None else min(batch, 1)):
        raise InvalidArgument(
            f"q has a batch of {batch}, but {rows.address.buffer} has {rows.shape[0]} rows: each "
            "request needs its own, or one that cache_batch_idx names"
        )
    out_shape = (batch, tokens, heads, v.shape[3])
    out, lse = read_results(builder, out_shape, output_dtype(q.dtype), (batch, heads, tokens))
    mask, scores = read_mask(builder, q, k), read_scores(builder, q, k)
    pack_gqa = read_pack_gqa(builder)
    given = lengths if any(lengths) else None
    problem = Problem(q, k, v, out, lse, mask, scores, given, table, pack_gqa)
    if problem.key_capacity + tokens >= UNBOUNDED:
        raise Unsupported(
            f"a request has room for {problem.key_capacity} keys; with its {tokens} queries that "
            "must be under 2^30. Pass a narrower cache or page_table."
        )
    return problem


def _addressable(cache: View) -> View:
    """An empty cache may come with any strides, and none of it is read."""
    return cache if all(cache.shape) else cache._replace(strides=(0, 0, 0, 1), misalignment=0)


def _read_table(builder: PlanBuilder) -> View | None:
    table = required(builder, "page_table", ("batch", "max_pages"))
    return exact(builder, "page_table", table.shape, "int32")
