"""Checks and times every contender on one case."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import timing
from .contenders import PEERS, Contender, ours
from .inputs import Expected, make_inputs
from .suite import Case

_L2_MULTIPLE = 4  # the input sets of a graph fill the L2 cache this many times
_MOST_SETS = 64
_GRAPH_SECONDS = 5e-4  # enough to hide the graph's own launch


class Build(NamedTuple):
    """A folder of our kernels."""

    name: str
    selected: Callable[[], AbstractContextManager[Any]]


class WrongResult(Exception):
    """A contender failed the check, and is not timed."""


@dataclass
class Row:
    """A contender is in `seconds` or in `excuses`. A build's baseline is a contender too."""

    case: Case
    seconds: dict[str, float] = field(default_factory=dict)
    excuses: dict[str, str] = field(default_factory=dict)
    wrong: set[str] = field(default_factory=set)

    @contextmanager
    def excusing(self, name: str) -> Iterator[None]:
        """Notes why a contender is not timed, if the block raises."""
        try:
            yield
        except WrongResult as error:
            self.excuses[name] = str(error)
            self.wrong.add(name)
        except Exception as error:  # each library refuses in its own way
            self.excuses[name] = (str(error).strip() or repr(error)).partition("\n")[0]
            torch.cuda.synchronize()  # raises again if the context is lost: nothing more can run

    def ratio(self, build: str) -> float | None:
        """A build's speed over that of its baseline, if the case has one, or the fastest peer's."""
        has_baseline = self.case.against or self.case.against_bandwidth
        rivals = [baseline_of(build)] if has_baseline else list(PEERS)
        times = [self.seconds[name] for name in rivals if name in self.seconds]
        return min(times) / self.seconds[build] if times and build in self.seconds else None


def baseline_of(build: str) -> str:
    return f"{build} baseline"


class _Workload:
    def __init__(self, case: Case) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        count = min(math.ceil(_L2_MULTIPLE * l2_bytes / case.bytes), _MOST_SETS)
        self.case = case
        self.sets = [make_inputs(case, "cuda") for _ in range(count)]
        self.expected = Expected(case, self.sets[0])

    def for_peers(self) -> "_Workload":
        """They have no sparse attention, and run the same inputs dense."""
        if not self.case.is_sparse:
            return self
        dense = copy.copy(self)
        dense.case = replace(self.case, function="attention")
        dense.expected = Expected(dense.case, self.sets[0])
        return dense


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    calls: int
    outputs: list[list[Tensor]]  # kept, so that no two calls write the same memory


def measure(case: Case, builds: list[Build], peers: list[str], method: timing.Method) -> Row:
    row = Row(case)
    recordings: dict[str, _Recording] = {}

    def enter(name: str, contender: Contender, workloads: list[_Workload]) -> None:
        with row.excusing(name):
            recordings[name] = _record(contender, workloads)

    workload, baseline = _Workload(case), [_Workload(other) for other in case.against]
    for peer in peers:
        enter(peer, PEERS[peer], [workload.for_peers()])
    for build in builds:
        with build.selected():
            enter(build.name, ours, [workload])
            if baseline:
                enter(baseline_of(build.name), ours, baseline)
    graphs = {name: recording.graph for name, recording in recordings.items()}
    times = (timing.sustained if case.sustained else timing.rested)(graphs, method)
    row.seconds = {name: seconds / recordings[name].calls for name, seconds in times.items()}
    if case.against_bandwidth:
        seconds = case.bytes / timing.read_bandwidth(method)
        row.seconds |= {baseline_of(build.name): seconds for build in builds}
    return row


def _record(contender: Contender, workloads: list[_Workload]) -> _Recording:
    """Captures repeated calls of all the workloads, and checks what that very graph writes."""

    def call(index: int) -> list[Tensor]:
        return [contender(each.case, each.sets[index % len(each.sets)]) for each in workloads]

    call(0)  # loads kernels and builds plans
    sets = max(len(each.sets) for each in workloads)
    seconds = sum(each.case.nominal_seconds for each in workloads)
    calls = sets * min(math.ceil(_GRAPH_SECONDS / (sets * seconds)), max(1, _MOST_SETS // sets))
    graph, outputs = timing.capture(lambda: [call(index) for index in range(calls)])
    for out in outputs[0]:
        out.fill_(math.nan)
    graph.replay()
    for workload, out in zip(workloads, outputs[0], strict=True):
        if fault := workload.expected.fault(out):
            raise WrongResult(f"wrong result: {fault}")
    return _Recording(graph, calls, outputs)
