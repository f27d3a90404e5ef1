"""How each library is called for a case. Each returns the output in the query's layout."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import aot_attention

from .inputs import Inputs
from .suite import LATENT, Case

Contender: TypeAlias = Callable[[Case, Inputs], Tensor]


class CannotRun(Exception):
    """A peer lacks something that the case needs."""


def ours(case: Case, inputs: Inputs) -> Tensor:
    args, options = arguments(case, inputs)
    out: Tensor = attrgetter(case.function)(aot_attention)(*args, **options)
    return out


def arguments(case: Case, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of the case's public function."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if case.is_sparse and inputs.selection is not None:
        block_indices, gates = inputs.selection
        return (q, k, v, gates if case.function == "nsa.attention" else block_indices), {}
    options: dict[str, Any] = {"causal": case.causal}
    if case.window:
        options["window"] = (case.window - 1, 0)
    if case.bias:
        options["bias"] = inputs.bias
    if case.page:
        options["page_table"] = inputs.page_table
    if case.is_packed:
        options["max_seqlen_q"], options["max_seqlen_k"] = case.longest
        return (q, k, v, inputs.cu_seqlens_q, inputs.cu_seqlens_k), options
    if case.page or _is_ragged(case):
        options["cache_seqlens"] = inputs.key_lengths
    if case.function == "mla_decode":
        parts = (q[..., :LATENT], q[..., LATENT:], k[:, :, 0, :LATENT], k[:, :, 0, LATENT:])
        return parts, options | {"scale": case.d**-0.5}
    return (q, k, v), options


def cudnn(case: Case, inputs: Inputs) -> Tensor:
    _lacks(case, "FP8", "MLA", "paging", "windows", "ragged batches", name="torch's cuDNN call")
    return _through_torch(SDPBackend.CUDNN_ATTENTION, case, inputs)


def fa2(case: Case, inputs: Inputs) -> Tensor:
    _lacks(case, "FP8", "MLA", "paging", "bias", "narrower V", name="torch's FA2")
    if not (case.is_packed or case.window):
        return _through_torch(SDPBackend.FLASH_ATTENTION, case, inputs)
    starts = (inputs.cu_seqlens_q, inputs.cu_seqlens_k) if case.is_packed else (None, None)
    window = {"window_size_left": case.window - 1, "window_size_right": 0} if case.window else {}
    out: Tensor = torch.ops.aten._flash_attention_forward(
        inputs.q, inputs.k, inputs.v, *starts, *case.longest, 0.0, case.causal, False, **window
    )[0]
    return out


def fa3(case: Case, inputs: Inputs) -> Tensor:
    _lacks(case, "fp16", "paging", "windows", "bias", "mixed dtypes", name="this FA3 build")
    try:
        import fa3_fwd_interface as library
    except ImportError as error:
        raise CannotRun(f"{error}: pip install fa3-fwd") from error
    q, k, v, causal = inputs.q, inputs.k, inputs.v, case.causal
    lengths = inputs.key_lengths if _is_ragged(case) else None
    if case.function == "attention":
        out = library.flash_attn_func(q, k, v, causal=causal)
    elif case.is_packed:
        starts = (inputs.cu_seqlens_q, inputs.cu_seqlens_k)
        out = library.flash_attn_varlen_func(q, k, v, *starts, *case.longest, causal=causal)
    elif case.function == "mla_decode":
        rotary = (q[..., LATENT:], k[..., LATENT:])
        out = library.flash_attn_with_kvcache(
            *rotary, v, qv=q[..., :LATENT], cache_seqlens=lengths, causal=causal
        )
    else:
        out = library.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=causal)
    result: Tensor = out
    return result


PEERS: dict[str, Contender] = {"cuDNN": cudnn, "FA2": fa2, "FA3": fa3}


def _through_torch(backend: SDPBackend, case: Case, inputs: Inputs) -> Tensor:
    if case.causal and case.longest.sq != case.longest.sk:
        raise CannotRun("torch's causal mask is aligned top-left")
    q, k, v = (array.transpose(1, 2) for array in (inputs.q, inputs.k, inputs.v))
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask=inputs.bias, is_causal=case.causal, enable_gqa=case.hk != case.h
        )
    return out.transpose(1, 2)


def _is_ragged(case: Case) -> bool:
    return len(set(case.requests)) > 1


def _lacks(case: Case, *features: str, name: str) -> None:
    needed = {
        "FP8": case.kv_dtype == "e4m3",
        "fp16": case.dtype == "fp16",
        "mixed dtypes": case.kv_dtype != case.dtype,
        "MLA": case.function == "mla_decode",
        "paging": case.page,
        "windows": case.window,
        "bias": case.bias,
        "narrower V": case.dv != case.d,
        "ragged batches": case.is_packed or _is_ragged(case),
    }
    for feature in features:
        if needed[feature]:
            raise CannotRun(f"{name} has no {feature}")
