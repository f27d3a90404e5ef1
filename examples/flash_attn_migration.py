"""Code written for FlashAttention. Run: python examples/flash_attn_migration.py"""

import torch

# The only change. It was: from flash_attn import flash_attn_func, flash_attn_with_kvcache
from aot_attention.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache


def main(device: str = "cuda") -> None:
    q, k, v = torch.randn(3, 2, 100, 4, 64, device=device, dtype=torch.float16)
    whole = flash_attn_func(q, k, v, causal=True)

    k_cache, v_cache = torch.empty(2, 2, 256, 4, 64, device=device, dtype=torch.float16)
    for start, end in ((0, 99), (99, 100)):  # a prompt, then one token
        new = slice(start, end)
        step = flash_attn_with_kvcache(
            q[:, new], k_cache, v_cache, k[:, new], v[:, new], cache_seqlens=start, causal=True
        )
        difference = (step - whole[:, new]).abs().max()
        print(f"tokens {start} to {end}: cached and whole differ by {difference:.4f}")


if __name__ == "__main__":
    main()
