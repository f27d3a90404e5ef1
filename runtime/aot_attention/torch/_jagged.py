"""Attention over jagged tensors, whose values and offsets are those of a packed call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import InvalidArgument, Unsupported

_NOT_PACKED = ("bias", "block_mask", "seqused_q", "out")
_KEEPS_BOUNDS = torch.__version__ >= "2.5"  # on the lengths of a jagged tensor


def attend_jagged(attention_varlen: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """`arguments` are `attention`'s, and its q is jagged. k and v may be ordinary tensors."""
    options = dict(arguments)
    for name in _NOT_PACKED:
        if options.pop(name, None) is not None:
            raise Unsupported(f"jagged tensors cannot have {name}: pad them, or leave it out")
    options.pop("mask_block", None)
    q, k, v = options.pop("q"), options.pop("k"), options.pop("v")
    (queries, query_offsets), (keys, key_offsets) = _packed("q", q), _packed("k", k)
    values = _packed("v", v)[0]
    if q.shape[0] != k.shape[0] or k.shape[:2] != v.shape[:2]:
        raise InvalidArgument(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} must have one batch "
            "size, and a jagged k and v must be made with the same tensor of offsets"
        )
    if isinstance(ranges := options.get("key_ranges"), torch.Tensor) and ranges.is_nested:
        options["key_ranges"] = ranges.values()
    results = attention_varlen(queries, keys, values, query_offsets, key_offsets, **options)
    known = {}
    if _KEEPS_BOUNDS:
        known = {"min_seqlen": q._maybe_min_seqlen, "max_seqlen": q._maybe_max_seqlen}
    rows = results[0] if isinstance(results, tuple) else results
    out = torch.nested.nested_tensor_from_jagged(rows, q.offsets(), **known)
    return (out, results[1]) if isinstance(results, tuple) else out


def check_layout(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_nested and tensor.layout != torch.jagged:
        raise Unsupported(f"{name} is nested with strides: make it with layout=torch.jagged")


def _packed(name: str, tensor: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Its rows, and the int32 offsets of its sequences."""
    check_layout(name, tensor)
    if tensor.ndim != 4 or (tensor.is_nested and tensor._ragged_idx != 1):
        raise InvalidArgument(
            f"{name} must have shape (batch, seqlen, heads, dim), in which only seqlen may be "
            f"jagged, but has {tuple(tensor.shape)}"
        )
    if not tensor.is_nested:
        entries = torch.arange(tensor.shape[0] + 1, dtype=torch.int32, device=tensor.device)
        return tensor.flatten(0, 1), entries * tensor.shape[1]
    if tensor.lengths() is not None:
        raise Unsupported(f"{name} has gaps between its sequences: call contiguous() on it first")
    return tensor.values(), tensor.offsets().int()
