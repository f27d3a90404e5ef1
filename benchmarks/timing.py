"""Times CUDA graphs. Everything here runs on the current stream, which must not be the default."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch.cuda import CUDAGraph

T = TypeVar("T")
_BANDWIDTH_BYTES = 2**32


class Method(NamedTuple):
    rounds: int
    rest_seconds: float  # the card throttles on power: unrested, each pays for the one before
    sustained_seconds: float


FULL, QUICK = Method(9, 0.05, 1.5), Method(3, 0.01, 0.4)


def capture(work: Callable[[], T]) -> tuple[CUDAGraph, T]:
    # Not torch.cuda.graph, which empties the allocator's cache each time.
    graph = CUDAGraph()
    gc.disable()  # collecting an earlier graph would break the capture
    graph.capture_begin()
    try:
        result = work()
    finally:
        gc.enable()
        graph.capture_end()
    return graph, result


def rested(graphs: Mapping[str, CUDAGraph], method: Method) -> dict[str, float]:
    """Each graph's median seconds, over rounds in shuffled order."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(method.rounds):
        for name in random.sample(list(graphs), len(graphs)):
            time.sleep(method.rest_seconds)
            samples[name].append(_seconds(graphs[name], 1))
    return {name: statistics.median(times) for name, times in samples.items()}


def sustained(graphs: Mapping[str, CUDAGraph], method: Method) -> dict[str, float]:
    """Each graph's mean seconds, over the second half of an unbroken run."""
    times = {}
    for name, graph in graphs.items():
        replays = math.ceil(method.sustained_seconds / 2 / _seconds(graph, 1))
        times[name] = _seconds(graph, replays)
    return times


def read_bandwidth(method: Method) -> float:
    """Bytes a second, of the fastest of torch's reductions over 4 GiB."""
    data = torch.randn(_BANDWIDTH_BYTES // 4, device="cuda")
    reductions: dict[str, Callable[[], torch.Tensor]] = {
        "all": data.sum,
        "rows": lambda: data.view(-1, 2**14).sum(dim=1),
    }
    for reduce in reductions.values():
        reduce()
    graphs = {name: capture(reduce)[0] for name, reduce in reductions.items()}
    return _BANDWIDTH_BYTES / min(rested(graphs, method).values())


def _seconds(graph: CUDAGraph, replays: int) -> float:
    """The mean time of `replays` replays that follow as many untimed ones."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in events:
        for _ in range(replays):
            graph.replay()
        event.record()
    events[1].synchronize()
    return float(events[0].elapsed_time(events[1])) / 1e3 / replays
