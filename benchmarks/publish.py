"""Rewrites the tables of README.md and docs/benchmarks.md, and the plot, from recorded results.

A table stands between `<!-- figures: NAME... -->` and `<!-- end -->`. A name is a group, `host`,
`sweep`, `summary`, `headline` or `setup`. One for which the results have nothing is left as it is.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from . import plot

_CHECKOUT = Path(__file__).parents[1]
_PAGES = ("README.md", "docs/benchmarks.md")
_TABLE = re.compile(r"(<!-- figures: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_HEADLINE = {
    "prefill": "Prefill",
    "fp8": "FP8 prefill",
    "decode": "Decode",
    "mla": "MLA decode",
    "backward": "Backward",
    "serving": "Serving batches",
}
_SOFTWARE = ("torch", "cuDNN", "fa3-fwd", "xformers", "sgl-flash-mla")
_COLUMNS = ("cuDNN", "FA2", "FA3", "FlashMLA", "Flex", "Efficient", "Math", "ours baseline", "ours")


class Results(NamedTuple):
    """For each group, the last document that holds it."""

    runs: dict[str, dict[str, Any]]
    host: dict[str, Any] | None
    sweep: str  # its summary, or empty

    def group(self, name: str) -> dict[str, Any]:
        figures: dict[str, Any] = self.runs[name]["groups"][name]
        return figures

    @property
    def has_headline(self) -> bool:
        return _HEADLINE.keys() <= self.runs.keys()


def gather(documents: list[dict[str, Any]]) -> Results:
    """Refuses results that would flatter us, or that do not belong on one page."""
    if len(cards := sorted({document["card"] for document in documents})) > 1:
        raise ValueError(f"the files are from different cards: {', '.join(cards)}")
    hosts = [document for document in documents if "host" in document]
    timed = [document for document in documents if not document.keys() & {"host", "sweep"}]
    runs = {name: document for document in timed for name in document["groups"]}
    sweeps = [document["sweep"] for document in documents if "sweep" in document]
    results = Results(runs, hosts[-1] if hosts else None, sweeps[-1] if sweeps else "")
    for name in runs:
        for case in results.group(name)["cases"]:
            if "ours" not in case["microseconds"]:
                raise ValueError(f"{name}: {case['shape']} has no time for 'ours'")
            if absent := [why for why in case["not_timed"].values() if "not installed" in why]:
                raise ValueError(f"{name}: {absent[0]}")
    if runs.keys() & _HEADLINE.keys() and not results.has_headline:
        missing = ", ".join(name for name in _HEADLINE if name not in runs)
        raise ValueError(f"the summary also needs the groups {missing}")
    return results


def rewrite(page: str, results: Results) -> str:
    def replace(match: re.Match[str]) -> str:
        text = _figures(match[2].split(), results)
        return match[0] if text is None else f"{match[1]}{text}\n{match[3]}"

    return _TABLE.sub(replace, page)


def _figures(names: list[str], results: Results) -> str | None:
    if names == ["sweep"]:
        return "\n".join(f"- {line}" for line in results.sweep.splitlines()) or None
    if names == ["host"]:
        return _host(results.host) if results.host else None
    if overview := {"summary": _summary, "headline": _headline, "setup": _setup}.get(names[0]):
        return overview(results) if results.has_headline else None
    if not any(name in results.runs for name in names):
        return None
    if missing := [name for name in names if name not in results.runs]:
        raise ValueError(f"the table of {' '.join(names)} also needs {', '.join(missing)}")
    cases = [case for name in names for case in results.group(name)["cases"]]
    return f"{_shapes(cases)}\n\n{_method([results.runs[name] for name in names])}"


def _setup(results: Results) -> str:
    run = results.runs["prefill"]
    software = ", ".join(f"{name} {run[name]}" for name in _SOFTWARE)
    return f"One **{run['card']}**, with {software}."


def _summary(results: Results) -> str:
    rows = []
    for name in _HEADLINE:
        group = results.group(name)
        summary = group["summary"]["ours"]
        shapes = f"{summary['cases']} of {len(group['cases'])}"
        ratios = (f"{summary[key]:.3f}" for key in ("geometric_mean", "worst"))
        rows.append([f"`{name}`", shapes, *ratios])
    return _table(["Group", "Shapes with a peer", "Geometric mean", "Worst"], rows)


def _headline(results: Results) -> str:
    rows = [
        [title, *(f"{results.group(name)['summary']['ours'][key]:.2f}×" for name in _HEADLINE)]
        for title, key in (("Geometric mean", "geometric_mean"), ("Worst shape", "worst"))
    ]
    return _table(["", *_HEADLINE.values()], rows)


def _shapes(cases: list[dict[str, Any]]) -> str:
    columns = [name for name in _COLUMNS if any(name in case["microseconds"] for case in cases)]
    quotients = {"Ratio": "ratios"} | ({"Cost": "costs"} if cases[0].get("costs") else {})
    rows = []
    for case in cases:
        times, ratios = case["microseconds"], (case[key]["ours"] for key in quotients.values())
        cells = [_time(times[name]) if name in times else "-" for name in columns]
        if case["memory_bound"]:
            rate = f"{case['bytes'] / times['ours'] / 1e3:.0f} GB/s"
        else:
            rate = f"{case['flops'] / times['ours'] / 1e6:.0f} TFLOP/s"
        rows.append([case["shape"], *cells, rate, *(f"{r:.3f}" if r else "-" for r in ratios)])
    titles = [{"ours": "Ours", "ours baseline": "Baseline"}.get(name, name) for name in columns]
    return _table(["Shape", *titles, "Our rate", *quotients], rows)


def _method(runs: list[dict[str, Any]]) -> str:
    methods = sorted({(run["rounds"], run["rest_seconds"] * 1e3) for run in runs})
    texts = [f"{rounds} rounds with rests of {rest:.0f} ms" for rounds, rest in methods]
    return f"From {' or '.join(texts)}."


def _host(document: dict[str, Any]) -> str:
    rows = [[title, f"{time:.1f} {unit}"] for title, (time, unit) in document["host"].items()]
    return f"{_table(['Call', 'Time'], rows)}\n\nFrom one run."


def _time(microseconds: float) -> str:
    return f"{microseconds:.{1 if microseconds < 1000 else 0}f}"


def _table(titles: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rule, *rows))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    add = parser.add_argument
    add("results", nargs="+", type=Path, help="what the benchmarks' --json wrote")
    add("--checkout", type=Path, default=_CHECKOUT, metavar="DIR", help="default: this one")
    options = parser.parse_args(argv)
    try:
        results = gather([json.loads(path.read_bytes()) for path in options.results])
        paths = [options.checkout / name for name in _PAGES]
        pages = {path: rewrite(path.read_text(), results) for path in paths}
        for path, page in pages.items():
            path.write_text(page)
        if results.has_headline:
            groups = {name: results.group(name) for name in _HEADLINE}
            document = {"card": results.runs["prefill"]["card"], "groups": groups}
            plot.save([document], "ours", options.checkout / "docs/benchmarks.svg")
    except (KeyError, TypeError) as error:
        parser.error(f"a file is not from a benchmark's --json: {error!r}")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
