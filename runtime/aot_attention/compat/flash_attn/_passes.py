"""FlashAttention 2's private forward and backward functions, which ring attention calls itself.

They record no gradient. The generator's state is dropout's seed. The backward's row sums are empty.
"""

from typing import Any

import torch
from torch import Tensor

from ..._errors import InvalidArgument
from ...torch import _functions
from .. import _cache_layout
from .._conventions import dropout, hint, refuse, scores, with_positive_infinity
from . import _probabilities


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, the probabilities and the generator's state."""
    options = scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= {"alibi_slopes": alibi_slopes, **dropout(dropout_p, q)}
    with torch.no_grad():
        out, lse = _functions.attention(q, k, v, return_lse=True, **options)
    weights = _probabilities.of_batch(q, k, options) if return_softmax else out.new_empty(0)
    return out, with_positive_infinity(lse), weights, _state(out, options)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `_flash_attn_forward`, for packed sequences."""
    refuse("leftpad_k", leftpad_k, None, "left padding of packed keys")
    options = scores(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options |= {"alibi_slopes": alibi_slopes, "seqused_k": seqused_k, "page_table": block_table}
    options |= dropout(dropout_p, q)
    if zero_tensors:
        options["out"] = q.new_zeros((*q.shape[:-1], v.shape[-1]))
        options["lse"] = q.new_full((q.shape[1], q.shape[0]), -torch.inf, dtype=torch.float32)
    with torch.no_grad():
        out, lse = _cache_layout.call(
            _functions.attention_varlen, False, q, k, v, cu_seqlens_q, cu_seqlens_k,
            max_seqlen_q=hint(max_seqlen_q), max_seqlen_k=hint(max_seqlen_k),
            num_splits=num_splits or None, return_lse=True, **options,
        )  # fmt: skip
    packing = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    weights = (
        _probabilities.of_packed(q, k, *packing, options) if return_softmax else out.new_empty(0)
    )
    return out, with_positive_infinity(lse), weights, _state(out, options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv."""
    with torch.no_grad():
        _functions.attention_backward(
            dout, q, k, v, out, softmax_lse, grad_q=dq, grad_k=dk, grad_v=dv,
            alibi_slopes=alibi_slopes, deterministic=bool(deterministic),
            **_same_dropout(dropout_p, rng_state),
            **scores(softmax_scale, causal, (window_size_left, window_size_right), softcap),
        )  # fmt: skip
    return softmax_lse.new_empty(0)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """As `_flash_attn_backward`, for packed sequences."""
    with torch.no_grad():
        for gradient in (dq, dk, dv):
            if zero_tensors and gradient is not None:
                gradient.zero_()
        _functions.attention_varlen_backward(
            dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, grad_q=dq, grad_k=dk,
            grad_v=dv, max_seqlen_q=hint(max_seqlen_q), max_seqlen_k=hint(max_seqlen_k),
            alibi_slopes=alibi_slopes, deterministic=bool(deterministic),
            **_same_dropout(dropout_p, rng_state),
            **scores(softmax_scale, causal, (window_size_left, window_size_right), softcap),
        )  # fmt: skip
    return softmax_lse.new_empty(0)


def _state(out: Tensor, options: dict[str, Any]) -> Tensor:
    """Two int64 on the GPU, as in FlashAttention. Each holds a word of the seed."""
    return options["seed"].long() if "seed" in options else out.new_empty(0, dtype=torch.int64)


def _same_dropout(dropout_p: float, rng_state: Tensor | None) -> dict[str, Any]:
    if not dropout_p:
        return {}
    if rng_state is None or rng_state.shape != (2,):
        raise InvalidArgument(
            "with dropout, rng_state must be the last result of the forward function, so that "
            "the same weights are dropped"
        )
    return {"dropout": dropout_p, "seed": rng_state.int()}
