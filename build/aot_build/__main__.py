"""`python -m aot_build`: the build's command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from .cache import default_directory
from .errors import BuildError
from .generations import CHECKOUT, DEFAULT, GENERATIONS
from .manifest import read_manifest, read_untuned, select
from .pipeline import Options, build
from .tuning_spaces import with_candidates
from .variant import EXTRA_TARGETS, Variant

_BYTES_PER_JOB = 2 << 30  # a C++ variant takes about 1 GB


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    generation = GENERATIONS[arguments.cuda]
    options = Options(
        sources=arguments.sources,
        output=arguments.output,
        cache=default_directory(),
        jobs=arguments.jobs,
        with_ptx=arguments.development,
        with_stand_ins=arguments.development and not arguments.no_stand_ins,
        toolchain=generation.toolchain,
        extra_targets=sorted(set(arguments.extra_arch)),
    )
    try:
        variants = select(_read_variants(arguments), arguments.only)
        if arguments.list:
            print(*(variant.name for variant in variants), sep="\n")
        else:
            generation.check_installed()
            build(variants, options)
    except (BuildError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; the cache keeps what was finished", file=sys.stderr)
        return 130
    return 0


def _read_variants(arguments: argparse.Namespace) -> list[Variant]:
    if not arguments.candidates:
        return read_manifest(arguments.manifest)
    manifest = read_untuned(arguments.manifest)
    return with_candidates(manifest.variants, manifest.spaces)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m aot_build", description="Compile the manifest's kernels. Needs no GPU."
    )
    paths = {
        "--manifest": ("FILE", "manifest.toml", "the list of variants"),
        "--sources": ("DIR", "kernels", "the kernels' source files"),
        "--output": ("DIR", "runtime/aot_attention/_kernels", "gets the cubins and index.json"),
    }
    for flag, (metavar, default, text) in paths.items():
        text += f" (default: the checkout's {default})"
        parser.add_argument(flag, type=Path, default=CHECKOUT / default, metavar=metavar, help=text)
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="GLOB",
        help="build only this family, or the variants whose names match; may be repeated",
    )
    parser.add_argument(
        "--jobs",
        type=_positive,
        default=_default_jobs(),
        metavar="N",
        help="compilations at once (default: %(default)s, by the cores and memory)",
    )
    parser.add_argument(
        "--cuda",
        choices=GENERATIONS,
        default=DEFAULT,
        help="the generation of both compilers, which must be installed (default: %(default)s)",
    )
    parser.add_argument(
        "--extra-arch",
        action="append",
        default=[],
        choices=EXTRA_TARGETS,
        help="also assemble the sm_80 kernels for this card, on which they have never run",
    )
    switches = {
        "--development": "also write PTX, and sm_80 kernels assembled for sm_90 in stand_ins/",
        "--no-stand-ins": "leave the stand-ins out of a development build",
        "--candidates": "build the untuned variants and all their candidates, for ./tune",
        "--list": "print the variants' names and compile nothing",
    }
    for flag, text in switches.items():
        parser.add_argument(flag, action="store_true", help=text)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _default_jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB))


if __name__ == "__main__":
    sys.exit(main())
