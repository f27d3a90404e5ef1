"""Plans `attention_backward` and `attention_varlen_backward`: checks, results and copies."""

from collections.abc import Callable

from ..._errors import InvalidArgument, Unsupported
from ..._plan import Call, Plan
from ..core.builder import PlanBuilder, round_up
from ..core.copy import plan_copy
from ..core.problem import Lengths, Problem
from ..core.staging import batch_scratch, stage_inputs, stage_rows
from ..core.view import VECTOR_BYTES, View
from ..reading.checks import check_element_alignment, exact, flag, required
from ..reading.operands import BATCHED, PACKED, check_operands, read_packed_lengths, read_splits
from ..reading.options import (
    FP8,
    read_dropout,
    read_mask,
    read_pack_gqa,
    read_scores,
)
from .launch import Backward, plan_backward
from .order import packs_keys


def plan_attention_backward(call: Call) -> Plan:
    builder = PlanBuilder(call)
    q, k, v = _read_operands(builder, BATCHED)
    batch = q.shape[0]
    if k.shape[0] != batch:
        raise InvalidArgument(f"q has a batch of {batch}, but k and v have {k.shape[0]}")
    used = [exact(builder, name, (batch,), "int32") for name in ("seqused_q", "seqused_k")]
    lengths = Lengths(seqused_q=used[0], seqused_k=used[1]) if any(used) else None
    return _plan(builder, (q, k, v), batch, lengths)


def plan_attention_varlen_backward(call: Call) -> Plan:
    builder = PlanBuilder(call)
    refuse_pages(builder)
    operands = _read_operands(builder, PACKED)
    required(builder, "cu_seqlens_k", ("batch + 1",))
    batch, lengths = read_packed_lengths(builder, paged=False)
    read_splits(builder)
    builder.excuse("num_splits")  # It schedules only the forward pass.
    return _plan(builder, operands, batch, lengths)


def refuse_pages(builder: PlanBuilder) -> None:
    if "page_table" in builder.call.arrays:
        raise Unsupported(
            "page_table has no backward pass: gather k and v into (tokens, kv_heads, dim) arrays"
        )


def _read_operands(builder: PlanBuilder, axes: tuple[str, ...]) -> tuple[View, View, View]:
    q, k, v = (required(builder, name, axes) for name in "qkv")
    for name, view in zip("qkv", (q, k, v), strict=True):
        if view.dtype == FP8:
            raise Unsupported(
                f"{name} is {FP8}, which has no backward pass: use float16 or bfloat16"
            )
    check_operands(q, k, v)
    return q, k, v


def _plan(
    builder: PlanBuilder, operands: tuple[View, View, View], batch: int, lengths: Lengths | None
) -> Plan:
    q, _, v = operands
    *outer, queries, heads, _ = q.shape
    out_shape, lse_shape = (*q.shape[:-1], v.shape[-1]), (*outer, heads, queries)

    def batched(view: View) -> View:
        return view if outer else view.with_axis(0, batch)

    grad_out, out = (
        batched(read_given(builder, n, out_shape, q.dtype)) for n in ("grad_out", "out")
    )
    lse = batched(read_given(builder, "lse", lse_shape, "float32"))
    grad_lse = exact(builder, "grad_lse", lse_shape, "float32")
    grad_q, grad_k, grad_v = (batched(read_gradient(builder, name)) for name in "qkv")
    q, k, v = map(batched, operands)
    mask, scores = read_mask(builder, q, k), read_scores(builder, q, k)
    pack_gqa, dropout = read_pack_gqa(builder), read_dropout(builder)
    builder.excuse("pack_gqa")  # It schedules only the forward pass.
    is_offered = "return_grad_bias" in builder.call.options
    wants_bias = is_offered and flag("return_grad_bias", builder.option("return_grad_bias"))
    if scores.bias is None or scores.bias.dtype == "bool":
        wants_bias = False
        builder.excuse("return_grad_bias")  # There is no such gradient to return.
    backward = Backward(
        forward=Problem(q, k, v, out, lse, mask, scores, lengths, None, pack_gqa, dropout=dropout),
        grad_out=grad_out,
        grad_lse=grad_lse and batched(grad_lse),
        grad_q=grad_q,
        grad_k=grad_k,
        grad_v=grad_v,
        grad_bias=_optional_gradient(builder, "bias", wants_bias),
        grad_sinks=_optional_gradient(builder, "sinks", scores.sinks is not None),
        deterministic=flag("deterministic", builder.option("deterministic")),
    )
    plan_with_copies(builder, backward, plan_backward)
    return builder.finish()


def read_given(builder: PlanBuilder, name: str, shape: tuple[int, ...], dtype: str) -> View:
    view = exact(builder, name, shape, dtype)
    if view is None:
        advice = ": call the forward pass with return_lse=True" if name == "lse" else ""
        raise InvalidArgument(f"{name} must be {dtype} with shape {shape}, not None{advice}")
    return view


def read_gradient(builder: PlanBuilder, name: str) -> View:
    spec = builder.call.arrays[name]
    view = builder.result(f"grad_{name}", spec.shape, spec.dtype)
    check_element_alignment(f"grad_{name}", view)
    return view


def _optional_gradient(builder: PlanBuilder, name: str, exists: bool) -> View | None:
    if not exists and f"grad_{name}" in builder.call.arrays:
        needed = "an additive bias and return_grad_bias=True" if name == "bias" else name
        raise InvalidArgument(f"grad_{name} needs {needed}: pass that, or leave grad_{name} out")
    return read_gradient(builder, name) if exists else None


def plan_with_copies(
    builder: PlanBuilder, backward: Backward, plan: Callable[[PlanBuilder, Backward], None]
) -> None:
    """Arrays that kernels cannot use as they lie go through the workspace."""
    problem = stage_inputs(builder, backward.forward, is_cache=False)
    grad_out, out = (
        stage_rows(builder, view, problem.v.shape[3]) for view in (backward.grad_out, problem.out)
    )

    def writable(view: View, is_packed: bool) -> View:
        shape = (*view.shape[:3], round_up(view.shape[3], VECTOR_BYTES // view.item_bytes))
        return view if view.is_vectorized else batch_scratch(builder, is_packed, shape, view.dtype)

    targets = (backward.grad_q, backward.grad_k, backward.grad_v)
    packed = (problem.is_packed, packs_keys(problem), packs_keys(problem))
    grad_q, grad_k, grad_v = staged = list(map(writable, targets, packed))
    backward = backward._replace(forward=problem._replace(out=out), grad_out=grad_out)
    plan(builder, backward._replace(grad_q=grad_q, grad_k=grad_k, grad_v=grad_v))
    for source, target, is_packed in zip(staged, targets, packed, strict=True):
        if source is not target:
            shape = (1 if is_packed else target.shape[0], *target.shape[1:])
            plan_copy(builder, source._replace(shape=shape), target._replace(shape=shape))
