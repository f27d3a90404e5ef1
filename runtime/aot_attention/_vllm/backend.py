"""What the backends with and without MLA share."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

FP8_CACHES = ("fp8", "fp8_e4m3")


class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "AOT_ATTENTION"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """Any page size works. This keeps vLLM's own choices to those that load by TMA."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major == 8 or tuple(capability) == (9, 0)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in FP8_CACHES and head_size % 16:
            return "an FP8 cache needs a head size that is a multiple of 16"
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return "a 16-bit cache must have the model's dtype"
        return None


def num_splits() -> int | None:
    """With one split, a token's bits depend on nothing else in the batch."""
    return 1 if envs.VLLM_BATCH_INVARIANT else None


def as_stored(kv_cache: torch.Tensor) -> torch.Tensor:
    """vLLM allocates an FP8 cache as bytes."""
    return kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache
