"""Measures eager training beside torch's own attention: a call's host time, and a model's step.

python -m benchmarks.training [--kernels DIR] [--json FILE]
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import aot_attention.torch as adapter
from aot_attention._launch import driver
from aot_attention.compat import flash_attn

_SHAPE = (1, 128, 8, 128)
_SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_BATCHES = ((8, 1024), (4, 2048), (1, 8192))
_STEPS = 21  # Single steps differ by a few percent, which is more than the two attentions do.


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int, burst: int, waits: bool
) -> dict[str, float]:
    """The median seconds of each call. They take shuffled turns, so that all meet the same host.

    The clock stops once the GPU has finished if `waits`, and otherwise when the calls return.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(2 + rounds):  # The first two warm up.
        for name, call in random.sample(list(calls.items()), len(calls)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            if waits:
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / burst)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def call_seconds(with_backward: bool) -> dict[str, float]:
    def timed(function: Callable[..., Any], heads_first: bool) -> Callable[[], object]:
        tensors = [torch.randn(_SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
        *inputs, grad_out = (t.transpose(1, 2) if heads_first else t for t in tensors)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        if with_backward:
            return lambda: torch.autograd.grad(function(*inputs), inputs, grad_out)
        return lambda: function(*inputs)

    calls = {
        "torch's SDPA": timed(torch.nn.functional.scaled_dot_product_attention, True),
        "attention": timed(adapter.attention, False),
        "our SDPA": timed(adapter.scaled_dot_product_attention, True),
        "flash_attn_func": timed(flash_attn.flash_attn_func, False),
    }
    return race(calls, rounds=25, burst=50, waits=False)


def step_seconds() -> dict[str, dict[str, float]]:
    """SmolLM2-135M's architecture with random bfloat16 weights: forward, backward and AdamW."""
    import transformers

    from aot_attention.transformers import register

    with torch.device("cuda"):
        config = transformers.LlamaConfig(**_SMOLLM2_135M)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(implementation: str, tokens: Any) -> None:
        model.config._attn_implementation = implementation
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    figures = {}
    for shape in _BATCHES:
        tokens = torch.randint(config.vocab_size, shape, device="cuda")
        calls = {
            "torch's SDPA": partial(step, "sdpa", tokens),
            "our implementation": partial(step, register(), tokens),
        }
        figures[f"step on {shape[0]} × {shape[1]} tokens"] = race(calls, _STEPS, 1, waits=True)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", help="a folder of kernels to use in place of the package's")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a GPU and a CUDA build of torch\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16 {_SHAPE}")
    figures = {}

    def note(title: str, seconds: dict[str, float]) -> None:
        figures[title] = seconds
        print(title)
        for name, each in seconds.items():
            ratio = each / seconds["torch's SDPA"]
            print(f"  {name:<20}{each * 1e6:10.1f} µs{ratio:7.2f} of torch's", flush=True)

    with ExitStack() as stack:
        if options.kernels:
            stack.enter_context(driver.override(catalog=options.kernels))
        note("forward that needs a gradient", call_seconds(with_backward=False))
        note("forward and backward", call_seconds(with_backward=True))
        for title, seconds in step_seconds().items():
            note(title, seconds)
    if options.json:
        report = {"card": torch.cuda.get_device_name(), "seconds": figures}
        options.json.write_text(json.dumps(report))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
