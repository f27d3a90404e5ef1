"""Times vLLM's engine on AOT_ATTENTION and on its own backends, with layers of an 8B Qwen3's shape.

    python -m benchmarks.vllm_throughput [--against FLASH_ATTN TRITON_ATTN]

Each backend has an engine in a process of its own. They take turns, so that the card's drift in
heat and clock falls on all alike.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from .vllm_engine import generate, start

VOCABULARY = 151936
Workload = tuple[list[list[int]], list[int]]  # prompts, and the lengths of their answers
_engine: Any = None


def long_context(rng: random.Random) -> Workload:
    lengths = (8_000, 32_000, 16_000, 60_000)
    return [rng.choices(range(VOCABULARY), k=length) for length in lengths], [128] * len(lengths)


def chat(rng: random.Random) -> Workload:
    """A shared system prompt, and histories whose median is about 650 tokens."""
    system = rng.choices(range(VOCABULARY), k=200)
    lengths = [min(int(rng.lognormvariate(6.5, 0.8)), 6000) for _ in range(128)]
    prompts = [system + rng.choices(range(VOCABULARY), k=length) for length in lengths]
    return prompts, [rng.randint(32, 256) for _ in prompts]


WORKLOADS = {"long context": long_context, "chat": chat}


def _start(backend: str, layers: int, compiled: bool) -> None:
    import transformers

    global _engine
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3Config(
            architectures=["Qwen3ForCausalLM"],
            vocab_size=VOCABULARY,
            intermediate_size=12288,
            num_hidden_layers=layers,
            num_key_value_heads=8,
            max_position_embeddings=65536,
        ).save_pretrained(folder)
        _engine = start(
            folder,
            backend,
            compiled=compiled,
            load_format="dummy",
            kv_cache_memory_bytes=layers * 700 << 20,  # 179,200 tokens, which hold either workload
            max_num_seqs=128,
        )
    _engine.apply_model(_randomize)


def _randomize(model: Any) -> None:
    """vLLM's dummy weights make every score nearly zero, which no real model's are."""
    for weight in model.parameters():
        weight.data.normal_(std=0.02) if weight.ndim == 2 else weight.data.fill_(1)


def _tokens_a_second(workload: str) -> float:
    prompts, lengths = WORKLOADS[workload](random.Random(0))
    _engine.reset_prefix_cache()
    begin = time.perf_counter()
    generate(_engine, prompts, lengths)
    return (sum(map(len, prompts)) + sum(lengths)) / (time.perf_counter() - begin)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["FLASH_ATTN"], metavar="BACKEND")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up")
    parser.add_argument("--no-compile", action="store_true", help="start without torch.compile")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    arguments = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    engines = {
        backend: ProcessPoolExecutor(1, spawn) for backend in ("AOT_ATTENTION", *arguments.against)
    }
    for starting in [
        process.submit(_start, backend, arguments.layers, not arguments.no_compile)
        for backend, process in engines.items()
    ]:
        starting.result()
    figures = {}
    for workload in WORKLOADS:
        rates: dict[str, list[float]] = {backend: [] for backend in engines}
        for _ in range(1 + arguments.rounds):
            for backend, process in engines.items():
                rates[backend].append(process.submit(_tokens_a_second, workload).result())
        figures[workload] = {backend: timed for backend, (_, *timed) in rates.items()}
        for backend, timed in figures[workload].items():
            print(
                f"{workload}, {backend}: {statistics.median(timed):,.0f} tokens a second "
                f"({min(timed):,.0f} to {max(timed):,.0f})",
                flush=True,
            )
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
