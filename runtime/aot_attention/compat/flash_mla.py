"""The attention functions of FlashMLA's `flash_mla`. See docs/compat.md."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidArgument, Unsupported
from ..torch import _functions
from ..torch._numbers import as_number
from ._conventions import call, hint, refuse, with_positive_infinity
from ._install import PACKAGES as _PACKAGES

__version__ = _PACKAGES["flash_mla"][2]
__path__: list[str] = []  # The original is a package, in which libraries look for submodules.
__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
]

_FP8 = torch.float8_e4m3fn
_BYTES = (_FP8, torch.uint8, torch.int8)
# DeepSeek V3.2's row has 512 FP8 values, then their 4 float32 scales, then 64 of bfloat16.
_SCALES_START, _ROPE_START, _ROW_BYTES = 512, 528, 656
# At this multiple of the scale, an LSE divided by it is the largest score, to within 2^-24 log(n).
_SHARPNESS = 2.0**24


@dataclass
class FlashMLASchedMeta:
    """Callers fill it in and pass it on. It is never read: a call divides its work on the GPU."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """A pair to pass back, which is never read.

    Given the lengths, it returns tensors, which servers copy into buffers of their own.
    """
    lengths = args[0] if args else kwargs.get("cache_seqlens", kwargs.get("seqlens_k"))
    if not isinstance(lengths, Tensor):
        return FlashMLASchedMeta(), None
    return lengths.new_zeros((1, 8)), lengths.new_zeros(len(lengths) + 1)


get_mla_decoding_metadata = get_mla_metadata


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """q is (batch, seqlen_q, heads, dim) and k_cache is (pages, page_size, kv_heads, dim or 656).

    Returns the output, (batch, seqlen_q, heads, head_dim_v), and the LSE, (batch, heads, seqlen_q).
    `use_legacy` chooses between two builds of the original, which mean the same.
    """
    _check_shapes(q, k_cache, is_fp8_kvcache)
    scale = as_number("softmax_scale", softmax_scale)
    options = {"scale": q.shape[-1] ** -0.5 if scale is None else scale, "return_lse": True}
    if q.dtype == _FP8:
        q = q.to(torch.bfloat16)
    if descale_q is not None:
        q = (q * descale_q).to(q.dtype)
    extra = extra_k_cache, extra_indices_in_kvcache, extra_topk_length
    if indices is None:
        if topk_length is not None or any(each is not None for each in extra):
            raise InvalidArgument("topk_length and the extra_ arguments need indices")
        options |= {"cache_seqlens": cache_seqlens, "page_table": block_table, "causal": causal}
        options["num_splits"] = 1 if enable_batch_invariant else None
        out, lse = _dense(q, k_cache, head_dim_v, descale_k, options)
    else:
        refuse("causal", causal, False, "causal mask over indices")
        refuse("enable_batch_invariant", enable_batch_invariant, False, "such mode with indices")
        out, lse = _sparse(q, head_dim_v, descale_k, options, k_cache, indices, topk_length)
        if any(each is not None for each in extra):
            more_out, more_lse = _sparse(q, head_dim_v, descale_k, options, *extra)
            out, lse = _functions.merge_states([out, more_out], [lse, more_lse])
    return _with_sink(out, lse.transpose(1, 2), attn_sink), with_positive_infinity(lse)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """q is (tokens, heads, dim), kv is (rows, 1, dim), and indices is (tokens, 1, slots).

    Returns the output, and each row's largest score and LSE, which are (tokens, heads). They are
    in base 2 if `return_log2_lse` is True, and None if it is False.
    """
    if kv.ndim != 3 or indices.ndim != 3 or kv.shape[1] != 1 or indices.shape[1] != 1:
        raise Unsupported(
            f"kv {tuple(kv.shape)} and indices {tuple(indices.shape)} must have the shapes "
            "(rows, 1, dim) and (tokens, 1, slots), for one KV head"
        )
    arrays = *_halves(q, d_v), *_halves(kv, d_v), indices[:, 0], topk_length
    scale = as_number("sm_scale", sm_scale)
    out, lse = _functions.sparse_mla(*arrays, scale=scale, return_lse=True)
    out = _with_sink(out, lse.T, attn_sink)
    if return_log2_lse is False:
        return out, None, None
    largest = (
        _functions.sparse_mla(*arrays, scale=scale * _SHARPNESS, return_lse=True)[1] / _SHARPNESS
    )
    unit = math.log2(math.e) if return_log2_lse else 1.0
    return out, (largest * unit).T.contiguous(), with_positive_infinity(lse * unit).T.contiguous()


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Ordinary attention over packed sequences. The LSE is (tokens, heads).

    The offsets give the lengths whatever `is_varlen`, which only promises that they are equal.
    """
    refuse("dropout_p", dropout_p, 0.0, "dropout in the original")
    out, lse = call(
        _functions.attention_varlen,
        deterministic,
        *(q, k, v, cu_seqlens_qo, cu_seqlens_kv),
        max_seqlen_q=hint(max_seqlen_qo),
        max_seqlen_k=hint(max_seqlen_kv),
        scale=as_number("softmax_scale", softmax_scale),
        causal=causal,
        return_lse=True,
    )
    return out, lse.T


def _check_shapes(q: Tensor, k_cache: Tensor, is_fp8_kvcache: bool | None) -> None:
    if q.ndim != 4 or k_cache.ndim != 4 or not k_cache.shape[2] or q.shape[2] % k_cache.shape[2]:
        raise InvalidArgument(
            f"q {tuple(q.shape)} and k_cache {tuple(k_cache.shape)} must have the shapes (batch, "
            "seqlen_q, heads, dim) and (pages, page_size, kv_heads, dim), with heads a multiple "
            "of kv_heads"
        )
    if is_fp8_kvcache and k_cache.dtype not in _BYTES:
        raise InvalidArgument(f"is_fp8_kvcache is set, but k_cache is {k_cache.dtype}")


def _halves(joint: Tensor, latent: int) -> tuple[Tensor, Tensor | None]:
    return joint[..., :latent], joint[..., latent:] if joint.shape[-1] > latent else None


def _read_cache(rows: Tensor, dim: int, latent: int, descale: Tensor | None) -> dict[str, Any]:
    """One KV head's (pages, page_size, dim or bytes), as the arguments that describe a cache."""
    if rows.dtype in _BYTES and rows.shape[-1] == _ROW_BYTES and latent == _SCALES_START:
        refuse("descale_k", descale, None, "use for it with rows that hold their own scales")
        return {
            "latent_cache": rows[..., :_SCALES_START].view(_FP8),
            "latent_scale": rows[..., _SCALES_START:_ROPE_START].view(torch.float32),
            "rope_cache": rows[..., _ROPE_START:].view(torch.bfloat16),
        }
    if rows.shape[-1] != dim:
        raise Unsupported(
            f"the cache's rows have {rows.shape[-1]} elements: they must have the queries' {dim}, "
            f"or be DeepSeek V3.2's {_ROW_BYTES} bytes"
        )
    latents, ropes = _halves(rows.view(_FP8) if rows.dtype in _BYTES else rows, latent)
    scales = {"latent_scale": descale, "rope_scale": None if ropes is None else descale}
    return {"latent_cache": latents, "rope_cache": ropes, **scales}


def _dense(
    q: Tensor, k_cache: Tensor, latent: int, descale: Tensor | None, options: dict[str, Any]
) -> Any:
    """Each KV head is a call of its own."""
    results = []
    for head, queries in enumerate(q.tensor_split(k_cache.shape[2], dim=2)):
        cache = _read_cache(k_cache[:, :, head], q.shape[-1], latent, descale)
        q_latent, q_rope = _halves(queries, latent)
        results.append(_functions.mla_decode(q_latent, q_rope, **cache, **options))
    if len(results) == 1:
        return results[0]
    return torch.cat([out for out, _ in results], 2), torch.cat([lse for _, lse in results], 1)


def _sparse(
    q: Tensor,
    latent: int,
    descale: Tensor | None,
    options: dict[str, Any],
    k_cache: Tensor | None,
    indices: Tensor | None,
    counts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`indices` is (batch, seqlen_q, slots), and `counts` is (batch,)."""
    if k_cache is None or indices is None:
        raise InvalidArgument("extra_k_cache and extra_indices_in_kvcache must be given together")
    if k_cache.ndim != 4 or k_cache.shape[2] != 1:
        raise Unsupported(f"a cache with indices has one KV head, not shape {tuple(k_cache.shape)}")
    tokens = q.shape[:2]
    q_latent, q_rope = _halves(q.flatten(0, 1), latent)
    out, lse = _functions.sparse_mla(
        q_latent,
        q_rope,
        **_read_cache(k_cache[:, :, 0], q.shape[-1], latent, descale),
        indices=indices.flatten(0, 1),
        counts=None if counts is None else counts[:, None].expand(tokens).flatten(),
        **options,
    )
    return out.unflatten(0, tokens), lse.unflatten(1, tokens).transpose(0, 1).contiguous()


def _with_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> Tensor:
    """The original's sinks may be +inf, and are left out of its LSE, which here has heads last."""
    if sink is None:
        return out
    share = torch.sigmoid(lse - sink).masked_fill(lse == -torch.inf, 0.0)
    return out.mul_(share[..., None])
