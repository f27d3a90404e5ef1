"""The rotation and the append that `flash_attn_with_kvcache` does before it attends."""

from typing import Any, NamedTuple

import torch

from .._errors import InvalidArgument
from ..torch import _functions

_FP8_MAX = 448


class Cache(NamedTuple):
    k: torch.Tensor
    v: torch.Tensor
    lengths: Any  # before the append: None, an int or (batch,)
    page_table: torch.Tensor | None
    batch_indices: torch.Tensor | None


class NewKeys(NamedTuple):
    k: torch.Tensor | None
    v: torch.Tensor | None
    cu_seqlens: torch.Tensor | None = None


class Rotary(NamedTuple):
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    interleaved: bool
    offsets: torch.Tensor | None = None  # by default, the cache's lengths


class Queries(NamedTuple):
    q: torch.Tensor
    scores: dict[str, Any]
    cu_seqlens: torch.Tensor | None = None


def update(queries: Queries, cache: Cache, new: NewKeys, rotary: Rotary) -> tuple[Any, Any]:
    """Appends the new keys. Returns the queries, rotated, and the lengths after the append."""
    q, lengths = queries.q, cache.lengths
    if lengths is not None and not isinstance(lengths, torch.Tensor):
        batch = q.shape[0] if queries.cu_seqlens is None else queries.cu_seqlens.shape[0] - 1
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    if (new.k is None) != (new.v is None) or (rotary.cos is None) != (rotary.sin is None):
        raise InvalidArgument("k and v must be given together, and so must the rotary tables")
    if new.k is None:
        if rotary.cos is not None:
            raise InvalidArgument("rotary_cos and rotary_sin need new keys: pass k and v")
        return q, lengths
    if lengths is None:
        raise InvalidArgument("new k and v need cache_seqlens, which says where they go")
    if not isinstance(cache.lengths, torch.Tensor):
        _check_room(cache, new, rotary)
    added = new.k.shape[1] if new.cu_seqlens is None else new.cu_seqlens.diff()
    k = new.k
    if rotary.cos is not None:
        if rotary.offsets is None:  # torch 2.4 cannot compile `_replace`.
            rotary = Rotary(rotary.cos, rotary.sin, rotary.interleaved, lengths)
        q, k = _rotate_queries(queries, rotary), _rotate(k, rotary, new.cu_seqlens)
    _functions.append_kv(
        k.detach(),
        new.v.detach(),  # type: ignore[union-attr]
        cache.k,
        cache.v,
        cache_seqlens=lengths,
        cu_seqlens=new.cu_seqlens,
        page_table=cache.page_table,
        cache_batch_idx=cache.batch_indices,
    )
    return q, lengths + added


def _check_room(cache: Cache, new: NewKeys, rotary: Rotary) -> None:
    """For an int length. The kernels would drop a key with no slot, and clamp its position."""
    if cache.lengths < 0:
        raise InvalidArgument(f"cache_seqlens must be at least 0, not {cache.lengths}")
    pages = 1 if cache.page_table is None else cache.page_table.shape[-1]
    limits = {"the cache's capacity": pages * cache.k.shape[1]}
    if rotary.cos is not None and rotary.offsets is None:
        limits["the length of rotary_cos"] = rotary.cos.shape[0]
    for name, limit in limits.items():
        added = new.k.shape[1 if new.cu_seqlens is None else 0]  # type: ignore[union-attr]
        if new.cu_seqlens is not None and cache.lengths + added > limit:
            added = int(new.cu_seqlens.diff().max())  # The host waits only in this doubtful case.
        if cache.lengths + added > limit:
            raise InvalidArgument(
                f"cache_seqlens is {cache.lengths}, so {added} new keys do not fit in {name}, "
                f"which is {limit}"
            )


def _rotate(x: torch.Tensor, rotary: Rotary, cu_seqlens: torch.Tensor | None = None) -> Any:
    cos, sin, interleaved, offsets = rotary
    if x.dtype == torch.float8_e4m3fn:  # The kernel rotates 16 bits, which hold FP8 exactly.
        wider = rotary._replace(cos=_widened(cos), sin=_widened(sin))
        turned = _rotate(x.bfloat16(), wider, cu_seqlens)
        return turned.clamp(-_FP8_MAX, _FP8_MAX).to(x.dtype)
    return _functions.apply_rotary(
        x, cos, sin, offsets=offsets, cu_seqlens=cu_seqlens, interleaved=interleaved
    )


def _widened(table: Any) -> Any:
    return table.bfloat16() if table.dtype == torch.float8_e4m3fn else table


def _rotate_queries(queries: Queries, rotary: Rotary) -> Any:
    """With no mask, all of a request's queries are at its first new position."""
    q, scores, cu_seqlens = queries
    if scores["causal"] or scores["window"] != (None, None) or "chunk" in scores:
        return _rotate(q, rotary, cu_seqlens)
    if cu_seqlens is None:
        return _rotate(q.flatten(1, 2)[:, None], rotary).reshape(q.shape)
    tokens = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    requests = torch.searchsorted(cu_seqlens[1:-1], tokens, right=True)
    return _rotate(q[:, None], rotary._replace(offsets=rotary.offsets[requests]))[:, 0]  # type: ignore[index]
