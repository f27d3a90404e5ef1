"""The caches of the MLA cases, and how we and FlashMLA are called with them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .inputs import Inputs
from .suite import LATENT, Case

FLASH_MLA_PAGE = 64
_SCALES_END, _ROW_BYTES = 528, 656


def deepseek_rows(k: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """FP8 keys as rows of 656 bytes, and those rows' latents, scales and rotary parts."""
    rows = torch.empty((*k.shape[:-1], _ROW_BYTES), dtype=torch.uint8, device=k.device)
    latent = rows[..., :LATENT].view(k.dtype).copy_(k[..., :LATENT])
    scales = rows[..., LATENT:_SCALES_END].view(torch.float32).fill_(1.0)
    return rows, latent, scales, rows[..., _SCALES_END:].view(torch.bfloat16).copy_(k[..., LATENT:])


def arguments(
    case: Case, inputs: Inputs, dense_options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    q, k = inputs.q, inputs.k[:, :, 0]
    options: dict[str, Any] = {"scale": case.d**-0.5}
    caches = k[..., :LATENT], k[..., LATENT:]
    if case.row_scales:
        _, latent, options["latent_scale"], rope = deepseek_rows(k)
        caches = latent, rope
    if case.function == "sparse_mla":
        return (q[:, 0, :, :LATENT], q[:, 0, :, LATENT:], *caches, inputs.page_table), options
    return (q[..., :LATENT], q[..., LATENT:], *caches), options | dense_options


def flash_mla(library: Any, case: Case, inputs: Inputs) -> Callable[[], Any]:
    """Its plan is made before it is timed. It has FP8 keys only under FP8 queries."""
    q, k, plan = inputs.q, inputs.k, library.get_mla_metadata()[0]
    decode = partial(library.flash_mla_with_kvcache, use_legacy=True)
    if case.function == "sparse_mla":
        assert inputs.page_table is not None
        indices = inputs.page_table[:, None]
        if not case.row_scales:
            arrays = q[:, 0], k[:, 0], indices
            return partial(library.flash_mla_sparse_fwd, *arrays, case.d**-0.5, use_legacy=True)
        rows = deepseek_rows(k)[0].view(-1, FLASH_MLA_PAGE, 1, _ROW_BYTES)
        call = partial(decode, q, rows, None, None, LATENT, plan, indices=indices)
    else:
        options: dict[str, Any] = {"causal": case.causal}
        if case.kv_dtype == "e4m3":
            q, one = q.to(k.dtype), torch.ones(1, device=q.device)
            options |= {"is_fp8_kvcache": True, "descale_q": one, "descale_k": one}
            plan.tile_scheduler_metadata, plan.num_splits = library.get_mla_decoding_metadata(
                inputs.key_lengths, q.shape[1] * case.h, 1, is_fp8_kvcache=True, use_legacy=True
            )
        call = partial(decode, q, k, inputs.page_table, inputs.key_lengths, LATENT, plan, **options)
    call()  # The first call fills the plan.
    return call
