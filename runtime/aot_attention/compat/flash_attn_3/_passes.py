"""FlashAttention 3's private forward and backward functions, which ring attention calls itself.

They record no gradient. The partial results and the backward's row sums are empty.
"""

from typing import Any

import torch
from torch import Tensor

from ..._errors import InvalidArgument
from ...torch import _functions
from .. import _flash_attn_3
from .._conventions import hint, refuse, scores
from . import _interface


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and the splits' partial outputs and LSEs."""
    options: dict[str, Any] = {
        "qv": qv, "out": out_, "q_descale": q_descale, "k_descale": k_descale,
        "v_descale": v_descale, "softmax_scale": softmax_scale, "causal": causal,
        "window_size": (window_size_left, window_size_right), "attention_chunk": attention_chunk,
        "softcap": softcap, "num_splits": num_splits, "pack_gqa": pack_gqa, "sm_margin": sm_margin,
        "return_softmax_lse": True,
    }  # fmt: skip
    cache: dict[str, Any] = {
        "k": k_new, "v": v_new, "cu_seqlens_k_new": cu_seqlens_k_new, "page_table": page_table,
        "cache_batch_idx": kv_batch_idx, "cache_leftpad": leftpad_k, "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin, "rotary_seqlens": seqlens_rotary,
    }  # fmt: skip
    is_cached = any([each is not None for each in cache.values()])
    with torch.no_grad():
        if cu_seqlens_k is not None:
            if is_cached or cu_seqlens_q is None:
                raise InvalidArgument(
                    "cu_seqlens_k needs cu_seqlens_q, and none of a cache's arguments: new keys, "
                    "page_table, kv_batch_idx, leftpad_k or the rotary ones"
                )
            out, lse = _interface.flash_attn_varlen_func(
                q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q,
                seqused_k, **options,
            )  # fmt: skip
        else:
            refuse("seqused_q", seqused_q, None, "count of used queries without cu_seqlens_k")
            if is_cached or cu_seqlens_q is not None or seqused_k is not None:
                out, lse, _, _ = _interface.flash_attn_with_kvcache(
                    q, k, v, cache_seqlens=seqused_k, cu_seqlens_q=cu_seqlens_q,
                    max_seqlen_q=max_seqlen_q, rotary_interleaved=rotary_interleaved, **cache,
                    **options,
                )  # fmt: skip
            else:
                out, lse = _interface.flash_attn_func(q, k, v, **options)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # The original spells these two so.
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv."""
    if (cu_seqlens_q is None) != (cu_seqlens_k is None):
        raise InvalidArgument("give both cu_seqlens_q and cu_seqlens_k, or neither")
    options: dict[str, Any] = {
        **scores(softmax_scale, is_causal, (window_size_left, window_size_right), softcap),
        "seqused_k": sequed_k, "grad_q": dq, "grad_k": dk, "grad_v": dv,
        "deterministic": bool(deterministic), "sm_margin": sm_margin,
    }  # fmt: skip
    tensors = dout, q, k, v, out, softmax_lse
    with torch.no_grad():
        if cu_seqlens_q is None:
            _functions.attention_backward(*tensors, seqused_q=sequed_q, **options)
        else:
            options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
            if sequed_q is not None:
                options = _flash_attn_3.without_unused_queries(options, sequed_q)
            _functions.attention_varlen_backward(
                *tensors, max_seqlen_q=hint(max_seqlen_q), max_seqlen_k=hint(max_seqlen_k),
                **options,
            )  # fmt: skip
    return softmax_lse.new_empty(0)
