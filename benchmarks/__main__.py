"""Checks and times the suite beside cuDNN, FA2 and FA3, and prints Markdown tables."""

import argparse
import json
import sys
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path

import torch

from aot_attention import Error, _catalog, _driver

from . import backward, report, suite, timing
from .contenders import PEERS
from .measure import Build, measure

_A100_SHARED_KIB = 163
_CACHED_SHARE = 0.3  # of the card's memory, that finished cases may leave in torch's cache


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", metavar="GROUP", help="groups of the suite (default: all)")
    add("--case", action="append", metavar="WORDS", help="only shapes with all these words, such "
        "as 'd=128 causal' or 'sq=512 !causal'; repeat it to add more")  # fmt: skip
    add("--suite", type=Path, default=suite.SUITE, metavar="FILE", help="another list of shapes")
    add("--peers", metavar="LIST", help="some of cudnn,fa2,fa3 (default: all), or none")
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


def choose_peers(options: argparse.Namespace) -> list[str]:
    if options.peers is None:
        return ["FA2"] if options.ampere else list(PEERS)
    wanted = set(options.peers.lower().split(",")) - {"none"}
    if unknown := wanted - {name.lower() for name in PEERS}:
        raise ValueError(f"no peer {', '.join(unknown)}: there are {', '.join(PEERS)}")
    return [name for name in PEERS if name.lower() in wanted]


def choose_builds(options: argparse.Namespace) -> list[Build]:
    if not (options.kernels or options.ampere):
        return [Build("ours", nullcontext)]
    folders = options.kernels or [_catalog.installed().directory]
    names = [folder.name for folder in folders] if len(folders) > 1 else ["ours"]
    if len(set(names) - set(PEERS)) < len(names):
        names = [f"{folder}/" for folder in folders]
    builds = []
    for name, folder in zip(names, folders, strict=True):
        catalog = _catalog.Catalog(folder / "stand_ins" if options.ampere else folder)
        selected = partial(_driver.override, catalog=catalog)
        if options.ampere:
            selected = partial(selected, arch="sm_80", shared_bytes=options.shared_kib * 1024)
        builds.append(Build(name, selected))
    return builds


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    try:
        cases, peers, builds = choose_cases(options), choose_peers(options), choose_builds(options)
    except (Error, OSError, ValueError) as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(f"{case.group}: {case.label}" for case in cases))
        return 0
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU: the benchmark needs one, and a CUDA build of torch")
    method = timing.QUICK if options.quick else timing.FULL
    method = method._replace(rounds=options.rounds or method.rounds)
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    _, card_bytes = torch.cuda.mem_get_info()
    environment = report.environment()
    print(", ".join(f"{name}: {version}" for name, version in environment.items()))

    names = [build.name for build in builds]
    figures: dict[str, object] = {}
    document = {"command": sys.argv[1:], **environment, **method._asdict(), "groups": figures}
    failed = False
    for group, members in groupby(cases, lambda case: case.group):
        shapes = list(members)
        table = report.Table(shapes, names, peers)
        print(table.start(), flush=True)
        try:
            for case in shapes:
                row = (backward.measure if case.is_backward else measure)(
                    case, builds, peers, method
                )
                print(table.add(row), flush=True)
                failed |= bool(row.wrong - set(PEERS))
                figures[group] = table.as_json()
                if options.json:
                    options.json.write_text(json.dumps(document, indent=1))
                if torch.cuda.memory_reserved() > _CACHED_SHARE * card_bytes:
                    torch.cuda.empty_cache()
        finally:
            print(table.finish(), flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
