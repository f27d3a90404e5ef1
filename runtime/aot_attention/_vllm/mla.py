"""vLLM's backend for MLA layers.

vLLM absorbs the projections for short queries, which then attend to the latents in `forward_mqa`.
For prompts it expands the latents to keys and values, and calls the prefill backend.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from .._api.cache import store_kv
from .._api.forward import attention_varlen
from .._api.mla import mla_decode
from .._errors import Unsupported
from .backend import FP8_CACHES, Backend, as_stored, num_splits

# For each head and key, absorbed attention takes 2,176 operations a query. Expanded attention takes
# 640, and 262,144 to expand the key. They cost the same at 171 queries.
MOST_ABSORBED_TOKENS = 128


class AotMLABackend(Backend, MLACommonBackend):
    @staticmethod
    def get_builder_cls() -> type["AotMLABuilder"]:
        return AotMLABuilder

    @staticmethod
    def get_impl_cls() -> type["AotMLAImpl"]:
        return AotMLAImpl


class AotMLABuilder(MLACommonMetadataBuilder):
    # vLLM plans the expansion of a prompt's context on the host, so only decodes have full graphs.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = MOST_ABSORBED_TOKENS

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            # The expanded form rounds differently, and again wherever vLLM cuts a prompt.
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)


class AotMLAImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.num_splits = num_splits()
        # The layer picks its prefill backend just after this. A user's own choice stands.
        config = get_current_vllm_config().attention_config
        if config.mla_prefill_backend is None:
            config.mla_prefill_backend = PREFILL

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not kv_cache.numel():
            return
        scale = k_scale if kv_cache_dtype in FP8_CACHES and not skip_scale else None
        latent, rows = kv_c_normed.unsqueeze(1), as_stored(kv_cache).unsqueeze(2)
        # `store_kv` writes two arrays. With no rotary part, they are the latent's halves.
        new = (latent, k_pe) if self.qk_rope_head_dim else latent.chunk(2, dim=2)
        caches = rows.split([part.shape[2] for part in new], dim=3)
        slots = slot_mapping.flatten()
        store_kv(new[0], new[1], caches[0], caches[1], slots, k_scale=scale, v_scale=scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, Tensor]:
        """The output, and the `(tokens, heads)` LSE by which vLLM merges a sharded context."""
        queries, caches = self._split(q), self._split(kv_c_and_k_pe_cache)
        lengths, table = attn_metadata.decode.seq_lens, attn_metadata.decode.block_table
        options: dict[str, Any] = {
            "scale": self.scale,
            "num_splits": self.num_splits,
            "return_lse": True,
        }
        if self.kv_cache_dtype in FP8_CACHES:
            options["latent_scale"] = layer._k_scale
            options["rope_scale"] = layer._k_scale if self.qk_rope_head_dim else None
        tokens = len(queries[0])
        if attn_metadata.max_query_len > 1 or tokens != len(lengths):
            starts = attn_metadata.query_start_loc[: len(lengths) + 1]
            if self.num_splits is None:
                options.update(cache_seqlens=lengths, page_table=table, cu_seqlens_q=starts)
                out, lse = mla_decode(*queries, *caches, causal=True, **options)
                return out, lse.T
            lengths, table = _one_request_a_token(tokens, starts, lengths, table)
        latent, rope = (x if x is None else x.unsqueeze(1) for x in queries)
        options.update(cache_seqlens=lengths, page_table=table)
        out, lse = mla_decode(latent, rope, *caches, **options)
        return out.squeeze(1), lse.squeeze(2)

    def _split(self, rows: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The latent, and the rotary part if the model has one."""
        if not isinstance(rows, tuple):
            rows = rows[..., : self.kv_lora_rank], rows[..., self.kv_lora_rank :]
        return rows[0], rows[1] if self.qk_rope_head_dim else None


def _one_request_a_token(
    tokens: int, starts: Tensor, lengths: Tensor, table: Tensor
) -> tuple[Tensor, Tensor]:
    """Lengths and a page table that make each token a decode, with the bits of one."""
    ends = starts[1:]
    token = torch.arange(tokens, dtype=torch.int32, device=starts.device)
    request = torch.searchsorted(ends, token, right=True).clamp_(max=len(ends) - 1)
    return (lengths - ends)[request] + token + 1, table[request]


class AotMLAPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return Backend.get_name()

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise Unsupported("AOT_ATTENTION does not quantize its output")
        starts = self._prefill_metadata.query_start_loc
        options: dict[str, Any] = {
            "scale": self.scale,
            "return_lse": return_softmax_lse,
            "out": out,
        }
        return attention_varlen(q, k, v, starts, starts, causal=True, **options)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        starts = chunk.query_start_loc, chunk.cu_seq_lens
        return attention_varlen(q, k, v, *starts, scale=self.scale, return_lse=True, out=out)


PREFILL = MLAPrefillBackendEnum.register(Backend.get_name(), f"{__name__}.AotMLAPrefill")
