"""The functions of FlashAttention 2's `flash_attn.flash_attn_interface`. See docs/compat.md."""

from typing import Any

from torch import Tensor

from ...torch import _functions
from .. import _cache_layout, _cache_update, _conventions, _flash_attn_3, _forks, flash_attn_3
from . import _passes, _probabilities

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_get_block_size_n = _probabilities._get_block_size_n
_flash_attn_forward = _wrapped_flash_attn_forward = _passes._flash_attn_forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes._flash_attn_backward
_flash_attn_varlen_forward = _passes._flash_attn_varlen_forward
_flash_attn_varlen_backward = _passes._flash_attn_varlen_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over (batch, seqlen, heads, dim) tensors."""
    options = {
        **_conventions.scores(softmax_scale, causal, window_size, softcap),
        **_conventions.dropout(dropout_p, q),
        "alibi_slopes": alibi_slopes,
    }
    results = _conventions.call(
        _functions.attention, deterministic, q, k, v, sinks=_forks.sinks(sinks, s_aux), out=out,
        return_lse=return_attn_probs or return_softmax_lse, **options,
    )  # fmt: skip
    if not return_attn_probs:
        return _with_lse(results) if return_softmax_lse else results
    return *_with_lse(results), _probabilities.of_batch(q, k, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, seqlen, 3, heads, dim)."""
    q, k, v = _conventions.unstack("qkv", qkv, 3, rank=5)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (batch, seqlen, 2, kv_heads, dim)."""
    k, v = _conventions.unstack("kv", kv, 2, rank=5)
    return flash_attn_func(
        q, k, v,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    scheduler_metadata: Tensor | None = None,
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
    version = _forks.version(2, fa_version=fa_version)
    _forks.refuse_masks(cp_world_size, cp_rank, dynamic_causal, mask_mod, aux_tensors)
    if q_v is not None:
        _conventions.refuse("dropout_p", dropout_p, 0.0, "dropout with q_v")
        results = flash_attn_3.flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, seqused_k,
            softmax_scale, causal, q_v, q_descale, k_descale, v_descale, window_size, 0, softcap,
            num_splits, None, deterministic, 0, return_attn_probs or return_softmax_lse,
            block_table=block_table, alibi_slopes=alibi_slopes, sinks=sinks, s_aux=s_aux, out=out,
            ver=version,
        )  # fmt: skip
        return (*results, q.new_empty(0)) if return_attn_probs else results
    options = {
        **_conventions.scores(softmax_scale, causal, window_size, softcap),
        **_conventions.dropout(dropout_p, q),
        "alibi_slopes": alibi_slopes,
        "seqused_k": seqused_k,
        "page_table": block_table,
    }
    results = _cache_layout.call(
        _functions.attention_varlen, deterministic, q, k, v, cu_seqlens_q, cu_seqlens_k,
        max_seqlen_q=_conventions.hint(max_seqlen_q), max_seqlen_k=_conventions.hint(max_seqlen_k),
        num_splits=num_splits or None, sinks=_forks.sinks(sinks, s_aux), out=out,
        return_lse=return_attn_probs or return_softmax_lse, **options,
        **_flash_attn_3.descales(k, (q_descale, k_descale, v_descale)),
    )  # fmt: skip
    if not return_attn_probs:
        return _with_lse(results, version) if return_softmax_lse else results
    packing = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return *_with_lse(results, version), _probabilities.of_packed(q, k, *packing, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (tokens, 3, heads, dim)."""
    q, k, v = _conventions.unstack("qkv", qkv, 3, rank=4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is (tokens, 2, kv_heads, dim)."""
    k, v = _conventions.unstack("kv", kv, 2, rank=4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Rotates and appends k and v at `cache_seqlens`, in place, then attends to the cache."""
    scores = _conventions.scores(softmax_scale, causal, window_size, softcap)
    q, lengths = _cache_update.update(
        _cache_update.Queries(q, scores),
        _cache_update.Cache(k_cache, v_cache, cache_seqlens, block_table, cache_batch_idx),
        _cache_update.NewKeys(k, v),
        _cache_update.Rotary(rotary_cos, rotary_sin, rotary_interleaved),
    )
    results = _cache_layout.call(
        _functions.attention_with_kvcache, False, q, k_cache, v_cache, cache_seqlens=lengths,
        page_table=block_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad,
        num_splits=num_splits or None, alibi_slopes=alibi_slopes, sinks=_forks.sinks(sinks, s_aux),
        out=out, return_lse=return_softmax_lse, **scores,
    )  # fmt: skip
    return _with_lse(results) if return_softmax_lse else results


def _with_lse(results: Any, version: int = 2) -> tuple[Tensor, Tensor]:
    return results[0], _forks.lse_as_in(version, results[1])
