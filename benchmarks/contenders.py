"""What a contender is, and how our own functions are called for a case."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias

from torch import Tensor

import aot_attention

from . import latent
from .inputs import Inputs
from .suite import Case

# A contender or a trainer prepares what is not timed, and returns the call that is.
Forward: TypeAlias = Callable[[], Tensor]  # It gives the output in the query's layout.
Backward: TypeAlias = Callable[[Tensor], tuple[Tensor, ...]]
Contender: TypeAlias = Callable[[Case, Inputs], Forward]
Trainer: TypeAlias = Callable[[Case, Inputs], Backward]


def ours(case: Case, inputs: Inputs) -> Forward:
    args, options = arguments(case, inputs)
    return partial(attrgetter(case.function)(aot_attention), *args, **options)


def our_backward(case: Case, inputs: Inputs) -> Backward:
    args, options = arguments(case, inputs)
    forward = getattr(aot_attention, case.function.removesuffix("_backward"))
    backward = partial(getattr(aot_attention, case.function), deterministic=case.deterministic)
    saved = timed_or_kept(case, partial(forward, *args, **options, return_lse=True))
    return lambda grad_out: backward(grad_out, *args[:3], *saved(), *args[3:], **options)[:3]


def timed_or_kept(case: Case, forward: Callable[[], Any]) -> Callable[[], Any]:
    """A backward pass's forward pass: it runs in each timed call, or once before them."""
    if case.with_forward:
        return forward
    results = forward()
    return lambda: results


def arguments(case: Case, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the case's public function, or of a backward pass's forward one."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if case.is_sparse and inputs.selection is not None:
        block_indices, gates = inputs.selection
        return (q, k, v, gates if case.function == "nsa.attention" else block_indices), {}
    options: dict[str, Any] = {"causal": case.causal}
    if case.window:
        options["window"] = (case.window - 1, 0)
    if inputs.pattern is not None:
        options |= {name: x for name, x in inputs.pattern._asdict().items() if x is not None}
    if case.dropout:
        options |= {"dropout": case.dropout, "seed": 1}
    if case.bias:
        options["bias"] = inputs.bias
    if case.page:
        options["page_table"] = inputs.page_table
    if case.num_splits:
        options["num_splits"] = case.num_splits
    if case.is_packed:
        options["max_seqlen_q"], options["max_seqlen_k"] = case.longest
        if case.page:
            return (q, k, v, inputs.cu_seqlens_q, None), options | {"seqused_k": inputs.key_lengths}
        return (q, k, v, inputs.cu_seqlens_q, inputs.cu_seqlens_k), options
    if case.has_cache:
        options["cache_seqlens"] = inputs.key_lengths
    if case.is_mla:
        return latent.arguments(case, inputs, options)
    return (q, k, v), options
