"""Attention over (batch, heads, seqlen, dim) tensors, as torch and transformers hold them.

Transposing the operands, the result and their gradients in torch adds a quarter to the host's time
for both passes. So an eager call swaps the axes in its plan, which is cached.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from .._api import backward, forward
from .._launch.binding import Binding, binding_of
from .._plan import ArraySpec, Call, Plan
from .._planning.reading.options import output_dtype
from ._eager import PLAIN_TENSORS, Passes, UsualNode, has_dispatch_mode, is_traced
from ._functions import attention, attention_backward
from ._seeds import with_seed

# The order in memory of the batch (0), head (1) and token (2) axes, outermost first.
Order: TypeAlias = tuple[int, ...]
HEADS_OUTSIDE: Order = (0, 1, 2)
TOKENS_OUTSIDE: Order = (0, 2, 1)
_OPTIONAL_TENSORS = ("bias", "seqused_k", "sinks", "key_ranges", "block_mask", "seed")
_is_grad_enabled = torch.is_grad_enabled


def attend_heads_first(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    options: dict[str, Any],
    order: Order | None = TOKENS_OUTSIDE,
) -> torch.Tensor:
    """`attention` with these options, of which it takes the tensors out.

    The result has its heads first too, and lies densely in this order. With no order it is
    `attention`'s own (batch, seqlen, heads, value_dim).
    """
    if options.get("dropout"):
        options = with_seed(query, options)
    names, tensors = [], []
    is_usual = not is_traced(query) and not query.is_meta
    for name in _OPTIONAL_TENSORS:
        if (tensor := options.pop(name, None)) is not None:
            names.append(name)
            tensors.append(tensor)
            is_usual = is_usual and type(tensor) in PLAIN_TENSORS
            is_usual = is_usual and not (tensor.requires_grad and _is_grad_enabled())
    if is_usual and type(key) in PLAIN_TENSORS and type(value) in PLAIN_TENSORS:
        passes = _passes(order)
        if _is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
            request = passes, options, names, False
            return _HeadsFirst.record(request, query, key, value, *tensors)
        if not has_dispatch_mode():
            if names:
                options.update(zip(names, tensors, strict=True))
            return passes.forward(query, key, value, **options)
    named = {name: tensors[i] for i, name in enumerate(names)}
    return _forward_with_views(order, query, key, value, **options, **named)


def order_of(strides: Sequence[Any]) -> Order:
    """As in `torch.empty_like`, an axis that is broadcast keeps its place."""
    order = [0, 1, 2]
    for inner, outer in ((1, 0), (2, 0), (2, 1)):  # torch.compile's sizes cannot be sorted.
        if 0 < strides[order[outer]] < strides[order[inner]]:
            order[inner], order[outer] = order[outer], order[inner]
    return tuple(order)


class _HeadsFirst(UsualNode):
    """The profiler shows this name."""


@cache
def _passes(order: Order | None) -> Passes:
    def replanned(function: Callable[..., Any], plan: Callable[..., Plan]) -> Callable[..., Any]:
        operation = binding_of(function).operation
        operation = dataclasses.replace(operation, plan=partial(plan, operation.plan, order))
        return Binding(function, operation).public_function()

    return Passes(
        replanned(forward.attention, _plan_forward),
        replanned(backward.attention_backward, _plan_backward),
        partial(_forward_with_views, order),
        partial(_backward_with_views, order),
    )


def _forward_with_views(order: Order | None, q: Any, k: Any, v: Any, **options: Any) -> Any:
    results = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    if order is None:
        return results
    has_lse = "return_lse" in options
    out = (results[0] if has_lse else results).transpose(1, 2)
    if order != TOKENS_OUTSIDE and not out.is_nested:
        out = out.permute(*order, 3).contiguous().permute(*[order.index(i) for i in range(3)], 3)
    # Only a node asks for the LSE, and autograd restricts what is done to a view that one returns.
    return (out.detach(), results[1]) if has_lse else out


def _backward_with_views(order: Order | None, *tensors: Any, **options: Any) -> Any:
    grad_out, q, k, v, out, lse = tensors
    if order is not None:
        grad_out, out = grad_out.transpose(1, 2), out.transpose(1, 2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    gradients = attention_backward(grad_out, q, k, v, out, lse, return_grad_bias=False, **options)
    return [gradient.transpose(1, 2) for gradient in gradients[:3]]


def _plan_forward(plan: Callable[[Call], Plan], order: Order | None, call: Call) -> Plan:
    q, v = call.arrays["q"], call.arrays["v"]
    out = (*q.shape[:3], v.shape[-1]), output_dtype(q.dtype)
    return _plan_swapped(plan, call, "qkv", {} if order is None else {"out": _dense(*out, order)})


def _plan_backward(plan: Callable[[Call], Plan], order: Order | None, call: Call) -> Plan:
    """Each gradient has its input's order, so that autograd need not copy it.

    A model that wants its tokens outside had them so in its projections, where the gradients go,
    even if its cache has reordered the keys and values since.
    """
    inputs = {f"grad_{name}": call.arrays[name] for name in "qkv"}
    gradients = {
        name: _dense(x.shape, x.dtype, TOKENS_OUTSIDE if order is None else order_of(x.strides))
        for name, x in inputs.items()
    }
    names = ("q", "k", "v") if order is None else ("q", "k", "v", "out", "grad_out")
    call = call._replace(options={**call.options, "return_grad_bias": False})
    return _plan_swapped(plan, call, names, gradients)


def _plan_swapped(
    plan: Callable[[Call], Plan], call: Call, names: Sequence[str], results: dict[str, ArraySpec]
) -> Plan:
    """The planner takes `results` for the caller's own arrays, and the call path allocates them."""
    arrays = dict(call.arrays)
    for name, spec in {**{name: arrays[name] for name in names}, **results}.items():
        shape = tuple([spec.shape[axis] for axis in (0, 2, 1, 3)])
        strides = tuple([0 if spec.shape[i] == 1 else spec.strides[i] for i in (0, 2, 1, 3)])
        arrays[name] = spec._replace(shape=shape, strides=strides)
    planned = plan(call._replace(arrays=arrays))
    return planned._replace(results={**planned.results, **results})


def _dense(shape: tuple[int, ...], dtype: str, order: Order) -> ArraySpec:
    strides, step = [1] * 4, max(shape[3], 1)
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return ArraySpec(shape, tuple(strides), dtype)
