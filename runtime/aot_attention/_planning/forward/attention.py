"""Plans `attention` and `attention_varlen`: checks, copies, splits and the choice of schedule."""

import math

from ..._errors import InvalidArgument
from ..._plan import Call, Plan
from ..core.builder import PlanBuilder, round_up
from ..core.copy import plan_copy
from ..core.problem import Lengths, Problem
from ..core.staging import batch_scratch, excuse_absent_keys, stage_inputs
from ..core.view import VECTOR_BYTES
from ..reading.checks import (
    exact,
    required,
)
from ..reading.operands import (
    BATCHED,
    MAX_SPLITS,
    PACKED,
    PAGED,
    check_operands,
    read_packed_lengths,
    read_page_table,
    read_splits,
)
from ..reading.options import (
    output_dtype,
    read_dropout,
    read_mask,
    read_pack_gqa,
    read_results,
    read_scores,
)
from .launch import launch_forward


def plan_attention(call: Call) -> Plan:
    builder = PlanBuilder(call)
    q, k, v = (required(builder, name, BATCHED) for name in "qkv")
    check_operands(q, k, v)
    batch, queries, heads, _ = q.shape
    if k.shape[0] != batch:
        raise InvalidArgument(f"q has a batch of {batch}, but k and v have {k.shape[0]}")
    used = [exact(builder, name, (batch,), "int32") for name in ("seqused_q", "seqused_k")]
    lengths = Lengths(seqused_q=used[0], seqused_k=used[1]) if any(used) else None
    out_shape = (batch, queries, heads, v.shape[3])
    out, lse = read_results(builder, out_shape, output_dtype(q.dtype), (batch, heads, queries))
    mask, scores = read_mask(builder, q, k), read_scores(builder, q, k)
    pack_gqa, dropout = read_pack_gqa(builder), read_dropout(builder)
    # Splitting by a sequence's own lengths keeps its bits the same in any batch.
    problem = Problem(q, k, v, out, lse, mask, scores, lengths, None, pack_gqa, MAX_SPLITS)
    plan_forward(builder, problem._replace(dropout=dropout))
    return builder.finish()


def read_varlen(builder: PlanBuilder) -> Problem:
    """Checks a call of `attention_varlen`, which serving.py plans."""
    paged = "page_table" in builder.call.arrays
    q = required(builder, "q", PACKED)
    k, v = (required(builder, name, PAGED if paged else PACKED) for name in "kv")
    check_operands(q, k, v)
    batch, lengths = read_packed_lengths(builder, paged)
    tokens, heads, _ = q.shape
    out_shape = (tokens, heads, v.shape[-1])
    out, lse = read_results(builder, out_shape, output_dtype(q.dtype), (heads, tokens))

    page_table = read_page_table(builder, batch)
    q, out, lse = q.with_axis(0, batch), out.with_axis(0, batch), lse and lse.with_axis(0, batch)
    if not paged:
        k, v = k.with_axis(0, batch), v.with_axis(0, batch)
    mask, scores = read_mask(builder, q, k), read_scores(builder, q, k)
    pack_gqa, dropout = read_pack_gqa(builder), read_dropout(builder)
    splits = read_splits(builder)
    is_invariant = splits == 1
    if splits is None and not paged and k.shape[1] <= 2 * tokens:
        splits = 1  # With as many queries as keys, as in training, there are tiles enough.
    problem = Problem(q, k, v, out, lse, mask, scores, lengths, page_table, pack_gqa, splits)
    return problem._replace(is_invariant=is_invariant, dropout=dropout)


def plan_forward(builder: PlanBuilder, problem: Problem, *, is_cache: bool = False) -> None:
    """Plans a problem whose arrays still have the caller's layouts."""
    if not math.prod(problem.out.shape[1:]) or not (problem.q.shape[0] or problem.is_packed):
        return
    out = problem.out
    excuse_absent_keys(builder, problem)
    problem = stage_inputs(builder, problem, is_cache).without_empty_pages()
    if out.is_vectorized:
        launch_forward(builder, problem)
    else:
        padded = (*out.shape[:3], round_up(out.shape[3], VECTOR_BYTES // out.item_bytes))
        staged = batch_scratch(builder, problem.is_packed, padded, out.dtype)
        launch_forward(builder, problem._replace(out=staged))
        shape = (1 if problem.is_packed else out.shape[0], *out.shape[1:])
        plan_copy(builder, staged._replace(shape=shape), out._replace(shape=shape))
