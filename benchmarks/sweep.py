"""Looks for slow shapes: every head dim at a few lengths, and many lengths at a few head dims.

Each shape is checked, and timed forward and backward beside cuDNN and FA3, as the suite's are but
with hardly a rest. The shapes are short enough that the card does not throttle.
"""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import backward, peers, suite, timing
from .inputs import make_inputs
from .measure import Build, measure

_TOKENS, _HEADS = 8192, 16
_HEAD_DIMS = range(16, 257, 8)
_LENGTHS = (16, 32, 48, 64, 77, 128, 160, 197, 256, 384, 512, 729, 2048, 4096)
_METHOD = timing.Method(rounds=3, rest_seconds=0.001, sustained_seconds=0)
_PEERS = ("cuDNN", "FA3")
_FORWARD_FLOOR, _TRAINING_FLOOR = 0.97, 1.0


class Shape(NamedTuple):
    head_dim: int
    length: int
    causal: bool = False

    @property
    def case(self) -> suite.Case:
        sizes = {"b": _TOKENS // self.length, "sq": self.length, "h": _HEADS, "d": self.head_dim}
        return suite.parse("sweep", sizes | {"causal": self.causal})


class Times(NamedTuple):
    """Seconds, by contender. One that cannot run the shape, or is wrong, has none."""

    forward: Mapping[str, float]
    backward: Mapping[str, float]

    @property
    def forward_ratio(self) -> float:
        """Our speed over the fastest peer's."""
        theirs = [self.forward[name] for name in _PEERS if name in self.forward]
        return min(theirs, default=math.nan) / self.forward.get("ours", math.inf)

    def training_ratio(self, peer: str) -> float:
        """Our speed over a peer's, forward with backward."""
        theirs = sum(times.get(peer, math.nan) for times in self)
        return theirs / sum(times.get("ours", math.inf) for times in self)


def shapes() -> list[Shape]:
    by_width = [
        Shape(head_dim, length, causal)
        for length, causal in ((1024, False), (128, False), (4096, True))
        for head_dim in _HEAD_DIMS
    ]
    by_length = [Shape(head_dim, length) for head_dim in (32, 64, 128, 256) for length in _LENGTHS]
    return list(dict.fromkeys(by_width[: len(_HEAD_DIMS)] + by_length + by_width))


def _start_thread() -> None:
    torch.cuda.set_stream(torch.cuda.Stream())
    torch.autograd.set_multithreading_enabled(False)


def _build_plans(case: suite.Case, cudnn: peers.Peer) -> None:
    inputs = make_inputs(case, "cuda")
    cudnn.backward(case, inputs)(cudnn.forward(case, inputs)())


def _time(case: suite.Case, rivals: Mapping[str, peers.Peer]) -> Times:
    ours = [Build("ours", nullcontext)]
    rows = (
        measure(case, ours, rivals, _METHOD),
        backward.measure(replace(case, function="attention_backward"), ours, rivals, _METHOD),
    )
    for row in rows:
        if "ours" in row.excuses:
            print(f"{case.label}: {row.excuses['ours']}", file=sys.stderr)
    return Times(*(row.seconds for row in rows))


def run(chosen: list[Shape]) -> Iterator[tuple[Shape, Times]]:
    """cuDNN takes longer to build a shape's plans than we take to time it, and torch keeps plans by
    thread. So several threads build those of a shape each, and then time their shapes in turn."""
    rivals = peers.select(_PEERS, peers.FULL_FA3)
    torch.linalg.vector_norm(torch.ones(1, device="cuda"))  # Torch sets itself up in one thread.
    with ExitStack() as stack:
        threads = [
            stack.enter_context(ThreadPoolExecutor(1, initializer=_start_thread))
            for _ in range(min(os.cpu_count() or 1, 16))
        ]
        for first in range(0, len(chosen), len(threads)):
            turns = list(zip(threads, chosen[first:], strict=False))
            # The choice of a back end is global. A refusal comes again when the shape is timed.
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                cudnn = rivals["cuDNN"]
                wait([thread.submit(_build_plans, shape.case, cudnn) for thread, shape in turns])
            torch.cuda.synchronize()
            for thread, shape in turns:
                yield shape, thread.submit(_time, shape.case, rivals).result()
                torch.cuda.empty_cache()  # Each thread's stream would keep gigabytes of its own.


def summary(results: Mapping[Shape, Times]) -> str:
    lines = []
    for title, floor, ratios in (
        (
            "Forward, of the fastest peer",
            _FORWARD_FLOOR,
            [t.forward_ratio for t in results.values()],
        ),
        (
            "Forward with backward, of cuDNN",
            _TRAINING_FLOOR,
            [t.training_ratio("cuDNN") for t in results.values()],
        ),
    ):
        known = [(r, s) for r, s in zip(ratios, results, strict=True) if not math.isnan(r)]
        if known:
            least, worst = min(known)
            mean = math.prod(ratio for ratio, _ in known) ** (1 / len(known))
            lines.append(
                f"{title}: a geometric mean of {mean:.2f} over {len(known)} shapes, of which "
                f"{sum(ratio < floor for ratio, _ in known)} are under {floor}. "
                f"The least is {least:.2f}, at {worst.case.label}."
            )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--head-dims", type=int, nargs="+", metavar="N", help="only these")
    parser.add_argument("--lengths", type=int, nargs="+", metavar="N", help="only these")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    options = parser.parse_args()
    chosen = [
        shape
        for shape in shapes()
        if shape.head_dim in (options.head_dims or [shape.head_dim])
        and shape.length in (options.lengths or [shape.length])
    ]
    if not chosen:
        parser.error("the sweep has no shape of these head dims and lengths")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU: the sweep needs one, and a CUDA build of torch")

    names = ("ours", *_PEERS)
    titles = [f"{name} {way}, µs" for way in Times._fields for name in names]
    titles += ["Forward, of the fastest", *(f"Both, of {name}" for name in _PEERS)]
    print(f"| Shape | {' | '.join(titles)} |\n| --- |{' --: |' * len(titles)}", flush=True)
    results = {}
    for shape, times in run(chosen):
        results[shape] = times
        cells = [f"{way.get(name, math.nan) * 1e6:.1f}" for way in times for name in names]
        cells += [f"{r:.2f}" for r in (times.forward_ratio, *map(times.training_ratio, _PEERS))]
        print(f"| {shape.case.label} | {' | '.join(cells).replace('nan', '')} |", flush=True)
    print(f"\n{summary(results)}")
    if options.json:
        figures = [shape._asdict() | times._asdict() for shape, times in results.items()]
        document = {"card": torch.cuda.get_device_name(), "sweep": summary(results)}
        options.json.write_text(json.dumps(document | {"shapes": figures}, indent=1))
    return int(any("ours" not in way for times in results.values() for way in times))


if __name__ == "__main__":
    sys.exit(main())
