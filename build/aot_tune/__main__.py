"""Checks and times the manifest's candidates on this GPU, and writes the winners."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from aot_attention import Error
from aot_attention._catalog import Catalog
from aot_build.contests import Contest, check_disjoint
from aot_build.errors import BuildError
from aot_build.fields import check_keys
from aot_build.generations import CHECKOUT
from aot_build.manifest import Manifest, read_untuned
from aot_build.tuning import Result, Winner, read_tuning, write_tuning
from benchmarks import suite, timing

from . import heat
from .judging import NoResult, report, run_contest
from .selection import select
from .worker import Lost, Worker

SWEEP = Path(__file__).with_name("sweep.toml")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(argv)
    worker = Worker(options.timeout)
    try:
        return _tune(options, worker)
    except (BuildError, Error, Lost, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        worker.stop()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("./tune", description=__doc__)
    add = parser.add_argument
    add("kernels", type=Path, metavar="DIR", help="what `aot_build --candidates` wrote")
    add("contests", nargs="*", metavar="CONTEST", help="default: all for this card's architecture")
    add("--manifest", type=Path, default=CHECKOUT / "manifest.toml", metavar="FILE",
        help="its contests are run, and its `tuning` names the file to write")  # fmt: skip
    add("--sweep", type=Path, default=SWEEP, metavar="FILE", help="another list of shapes")
    add("--ampere", action="store_true", help="on Hopper, tune the sm_80 kernels' stand-ins")
    add("--quick", action="store_true", help="3 rounds with rests of 10 ms, not 9 with 50 ms")
    add("--timeout", type=float, default=60, metavar="SECONDS",
        help="for a candidate on one shape (default: %(default)s)")  # fmt: skip
    add("--dry-run", action="store_true", help="print the results and write nothing")
    return parser


def _tune(options: argparse.Namespace, worker: Worker) -> int:
    manifest, sweep = read_untuned(options.manifest), suite.load(options.sweep)
    if manifest.tuning is None:
        raise BuildError(f'{options.manifest} names no file to write: add tuning = "tuning.json"')
    results = read_tuning(manifest.tuning) if manifest.tuning.exists() else {}
    folder = options.kernels / "stand_ins" if options.ampere else options.kernels
    if not (folder / "index.json").exists():
        flags = "--candidates" + " --development" * options.ampere
        raise BuildError(f"{folder} has no kernels: build them with `python -m aot_build {flags}`")
    track = heat.Track(folder, timing.QUICK if options.quick else timing.FULL, options.ampere)
    card, arch = worker.run(partial(heat.describe_card, track))
    contests = _choose_contests(manifest, options.contests, arch)
    _check_built(contests, Catalog(folder))
    scopes = {name: result.scope for name, result in results.items()}
    check_disjoint(scopes | {each.name: each.scope for each in contests}, manifest.variants)

    failed = judged = False
    for contest in contests:
        print(f"\n### {contest.name}, on {card}\n", flush=True)
        try:
            standings = run_contest(
                contest, sweep, lambda *job: worker.run(partial(heat.run_heat, track, *job))
            )
        except NoResult as error:
            print(f"No result: {error}")
            failed = True
            continue
        if not standings.cases:
            print("No shape of the sweep reaches it.")
            continue
        selection = select(standings.samples)
        print(*report(contest, standings, selection), sep="\n", flush=True)
        winners = [Winner(contest.candidates[n], costs) for n, costs in selection.costs.items()]
        results[contest.name], judged = Result(contest.scope, card, winners), True
        if not options.dry_run:
            write_tuning(manifest.tuning, results)
    if judged and not options.dry_run:
        print(f"\nWrote {manifest.tuning}. Build again to ship the winners.")
    return int(failed or not judged)


def _choose_contests(manifest: Manifest, names: Sequence[str], arch: str) -> list[Contest]:
    known = {contest.name: contest for contest in manifest.contests}
    check_keys("the list of contests", names, known)
    fitting = [name for name in known if any(v.arch == arch for v in known[name].variants)]
    if others := [name for name in names if name not in fitting]:
        raise BuildError(f"this card runs {arch} kernels, and contests.{others[0]} has none")
    if not fitting:
        raise BuildError(f"the manifest has no contest for {arch}")
    return [known[name] for name in dict.fromkeys(names or fitting)]


def _check_built(contests: Sequence[Contest], catalog: Catalog) -> None:
    built = {kernel.name: kernel.config for kernel in catalog.kernels}
    for contest in contests:
        for variant in (v for changes in contest.candidates for v in contest.entrants(changes)):
            if not variant.settings.items() <= built.get(variant.name, {}).items():
                raise BuildError(
                    f"{catalog.directory} lacks {variant.name}, or has it with other settings: "
                    "build again with `python -m aot_build --candidates`"
                )


if __name__ == "__main__":
    sys.exit(main())
