"""FlashAttention 3's public functions."""

from typing import Any

import torch
from torch import Tensor

from ..._errors import InvalidArgument, Unsupported
from ...torch import _functions
from .. import _cache_layout, _cache_update, _conventions, _flash_attn_3, _forks


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over (batch, seqlen, heads, dim) tensors. With `qv`, it is MLA."""
    options = {
        **_conventions.scores(softmax_scale, causal, window_size, softcap),
        **_flash_attn_3.options(k, (q_descale, k_descale, v_descale), attention_chunk, sm_margin),
        "sinks": _forks.sinks(sinks, s_aux),
        "out": out,
        "return_lse": return_attn_probs or return_softmax_lse,
    }
    if qv is not None:
        if _flash_attn_3.suits_mla(q, k, v, qv, options):
            return _flash_attn_3.latent(q, k, v, qv, options, num_splits=num_splits or None)
        q, k = _flash_attn_3.joined(q, k, v, qv)
    # The count is an upper limit, and the function that takes it has no backward pass.
    if num_splits > 1 and not _functions.needs_gradient((q, k, v, options["sinks"]), {}):
        return _functions.attention_with_kvcache(
            q, k, v, num_splits=num_splits, pack_gqa=pack_gqa, **options
        )
    return _conventions.call(
        _functions.attention, deterministic, q, k, v, pack_gqa=pack_gqa, **options
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, seqlen, 3, heads, dim), or (batch, seqlen, num_heads_q + 2 kv_heads, dim)."""
    if qkv.ndim == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise InvalidArgument(
                f"qkv's {qkv.shape[2]} heads are not num_heads_q, {num_heads_q}, plus as many "
                "for the keys as for the values"
            )
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], dim=2)
    else:
        q, k, v = _conventions.unstack("qkv", qkv, 3, rank=5)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    scheduler_metadata: Tensor | None = None,
    ver: int | None = None,
    fa_version: int | None = None,
    q_v: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    dynamic_causal: Tensor | None = None,
    mask_mod: Any = None,
    aux_tensors: Any = None,
) -> Any:
    """Attention over packed (tokens, heads, dim) tensors, or paged keys."""
    version = _forks.version(3, ver=ver, fa_version=fa_version)
    _forks.refuse_masks(cp_world_size, cp_rank, dynamic_causal, mask_mod, aux_tensors)
    qv = qv if q_v is None else _forks.either(qv=qv, q_v=q_v)
    table = _forks.either(block_table=block_table, page_table=page_table)
    wants_lse = return_attn_probs or return_softmax_lse
    options = {
        **_conventions.scores(softmax_scale, causal, window_size, softcap),
        **_flash_attn_3.options(k, (q_descale, k_descale, v_descale), attention_chunk, sm_margin),
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "seqused_k": seqused_k,
        "sinks": _forks.sinks(sinks, s_aux),
        "out": out,
        "return_lse": wants_lse,
    }
    if seqused_q is not None:
        if table is not None or alibi_slopes is not None or cu_seqlens_k is None:
            raise Unsupported("seqused_q needs cu_seqlens_k, and no page table or alibi_slopes")
        options = _flash_attn_3.without_unused_queries(options, seqused_q)
    is_paged = table is not None and seqused_k is not None and alibi_slopes is None
    if qv is not None and is_paged and _flash_attn_3.suits_mla(q, k, v, qv, options):
        results = _flash_attn_3.latent(
            q, k, v, qv, options, cu_seqlens_q=cu_seqlens_q, cache_seqlens=seqused_k,
            page_table=table, num_splits=num_splits or None,
        )  # fmt: skip
    else:
        if qv is not None:
            q, k = _flash_attn_3.joined(q, k, v, qv)
        results = _conventions.call(
            _functions.attention_varlen, deterministic, q, k, v, **options,
            max_seqlen_q=_conventions.hint(max_seqlen_q),
            max_seqlen_k=_conventions.hint(max_seqlen_k), num_splits=num_splits or None,
            pack_gqa=pack_gqa, page_table=table, alibi_slopes=alibi_slopes,
        )  # fmt: skip
    return (results[0], _forks.lse_as_in(version, results[1])) if wants_lse else results


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    ver: int | None = None,
) -> Any:
    """Rotates and appends k and v at `cache_seqlens`, in place, then attends to the cache."""
    version = _forks.version(3, ver=ver)
    descales = q_descale, k_descale, v_descale
    options = {
        **_conventions.scores(softmax_scale, causal, window_size, softcap),
        **_flash_attn_3.options(k_cache, descales, attention_chunk, sm_margin),
        "sinks": _forks.sinks(sinks, s_aux),
        "out": out,
        "return_lse": return_softmax_lse,
    }
    cache = _cache_update.Cache(k_cache, v_cache, cache_seqlens, page_table, cache_batch_idx)
    q, lengths = _cache_update.update(
        _cache_update.Queries(q, options, cu_seqlens_q),
        cache,
        _cache_update.NewKeys(k, v, cu_seqlens_k_new),
        _cache_update.Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens),
    )
    splits = num_splits or None
    if qv is not None and not _flash_attn_3.suits_mla(q, k_cache, v_cache, qv, options):
        (q, k_cache), qv = _flash_attn_3.joined(q, k_cache, v_cache, qv), None
    is_indirect = cache_batch_idx is not None or cache_leftpad is not None
    if cu_seqlens_q is not None or (qv is not None and is_indirect):
        batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        cache = cache._replace(k=k_cache, lengths=lengths)
        k_cache, v_cache, lengths, page_table, _ = _cache_layout.as_pages(
            cache, batch, cache_leftpad
        )
    if qv is not None:
        results = _flash_attn_3.latent(
            q, k_cache, v_cache, qv, options, cu_seqlens_q=cu_seqlens_q, cache_seqlens=lengths,
            page_table=page_table, num_splits=splits,
        )  # fmt: skip
    elif cu_seqlens_q is not None:
        results = _functions.attention_varlen(
            q, k_cache, v_cache, cu_seqlens_q, None, max_seqlen_q=_conventions.hint(max_seqlen_q),
            seqused_k=lengths, page_table=page_table, num_splits=splits, pack_gqa=pack_gqa,
            **options,
        )  # fmt: skip
    else:
        results = _functions.attention_with_kvcache(
            q, k_cache, v_cache, cache_seqlens=lengths, page_table=page_table,
            cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, num_splits=splits,
            pack_gqa=pack_gqa, **options,
        )  # fmt: skip
    if not return_softmax_lse:
        return results
    lse = _forks.lse_as_in(version, results[1])
    return results[0], lse, lse.new_empty(0), lse.new_empty(0)  # FlashAttention's partial results


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> Tensor:
    """An empty tensor to pass back, since each call divides its work on the GPU."""
    lengths = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
    if lengths is None:
        raise InvalidArgument("get_scheduler_metadata needs cache_seqlens, as a tensor")
    return lengths.new_empty(0, dtype=torch.int32)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges (parts, batch, seqlen, heads, dim) by (parts, batch, seqlen, heads) LSEs."""
    merged, lse = _functions.merge_states(out_partial, lse_partial.transpose(-1, -2), out=out)
    return merged.to(out_dtype or merged.dtype), lse.transpose(-1, -2)
