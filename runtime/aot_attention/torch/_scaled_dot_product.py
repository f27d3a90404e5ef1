"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
import sys
from typing import Any

import torch

from .._api.types import Align
from .._errors import InvalidArgument, Unsupported
from ._heads_first import attend_heads_first
from ._jagged import check_layout
from ._numbers import as_number


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """torch's function of this name: (..., heads, seqlen, dim) tensors, and a top-left causal mask.

    The result lies in memory as a dense (..., seqlen, heads, dim) tensor.
    """
    if query.is_nested or key.is_nested:
        _check_jagged(query, key, attn_mask)
    align: Align = "top_left"
    if attn_mask is not None and _is_causal_bias(attn_mask):
        align = _alignment(attn_mask, is_causal, query, key)
        attn_mask, is_causal = None, True
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32):
            attn_mask = attn_mask.to(dtype)
    options: dict[str, Any] = {
        "scale": as_number("scale", scale),
        "causal": is_causal,
        "align": align,
    }
    if dropout_p:
        options["dropout"] = as_number("dropout_p", dropout_p)
    if is_batched(query, key, value, enable_gqa):
        options["bias"] = attn_mask
        return attend_heads_first(query, key, value, options)
    return attend_broadcast(query, key, value, attn_mask, enable_gqa, options)


def is_batched(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> bool:
    """Whether the three are (batch, heads, seqlen, dim) as they stand, with nothing to expand."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or (enable_gqa and q[1] != 1)


def attend_broadcast(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    enable_gqa: bool,
    options: dict[str, Any],
) -> torch.Tensor:
    if query.is_nested:
        raise InvalidArgument(
            f"jagged tensors do not broadcast, but query is {tuple(query.shape)} and key is "
            f"{tuple(key.shape)}. For grouped heads, pass enable_gqa=True."
        )
    rows, query, key, value = _broadcast(query, key, value, enable_gqa)
    if mask is not None and len(rows) > 3 and mask.ndim > 3:
        mask = mask.expand(*rows[:-2], -1, -1, -1).flatten(0, -4)
    out = attend_heads_first(query, key, value, {**options, "bias": mask})
    return out.reshape(*rows, out.shape[-1])


def _check_jagged(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None) -> None:
    check_layout("query", query)
    check_layout("key", key)
    if not query.is_nested or mask is not None or query.ndim != 4:
        raise Unsupported(
            "with jagged tensors, query must be a jagged (batch, heads, seqlen, dim), "
            "and attn_mask must be None"
        )


def _is_causal_bias(mask: Any) -> bool:
    """Its module is slow to import, and there can be no such mask until someone has."""
    if "torch.nn.attention.bias" not in sys.modules:
        return False
    return isinstance(mask, torch.nn.attention.bias.CausalBias)


def _alignment(mask: Any, is_causal: bool, query: torch.Tensor, key: torch.Tensor) -> Align:
    """A CausalBias only names a mask: its elements are uninitialised memory."""
    if is_causal:
        raise InvalidArgument("attn_mask is a causal bias already: leave out is_causal")
    if mask.variant == torch.nn.attention.bias.CausalVariant.UPPER_LEFT:
        return "top_left"
    lengths = (*query.shape[-2:-1], *key.shape[-2:-1])
    if (mask.seq_len_q, mask.seq_len_kv) != lengths:
        raise InvalidArgument(
            f"attn_mask is causal_lower_right({mask.seq_len_q}, {mask.seq_len_kv}), "
            f"but the lengths of query and key are {lengths}"
        )
    return "bottom_right"


def _broadcast(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result's shape without its last axis, and the three with one batch axis."""
    rank = max(query.ndim, key.ndim, value.ndim)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise InvalidArgument("query, key and value must have shape (..., seqlen, dim)")
    q, k, v = (t[(None,) * (max(rank, 4) - t.ndim)] for t in (query, key, value))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    kv_heads = v.shape[-3] if k.shape[-3] == 1 else k.shape[-3]
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]
    if v.shape[-3] not in (1, kv_heads):
        raise Unsupported(f"key has {kv_heads} heads and value has {v.shape[-3]}: repeat the fewer")
    if kv_heads not in (1, heads) and not enable_gqa:
        raise InvalidArgument(
            f"query has {heads} heads, but key and value have {kv_heads}: pass enable_gqa=True"
        )
    q, k, v = (
        t.expand(*batch, count, -1, -1).reshape(math.prod(batch), count, *t.shape[-2:])
        for t, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    )
    return (*batch, heads, q.shape[-2])[-(rank - 1) :], q, k, v
