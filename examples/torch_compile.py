"""One compiled graph for every length. Run: python examples/torch_compile.py"""

import torch

from aot_attention.torch import attention


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    q, k, v = (x @ weight).unflatten(-1, (3, 4, 64)).unbind(2)  # slices: nothing is copied
    return attention(q, k, v, causal=True, window=(127, 0)).flatten(2) + x


def main(device: str = "cuda", backend: str = "inductor") -> None:
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    weight = torch.randn(256, 768, device=device, dtype=torch.bfloat16) / 16
    for length in (30, 200):
        x = torch.randn(2, length, 256, device=device, dtype=torch.bfloat16)
        difference = (compiled(x, weight) - layer(x, weight)).abs().max()
        print(f"length {length}: compiled and eager differ by {difference:.4f}")


if __name__ == "__main__":
    main()
