"""Markdown tables, a row at a time, and the same figures as JSON."""

import statistics
from importlib import metadata
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from .measure import Row, baseline_of
from .peers import FLASH_MLA, FORWARD_FA3, FULL_FA3
from .suite import Case


class Summary(NamedTuple):
    geometric_mean: float
    worst: float
    cases: int  # those that have a ratio


def environment() -> dict[str, str]:
    _, cuda = driver.cuDriverGetVersion()
    versions = {
        "card": torch.cuda.get_device_name(),
        "driver's CUDA": f"{cuda // 1000}.{cuda % 1000 // 10}",
        "torch": str(torch.__version__),
        "cuDNN": str(torch.backends.cudnn.version()),
    }
    for distribution in (FORWARD_FA3, FULL_FA3, FLASH_MLA, "aot-attention"):
        found = next(iter(metadata.distributions(name=distribution)), None)
        versions[distribution] = found.version if found else "not installed"
    return versions


def summarize(rows: list[Row], build: str) -> Summary | None:
    ratios = [ratio for row in rows if (ratio := row.ratio(build)) is not None]
    return Summary(statistics.geometric_mean(ratios), min(ratios), len(ratios)) if ratios else None


class Table:
    """One group's table. Each method returns the next lines to print."""

    def __init__(self, cases: list[Case], builds: list[str], peers: list[str]) -> None:
        self._group, self._builds = cases[0].group, builds
        self._has_baseline = any(case.has_baseline for case in cases)
        self._is_held_to_baseline = any(case.is_held_to_baseline for case in cases)
        self._timed = [*peers, *map(baseline_of, builds * self._has_baseline), *builds]
        self._costed = builds * any(case.is_patterned for case in cases)
        self._notes: list[str] = []
        self.rows: list[Row] = []

    def start(self) -> str:
        titles = [f"{name} µs" for name in self._timed]
        titles += [f"{name} {what}" for name in self._builds for what in ("rate", "ratio")]
        titles += [f"{name} cost" for name in self._costed]
        rule = _line(["---", *["--:"] * len(titles)])
        return f"\n### {self._group}\n\n{_line(['Shape', *titles])}\n{rule}"

    def add(self, row: Row) -> str:
        self.rows.append(row)
        cells = [row.case.label, *(self._time(row, name) for name in self._timed)]
        for build in self._builds:
            cells += [_rate(row, build), _number(row.ratio(build))]
        return _line(cells + [_number(row.cost(build)) for build in self._costed])

    def finish(self) -> str:
        lines = [""]
        rival = "its baseline" if self._is_held_to_baseline else "the fastest peer"
        for build in self._builds:
            if summary := summarize(self.rows, build):
                lines.append(
                    f"Speed of {build} over {rival}, on {summary.cases} of {len(self.rows)} shapes:"
                    f" geometric mean {summary.geometric_mean:.3f}, worst {summary.worst:.3f}."
                )
        notes = [f"{number}. {note}" for number, note in enumerate(self._notes, 1)]
        return "\n".join(lines + [""] * bool(notes) + notes)

    def as_json(self) -> dict[str, Any]:
        summaries = {build: summarize(self.rows, build) for build in self._builds}
        return {
            "summary": {name: each and each._asdict() for name, each in summaries.items()},
            "cases": [
                {
                    "shape": row.case.label,
                    "flops": row.case.flops,
                    "bytes": row.case.bytes,
                    "memory_bound": row.case.is_memory_bound,
                    "microseconds": {name: time * 1e6 for name, time in row.seconds.items()},
                    "ratios": {build: row.ratio(build) for build in self._builds},
                    "costs": {build: row.cost(build) for build in self._costed},
                    "not_timed": row.excuses,
                    "wrong": sorted(row.wrong),
                }
                for row in self.rows
            ],
        }

    def _time(self, row: Row, name: str) -> str:
        if name in row.seconds:
            return f"{row.seconds[name] * 1e6:.1f}"
        if name not in row.excuses:
            return "-"
        if row.excuses[name] not in self._notes:
            self._notes.append(row.excuses[name])
        number = self._notes.index(row.excuses[name]) + 1
        return f"{'WRONG' if name in row.wrong else 'cannot'} ({number})"


def _rate(row: Row, name: str) -> str:
    if name not in row.seconds:
        return "-"
    if row.case.is_memory_bound:
        return f"{row.case.bytes / row.seconds[name] / 1e9:.0f} GB/s"
    return f"{row.case.flops / row.seconds[name] / 1e12:.0f} TFLOP/s"


def _number(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.3f}"


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
