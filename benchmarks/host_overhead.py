"""Measures what a call costs the host: warm, with a new shape, and first in a process.

python -m benchmarks.host_overhead [--kernels DIR] [--json FILE]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

_SHAPE = (1, 128, 8, 128)
_BURST = 200  # calls between synchronisations, too few to fill the driver's launch queue


def _tensor(*shape: int) -> Any:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _load_package(stack: ExitStack, kernels: str | None) -> Any:
    import aot_attention

    if kernels:
        from aot_attention._launch import driver as _driver

        stack.enter_context(_driver.override(catalog=kernels))
    return aot_attention


def warm_microseconds(call: Callable[[], object]) -> float:
    """The median over bursts of the mean time to return, without waiting for the GPU."""
    means = []
    for _ in range(60):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_BURST):
            call()
        means.append((time.perf_counter() - start) / _BURST * 1e6)
    return statistics.median(means[10:])


def new_shape_microseconds(attention: Callable[..., object]) -> float:
    """The median of single calls, each with a key length that no call has had."""
    q, keys = _tensor(*_SHAPE), _tensor(1, 1024, *_SHAPE[2:])
    times = []
    for k in [keys[:, :length] for length in range(200, 1000)]:
        start = time.perf_counter()
        attention(q, k, k)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def new_count_microseconds(package: Any) -> dict[str, float]:
    """Medians over an engine's steps, each with a token count that no call has had."""
    cache, new = _tensor(64, 16, *_SHAPE[2:]), _tensor(1000, *_SHAPE[2:])
    other, slots = torch.zeros_like(cache), torch.arange(1000, device="cuda")
    table = torch.arange(64, dtype=torch.int32, device="cuda")[None]
    times: dict[str, list[float]] = {"store_kv": [], "attention_varlen": []}
    for tokens in range(200, 1000):
        x, own_slots = new[:tokens], slots[:tokens]
        offsets = torch.tensor([0, tokens], dtype=torch.int32, device="cuda")
        paging = {"seqused_k": offsets[1:], "page_table": table}
        start = time.perf_counter()
        package.store_kv(x, x, cache, other, own_slots)
        middle = time.perf_counter()
        package.attention_varlen(x, cache, other, offsets, None, **paging, causal=True)
        times["attention_varlen"].append((time.perf_counter() - middle) * 1e6)
        times["store_kv"].append((middle - start) * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def new_batch_microseconds(package: Any) -> list[float]:
    """Each of an engine's first calls, with 1 to 256 requests and a new token count."""
    draw, cache, q = random.Random(0), _tensor(256, 16, 2, 128), _tensor(4096, *_SHAPE[2:])
    table = torch.arange(256, dtype=torch.int32, device="cuda").repeat(256, 1)
    package.preload(dtype="bfloat16", head_dim=128)
    times = []
    for tokens in draw.sample(range(256, 4096), 2000):
        batch = int(2 ** draw.uniform(0, 8))
        offsets = (torch.arange(batch + 1, dtype=torch.int32) * tokens // batch).cuda()
        paging = {"seqused_k": offsets.diff(), "page_table": table[:batch]}
        x = q[:tokens]
        start = time.perf_counter()
        package.attention_varlen(x, cache, cache, offsets, None, **paging, causal=True)
        times.append((time.perf_counter() - start) * 1e6)
    return times


def first_result_milliseconds(kernels: str | None) -> float:
    """The median over new processes, each of which has a context before the clock starts."""
    command = [sys.executable, os.path.abspath(__file__), "--first"]
    command += ["--kernels", kernels] if kernels else []
    return statistics.median(float(subprocess.check_output(command)) for _ in range(3))


def _time_first_result(kernels: str | None) -> float:
    q, k, v = (_tensor(*_SHAPE) for _ in "qkv")
    torch.cuda.synchronize()
    with ExitStack() as stack:
        start = time.perf_counter()
        _load_package(stack, kernels).attention(q, k, v)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", help="a folder of kernels to use in place of the package's")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    parser.add_argument(
        "--no-exchange-api", action="store_true", help="read tensors as in torch 2.4 to 2.9"
    )
    parser.add_argument("--first", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a GPU and a CUDA build of torch\n")
    if options.no_exchange_api:
        torch.Tensor.__dlpack_c_exchange_api__ = None
    if options.first:
        print(_time_first_result(options.kernels))
        return 0

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16 {_SHAPE}")
    q, k, v, out = (_tensor(*_SHAPE) for _ in range(4))
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    sdpa = torch.nn.functional.scaled_dot_product_attention
    figures: dict[str, tuple[float, str]] = {}

    def note(title: str, duration: float, unit: str) -> None:
        figures[title] = duration, unit
        print(f"{title:<34}{duration:8.1f} {unit}", flush=True)

    with ExitStack() as stack:
        package = _load_package(stack, options.kernels)
        attention = package.attention
        calls: dict[str, Callable[[], object]] = {
            "warm call": lambda: attention(q, k, v),
            "warm call with out=": lambda: attention(q, k, v, out=out),
            "warm call, causal, with LSE": lambda: attention(q, k, v, causal=True, return_lse=True),
            "torch.empty_like, for scale": lambda: torch.empty_like(q),
            "torch's own attention, for scale": lambda: sdpa(*heads_first),
        }
        for title, call in calls.items():
            note(title, warm_microseconds(call), "µs")
        note("call with a new shape", new_shape_microseconds(attention), "µs")
        for name, duration in new_count_microseconds(package).items():
            note(f"{name}, new token count", duration, "µs")
        steps = new_batch_microseconds(package)
        note("attention_varlen, new batch", statistics.median(steps), "µs")
        note("the same, mean of the first 2,000", statistics.mean(steps), "µs")
    if not options.no_exchange_api:
        note("import and first result", first_result_milliseconds(options.kernels), "ms")
    if options.json:
        options.json.write_text(json.dumps({"card": torch.cuda.get_device_name(), "host": figures}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
