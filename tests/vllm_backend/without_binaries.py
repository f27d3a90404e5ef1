"""Makes vLLM's CUDA platform load with no GPU. Stands in for its compiled libraries."""

import sys
from unittest import mock

import torch

for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn"):
    sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())

import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class Emulated(NonNvmlCudaPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    get_device_capability = staticmethod(lambda device_id=0: DeviceCapability(9, 0))
    get_device_name = staticmethod(lambda device_id=0: "the emulator")
    get_device_total_memory = staticmethod(lambda device_id=0: 80 << 30)
    is_pin_memory_available = staticmethod(lambda: False)
    import_kernels = staticmethod(lambda: None)


vllm.platforms.current_platform = Emulated()

from vllm import _custom_ops  # noqa: E402
from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch  # noqa: E402


def gather(src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, scale, **rest):
    """Copies the earlier latents of prompts out of their pages."""
    request = token_to_seq[:num_tokens]
    position = torch.arange(num_tokens) - cu_seq_lens[request] + rest["seq_starts"][request]
    page_size = src_cache.shape[1]
    rows = src_cache[block_table[request, position // page_size], position % page_size]
    dst[:num_tokens] = rows.float() * scale


_custom_ops.gather_and_maybe_dequant_cache = gather
_custom_ops.merge_attn_states = _merge_attn_states_torch
_custom_ops.cutlass_scaled_mm_supports_fp8 = lambda capability: False
_custom_ops.cutlass_scaled_mm_supports_block_fp8 = lambda capability: False
