"""vLLM's backend for decoder, encoder and cross-attention layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp

from .._api.cache import store_kv
from .._api.decode import attention_with_kvcache
from .._api.forward import attention_varlen
from .._api.merge import merge_states
from .._errors import Unsupported
from .backend import FP8_CACHES, Backend, as_stored, num_splits

MAX_HEAD_SIZE = 512


class AotAttentionBackend(Backend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_builder_cls() -> type["AotAttentionBuilder"]:
        return AotAttentionBuilder

    @staticmethod
    def get_impl_cls() -> type["AotAttentionImpl"]:
        return AotAttentionImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


@dataclass
class Batch:
    """One step's metadata. The tensors are vLLM's own buffers, which it refills for each replay.

    vLLM's wrappers for cross-attention and local attention read and add attributes.
    """

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    decodes_only: bool


class AotAttentionBuilder(AttentionMetadataBuilder):
    """The kernels divide their work on the GPU, so there is no schedule to build or refresh."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common, requests = common_attn_metadata, common_attn_metadata.num_reqs
        if isinstance(common.causal, Tensor):
            raise Unsupported("AOT_ATTENTION cannot mix causal and non-causal requests in a batch")
        return Batch(
            common.num_actual_tokens,
            common.query_start_loc[: requests + 1],
            common.seq_lens[:requests],
            common.block_table_tensor[:requests],
            common.slot_mapping,
            common.causal,
            # For a graph, `max_query_len` bounds every replay, and its padding comes last.
            common.max_query_len == 1 and common.num_actual_tokens == requests,
        )

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        pass


class AotAttentionImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """vLLM itself gives a layer that shares a cache the cache, and skips its write."""
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.softcap = float(scale), logits_soft_cap or None
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        self.has_cache = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)
        self.reach = None if sliding_window is None else sliding_window - 1
        self.num_splits = num_splits()
        self.slopes = None
        if alibi_slopes is not None:
            # This runs with the model's device as the default.
            self.slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        self.is_sharded = self.has_cache and self.dcp_world_size > 1
        if self.is_sharded:
            if sliding_window or alibi_slopes is not None or attn_type != AttentionType.DECODER:
                raise Unsupported(
                    "AOT_ATTENTION has no windows, ALiBi or cross-attention under decode context "
                    "parallelism"
                )
            self.parallel_config = get_current_vllm_config().parallel_config

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        # The cache is empty until vLLM has measured how much memory is left for it.
        if self.has_cache and kv_cache.numel():
            store_kv(key, value, *self._split(kv_cache), slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise Unsupported("AOT_ATTENTION does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        batch, starts = attn_metadata, attn_metadata.query_start_loc
        q, out = query[: batch.num_actual_tokens], output[: batch.num_actual_tokens]
        options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.softcap,
            "num_splits": self.num_splits,
            "causal": batch.causal and self.has_cache,
            "window": (self.reach, None if batch.causal and self.has_cache else self.reach),
            "alibi_slopes": self.slopes,
            "sinks": self.sinks,
        }
        if not self.has_cache:
            attention_varlen(q, key, value, starts, starts, out=out, **options)
            return output
        if self.is_sharded:
            new = attention_varlen(q, key, value, starts, starts, return_lse=True, **options)
            earlier = self._attend_to_shards(layer, q, kv_cache, batch)
            merge_states((new[0], earlier[0]), (new[1], earlier[1].T), out=out)
            return output
        k, v = self._split(kv_cache)
        options.update(self._scales(layer), page_table=batch.block_table)
        # The decode kernel is faster, but its bits are not those of a prompt's chunks.
        if batch.decodes_only and self.num_splits is None:
            q, out = q.unsqueeze(1), out.unsqueeze(1)
            attention_with_kvcache(q, k, v, cache_seqlens=batch.seq_lens, out=out, **options)
        else:
            attention_varlen(q, k, v, starts, None, seqused_k=batch.seq_lens, out=out, **options)
        return output

    def _attend_to_shards(
        self, layer: Any, q: Tensor, kv_cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The output and `(tokens, heads)` LSE over the keys of earlier steps.

        Under decode context parallelism those are dealt out among the ranks. Each rank attends to
        its share for all the group's heads, and vLLM merges the parts by their LSEs.
        """
        group, starts = get_dcp_group(), batch.query_start_loc
        lengths = get_dcp_local_seq_lens(
            batch.seq_lens - starts.diff(),
            self.dcp_world_size,
            self.dcp_rank,
            self.parallel_config.cp_kv_cache_interleave_size,
        )
        out, lse = attention_varlen(
            group.all_gather(q.contiguous(), dim=1),
            *self._split(kv_cache),
            starts,
            None,
            seqused_k=lengths,
            page_table=batch.block_table,
            scale=self.scale,
            softcap=self.softcap,
            num_splits=self.num_splits,
            return_lse=True,
            **self._scales(layer),
        )
        by_all_to_all = self.parallel_config.dcp_comm_backend == "a2a"
        combine = dcp.dcp_a2a_lse_reduce if by_all_to_all else dcp.cp_lse_ag_out_rs
        out, lse = combine(out, lse.T, group, return_lse=True)
        return out, lse

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """K and V from vLLM's `(pages, kv_heads, page_size, dim + value_dim)`, in any strides."""
        pages = as_stored(kv_cache).transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Tensor]:
        if self.kv_cache_dtype not in FP8_CACHES:
            return {}
        return {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
