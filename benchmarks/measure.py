"""Checks and times every contender on one case."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import timing
from .contenders import Contender, Forward, ours
from .inputs import Expected, make_inputs
from .peers import NAMES, Peer
from .suite import Case

_L2_MULTIPLE = 4  # the input sets of a graph fill the L2 cache this many times
_MOST_SETS = 64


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
        rivals = [baseline_of(build)] if self.case.is_held_to_baseline else NAMES
        times = [self.seconds[name] for name in rivals if name in self.seconds]
        return min(times) / self.seconds[build] if times and build in self.seconds else None

    def cost(self, build: str) -> float | None:
        """A build's time for each score that a pattern leaves, over that of its baseline."""
        if not self.case.is_patterned or not {build, baseline_of(build)} <= self.seconds.keys():
            return None
        share = self.case.flops / sum(other.flops for other in self.case.against)
        return self.seconds[build] / (share * self.seconds[baseline_of(build)])


def baseline_of(build: str) -> str:
    return f"{build} baseline"


class _Workload:
    def __init__(self, case: Case) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        count = min(math.ceil(_L2_MULTIPLE * l2_bytes / case.bytes), _MOST_SETS)
        self.case = case
        self.sets = [make_inputs(case, "cuda") for _ in range(count)]
        self.expected = Expected(case, self.sets[0])

    @cached_property
    def for_peers(self) -> "_Workload":
        """They run sparse attention's inputs dense, and round the queries for MLA's FP8 cache."""
        if self.case.function == "mla_decode" and self.case.kv_dtype == "e4m3":
            rounded = copy.copy(self)
            rounded.expected = Expected(replace(self.case, dtype="e4m3"), self.sets[0])
            return rounded
        if not self.case.is_sparse:
            return self
        dense = copy.copy(self)
        dense.case = replace(self.case, function="attention")
        dense.expected = Expected(dense.case, self.sets[0])
        return dense


def measure(
    case: Case, builds: list[Build], peers: Mapping[str, Peer], method: timing.Method
) -> Row:
    row = Row(case)
    recordings: dict[str, timing.Recording] = {}

    def enter(name: str, contender: Contender, workloads: list[_Workload]) -> None:
        with row.excusing(name):
            recordings[name] = _record(contender, workloads)

    workload, baseline = _Workload(case), [_Workload(other) for other in case.against]
    for name, peer in peers.items():
        enter(name, peer.forward, [workload.for_peers])
    for build in builds:
        with build.selected():
            enter(build.name, ours, [workload])
            if baseline:
                enter(baseline_of(build.name), ours, baseline)
    if case.sustained:
        row.seconds = timing.sustained(recordings, method)
    else:
        row.seconds = timing.rested(recordings, method, peers)
    if case.against_bandwidth:
        seconds = case.bytes / timing.read_bandwidth(method)
        row.seconds |= {baseline_of(build.name): seconds for build in builds}
    return row


def _record(contender: Contender, workloads: list[_Workload]) -> timing.Recording:
    """A call runs each workload once. Checks what the very graph that is timed writes."""

    def run(forwards: list[Forward]) -> list[Tensor]:
        return [forward() for forward in forwards]

    def prepare(index: int) -> list[Forward]:
        return [contender(each.case, each.sets[index % len(each.sets)]) for each in workloads]

    sets = max(len(each.sets) for each in workloads)
    recording = timing.record([partial(run, prepare(index)) for index in range(sets)])
    for workload, out in zip(workloads, recording.replay_afresh(), strict=True):
        if fault := workload.expected.fault(out):
            raise WrongResult(f"wrong result: {fault}")
    return recording
