"""Runs a contest over the sweep, and reports it."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from aot_build.contests import Changes, Contest
from benchmarks.suite import Case

from .heat import Outcome
from .selection import Sample, Selection
from .worker import Lost

Heat: TypeAlias = Callable[[Case, Mapping[int, tuple[str, ...]]], Outcome]


class NoResult(Exception):
    """The contest cannot be judged."""


@dataclass
class Standings:
    """A candidate is in `samples`, with one for each of `cases`, or else in `faults`."""

    cases: list[Case] = field(default_factory=list)
    samples: dict[int, list[Sample]] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)


def run_contest(contest: Contest, sweep: Sequence[Case], heat: Heat) -> Standings:
    """A candidate that is wrong, faults or hangs on any shape is out."""
    names = [tuple(v.name for v in contest.entrants(changes)) for changes in contest.candidates]
    standings = Standings(samples={number: [] for number in range(len(names))})
    waiting = list(sweep)
    while waiting:
        case = waiting[0]
        try:
            outcome = heat(case, {number: names[number] for number in standings.samples})
            waiting.pop(0)
        except Lost as lost:
            if lost.candidate is None:
                raise NoResult(f"{case.label}: {lost}") from None
            outcome = Outcome(faults={lost.candidate: str(lost)})
        if 0 in outcome.faults:
            raise NoResult(f"the manifest's own variant failed {case.label}: {outcome.faults[0]}")
        for number, fault in outcome.faults.items():
            standings.faults[number] = f"{case.label}: {fault}"
            del standings.samples[number]
        for number, sample in outcome.samples.items():
            standings.samples[number].append(sample)
        standings.cases += [case] * bool(outcome.samples)
    return standings


def report(contest: Contest, standings: Standings, selection: Selection) -> Iterator[str]:
    """Markdown: each candidate's speed over that of the manifest's own."""
    samples, own = standings.samples, standings.samples[0]
    yield f"| Shape | 0, in µs | {' | '.join(map(str, samples))} | Chosen |"
    yield "| --- |" + " --: |" * (len(samples) + 2)
    for shape, case in enumerate(standings.cases):
        speeds = (f"{own[shape].seconds / each[shape].seconds:.3f}" for each in samples.values())
        cells = [case.label, f"{own[shape].seconds * 1e6:.1f}", *speeds, selection.choices[shape]]
        yield f"| {' | '.join(map(str, cells))} |"
    yield ""
    for number, changes in enumerate(contest.candidates):
        if number in samples:
            pairs = zip(own, samples[number], strict=True)
            speed = statistics.geometric_mean(a.seconds / b.seconds for a, b in pairs)
            verdict = f"{speed:.3f}" + ", a winner" * (number in selection.costs)
        else:
            verdict = f"OUT at {standings.faults[number]}"
        yield f"{number}. {_describe(changes)}: {verdict}"
    yield f"\nThe winners run at {selection.gain:.3f} times the speed of the manifest's own."


def _describe(changes: Changes) -> str:
    settings = (f"{name} = {str(value).lower()}" for name, value in changes.items())
    return ", ".join(settings) or "the manifest's own"
