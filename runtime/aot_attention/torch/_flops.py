"""What `FlopCounterMode` counts: as for torch's own attention, no mask lowers the figure."""

from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula

from ._operator import Operator

_COUNTED = (
    *("attention", "attention_backward", "attention_varlen", "attention_varlen_backward"),
    *("attention_with_kvcache", "mla_decode", "sparse_mla"),
)


def register_flops(operator: Operator) -> None:
    if operator.name in _COUNTED:
        packet = getattr(torch.ops.aot_attention, operator.name)
        formula = partial(_count, operator)
        register_flop_formula(packet, get_raw=True)(formula)
        flop_registry.setdefault(packet, formula)  # torch 2.4 files it where it never looks.


def _count(operator: Operator, *flat: Any, **_: Any) -> Any:
    named = operator.schema.unflatten(flat)
    if "q_latent" in named:
        q, k, value_dim = named["q_latent"], named["latent_cache"], named["q_latent"].shape[-1]
        dim = value_dim + (0 if named["q_rope"] is None else named["q_rope"].shape[-1])
    else:
        q, k, v = (named[name if name in named else f"{name}_cache"] for name in "qkv")
        dim, value_dim = q.shape[-1], v.shape[-1]
    # The backward pass computes the scores again, and then the gradients of P, V, Q and K.
    width = 3 * dim + 2 * value_dim if operator.is_backward else dim + value_dim
    return 2 * _pairs(named, q, k) * q.shape[-2] * width


def _pairs(named: dict[str, Any], q: torch.Tensor, k: torch.Tensor) -> Any:
    """Each sequence's queries times its keys, summed. A length that is unknown is at its most."""
    if "indices" in named:
        return q.shape[0] * named["indices"].shape[1]
    table, is_packed = named.get("page_table"), q.ndim == 3
    capacity = k.shape[0] if is_packed and "k" in named else k.shape[1]
    if table is not None:
        capacity = table.shape[1] * k.shape[1]
    rows = q.shape[0] if is_packed else q.shape[0] * q.shape[1]
    if type(q) is not torch.Tensor or q.is_meta:
        return rows * (named.get("max_seqlen_k") or capacity)
    keys = named.get("seqused_k", named.get("cache_seqlens"))
    if keys is None and named.get("cu_seqlens_k") is not None:
        keys = named["cu_seqlens_k"].diff()
    if keys is None:
        return rows * capacity
    queries = named["cu_seqlens_q"].diff() if is_packed else q.shape[1]
    return int((keys.long().clamp(0, capacity) * queries).sum())
