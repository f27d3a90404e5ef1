"""FlashAttention 3's own arguments, in our terms."""

from typing import Any

import torch

from .._errors import InvalidArgument, Unsupported
from ..torch import _functions

_SCALES = ("q_scale", "k_scale", "v_scale")


def descales(k: torch.Tensor, given: tuple[Any, Any, Any]) -> dict[str, Any]:
    if k.dtype != torch.float8_e4m3fn:  # FlashAttention descales nothing else.
        return {}
    return {name: given[i] for i, name in enumerate(_SCALES)}


def options(
    k: torch.Tensor, scales: tuple[Any, Any, Any], attention_chunk: int, sm_margin: int
) -> dict[str, Any]:
    chunk = {"chunk": attention_chunk} if attention_chunk else {}
    return {**descales(k, scales), **chunk, "sm_margin": sm_margin}


def suits_mla(q: Any, k: Any, v: Any, qv: Any, options: dict[str, Any]) -> bool:
    """Whether the MLA kernels, which read the cache where it lies, can serve a call with qv."""
    if k.ndim != 4 or v.ndim != 4 or (k.shape[2], v.shape[2]) != (1, 1) or k.dtype != q.dtype:
        return False
    if q.dtype not in (torch.float16, torch.bfloat16) or _functions.needs_gradient(
        (q, k, v, qv), {}
    ):
        return False
    is_plain = options["window"] == (None, None) and options["softcap"] is None
    return is_plain and "chunk" not in options and k.shape[3] == 64 and v.shape[3] in (256, 512)


def latent(q: Any, k: Any, v: Any, qv: Any, options: dict[str, Any], **call: Any) -> Any:
    """MLA: k is the rotary part and v the latent."""
    scale = options["scale"]
    return _functions.mla_decode(
        qv,
        q,
        v[:, :, 0],
        k[:, :, 0],
        scale=(q.shape[-1] + qv.shape[-1]) ** -0.5 if scale is None else scale,
        **{name: options[name] for name in ("causal", "sinks", "return_lse", "out", "sm_margin")},
        **call,
    )


def joined(q: Any, k: Any, v: Any, qv: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """q kᵀ + qv vᵀ is one product of wider rows. This copies the keys and the values."""
    if torch.float8_e4m3fn in (q.dtype, k.dtype):
        raise Unsupported("qv cannot be combined with FP8, as in FlashAttention")
    if qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        raise InvalidArgument(
            "qv must have q's rows and v's width, and k must have v's rows, but the shapes of "
            f"q, qv, k and v are {', '.join([str(tuple(each.shape)) for each in (q, qv, k, v)])}"
        )
    return torch.cat([q, qv], -1), torch.cat([k, v], -1)


def without_unused_queries(arguments: dict[str, Any], seqused_q: torch.Tensor) -> dict[str, Any]:
    """Follows each sequence with one that holds its unused queries, and has no keys."""
    cu_seqlens_q, cu_seqlens_k = arguments["cu_seqlens_q"], arguments["cu_seqlens_k"]
    ends = torch.minimum(cu_seqlens_q[:-1] + seqused_q.clamp(min=0), cu_seqlens_q[1:])
    doubled = {
        "cu_seqlens_q": torch.cat(
            [cu_seqlens_q[:1], torch.stack([ends, cu_seqlens_q[1:]], 1).flatten()]
        ),
        "cu_seqlens_k": cu_seqlens_k.repeat_interleave(2)[1:],
    }
    for name in ("seqused_k", *_SCALES):
        if arguments.get(name) is not None:
            doubled[name] = arguments[name].repeat_interleave(2, dim=0)
    return {**arguments, **doubled}
