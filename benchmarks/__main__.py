"""Checks and times the suite beside other libraries, and prints Markdown tables."""

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from aot_attention import Error, _catalog
from aot_attention._launch import driver as _driver

from . import backward, peers, report, suite, timing
from .measure import Build, measure

_A100_SHARED_KIB = 163
_CACHED_SHARE = 0.3  # of the card's memory, that finished cases may leave in torch's cache


class NoGPU(Exception):
    """torch cannot run the benchmark."""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help="groups of the suite (default: all)")
    add("--case", action="append", metavar="WORDS", help="only shapes with all these words, such "
        "as 'd=128 causal' or 'sq=512 !causal'; repeat it to add more")  # fmt: skip
    add("--suite", type=Path, default=suite.SUITE, metavar="FILE", help="another list of shapes")
    add("--peers", metavar="LIST", help=f"some of {','.join(peers.NAMES).lower()}, or none "
        "(default: those that suit each group)")  # fmt: skip
    add("--kernels", action="append", type=Path, metavar="DIR",
        help="a build to time instead of the installed one; repeat to compare")  # fmt: skip
    add("--ampere", action="store_true", help="time a development build's sm_80 stand-ins and FA2")
    add("--shared-kib", type=int, default=_A100_SHARED_KIB, metavar="N",
        help="with --ampere, a block's shared memory: 163 as on sm_80, 99 as on sm_86")  # fmt: skip
    add("--quick", action="store_true", help="3 rounds with rests of 10 ms, not 9 with 50 ms")
    add("--rounds", type=int, metavar="N", help="another number of rounds")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")
    add("--list", action="store_true", help="print the chosen shapes and stop")
    return parser


def choose_cases(options: argparse.Namespace) -> list[suite.Case]:
    def matches(case: suite.Case, words: str) -> bool:
        own = case.label.split()
        return all((word.lstrip("!") in own) != word.startswith("!") for word in words.split())

    cases = suite.load(options.suite)
    known = list(dict.fromkeys(case.group for case in cases))
    if unknown := set(options.groups) - set(known):
        raise ValueError(f"no group {', '.join(unknown)}: the suite has {', '.join(known)}")
    chosen = [
        case
        for group in dict.fromkeys(options.groups or known)
        for case in cases
        if case.group == group and any(matches(case, words) for words in options.case or [""])
    ]
    if not chosen:
        raise ValueError("no shape matches --case: --list shows them all")
    return chosen


def choose_peers(options: argparse.Namespace, cases: list[suite.Case]) -> list[str]:
    if options.peers is None:
        return ["FA2"] if options.ampere else peers.usual_for(cases)
    wanted = set(options.peers.lower().split(",")) - {"none"}
    if unknown := wanted - {name.lower() for name in peers.NAMES}:
        raise ValueError(f"no peer {', '.join(unknown)}: there are {', '.join(peers.NAMES)}")
    return [name for name in peers.NAMES if name.lower() in wanted]


def choose_builds(options: argparse.Namespace) -> list[Build]:
    if not (options.kernels or options.ampere):
        return [Build("ours", nullcontext)]
    folders = options.kernels or [_catalog.installed().directory]
    names = [folder.name for folder in folders] if len(folders) > 1 else ["ours"]
    if len(set(names) - set(peers.NAMES)) < len(names):
        names = [f"{folder}/" for folder in folders]
    builds = []
    for name, folder in zip(names, folders, strict=True):
        catalog = _catalog.Catalog(folder / "stand_ins" if options.ampere else folder)
        selected = partial(_driver.override, catalog=catalog)
        if options.ampere:
            selected = partial(selected, arch="sm_80", shared_bytes=options.shared_kib * 1024)
        builds.append(Build(name, selected))
    return builds


def run_groups(
    options: argparse.Namespace, groups: list[list[suite.Case]], figures: dict[str, Any]
) -> dict[str, Any]:
    """Adds to the earlier groups' figures. These groups all take the same build of FA3."""
    if not torch.cuda.is_available():
        raise NoGPU("torch finds no GPU: the benchmark needs one, and a CUDA build of torch")
    method = timing.QUICK if options.quick else timing.FULL
    method = method._replace(rounds=options.rounds or method.rounds)
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    _, card_bytes = torch.cuda.mem_get_info()
    environment = report.environment()
    if not figures:
        print(", ".join(f"{name}: {version}" for name, version in environment.items()))
    document = {"command": sys.argv[1:], **environment, **method._asdict(), "groups": figures}

    builds = choose_builds(options)
    for cases in groups:
        rivals = peers.select(choose_peers(options, cases), peers.choose_fa3(cases))
        table = report.Table(cases, [build.name for build in builds], list(rivals))
        print(table.start(), flush=True)
        start = time.monotonic()
        try:
            for case in cases:
                measuring = backward.measure if case.is_backward else measure
                print(table.add(measuring(case, builds, rivals, method)), flush=True)
                figures[case.group] = table.as_json()
                if options.json:
                    options.json.write_text(json.dumps(document, indent=1))
                if torch.cuda.memory_reserved() > _CACHED_SHARE * card_bytes:
                    torch.cuda.empty_cache()
        finally:
            print(f"{table.finish()}\n\nIt took {time.monotonic() - start:.0f} s.", flush=True)
    return figures


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    try:
        cases = choose_cases(options)
        choose_peers(options, cases), choose_builds(options)
    except (Error, OSError, ValueError) as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(f"{case.group}: {case.label}" for case in cases))
        return 0

    groups = [list(members) for _, members in groupby(cases, lambda case: case.group)]
    figures: dict[str, Any] = {}
    # Each build of FA3 needs a process of its own. This one never uses CUDA, so it may fork.
    for _, alike in groupby(groups, peers.choose_fa3):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            try:
                figures = process.submit(run_groups, options, list(alike), figures).result()
            except NoGPU as error:
                parser.error(str(error))
    rows = [row for group in figures.values() for row in group["cases"]]
    return int(any(name not in peers.NAMES for row in rows for name in row["wrong"]))


if __name__ == "__main__":
    sys.exit(main())
