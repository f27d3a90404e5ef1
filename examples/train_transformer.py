"""Trains a small transformer twice, with torch's attention and with ours, from the same start.

Run: python examples/train_transformer.py

Each sequence is a random phrase followed by its repeat, which only attention can predict.
"""

from collections.abc import Callable

import torch
from torch import nn

from aot_attention.torch import scaled_dot_product_attention

VOCABULARY, PHRASE, WIDTH, HEADS, LAYERS = 64, 32, 128, 2, 2
Attention = Callable[..., torch.Tensor]


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.from_heads(self.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(2 * PHRASE - 1, WIDTH))
        self.blocks = nn.Sequential(*(Block(attention) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


def train(attention: Attention, device: str, steps: int, batch: int) -> list[float]:
    """The loss on the repeats, at each step."""
    torch.manual_seed(0)
    model = Transformer(attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for tokens in torch.randint(VOCABULARY, (steps, batch, PHRASE)).repeat(1, 1, 2).to(device):
        with torch.autocast(device, torch.bfloat16):
            logits = model(tokens[:, :-1])[:, PHRASE - 1 :]
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, PHRASE:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [float(loss) for loss in losses]


def main(device: str = "cuda", steps: int = 300, batch: int = 32) -> list[tuple[float, float]]:
    theirs = train(nn.functional.scaled_dot_product_attention, device, steps, batch)
    ours = train(scaled_dot_product_attention, device, steps, batch)
    print("step   torch    ours")
    for step in (*range(0, steps - 1, 25), steps - 1):
        print(f"{step:4}  {theirs[step]:6.4f}  {ours[step]:6.4f}")
    return list(zip(theirs, ours, strict=True))


if __name__ == "__main__":
    main()
