"""ring-flash-attn on one rank."""

import sys
from unittest.mock import Mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from comparing import compare

# Its adapter for transformers cannot be imported beside transformers 5, whatever `flash_attn` is.
sys.modules["ring_flash_attn.adapters"] = Mock()
import ring_flash_attn  # noqa: E402

torch.manual_seed(0)
torch.distributed.init_process_group(
    "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
)
inputs = [torch.randn(1, 512, 4, 128, device="cuda").bfloat16().requires_grad_() for _ in "qkv"]
grad_out, offsets = torch.randn_like(inputs[0]), torch.tensor([0, 512], device="cuda").int()


def results(name, out):
    tensors = out, *torch.autograd.grad(out, inputs, grad_out.to(out))
    return {f"{name} {x}": t for x, t in zip(("out", "dq", "dk", "dv"), tensors, strict=True)}


for name in ("ring", "zigzag_ring", "stripe", "ring_varlen", "zigzag_ring_varlen"):
    kind, is_packed, _ = name.partition("_varlen")
    function = getattr(ring_flash_attn, f"{kind}_flash_attn{is_packed}_func")
    if is_packed:
        out = function(*[x[0] for x in inputs], offsets, 512, causal=True)[None]
    else:
        out = function(*inputs, causal=True)
    with sdpa_kernel(SDPBackend.MATH):
        heads_first = [x.float().transpose(1, 2) for x in inputs]
        expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    compare(results(name, out), results(name, expected.transpose(1, 2)), 1e-2)
torch.distributed.destroy_process_group()
