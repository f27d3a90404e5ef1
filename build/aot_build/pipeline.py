"""The whole build, from variants to an output folder."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .cache import Cache
from .compilation import Compilation, Reassembly, StandIn, Workspace, isolate_compilers
from .errors import BuildError
from .output import BuiltKernel, built_files, remove_folder, write_folder
from .sources import Sources, snapshot
from .toolchain import CUDA_12, Toolchain
from .variant import EXTRA_TARGETS, Variant
from .workers import Task, run_tasks


@dataclass(frozen=True)
class Options:
    sources: Path
    output: Path
    cache: Path
    jobs: int
    with_ptx: bool = False
    with_stand_ins: bool = False
    toolchain: Toolchain = CUDA_12
    extra_targets: Sequence[str] = ()


def build(variants: Sequence[Variant], options: Options) -> list[BuiltKernel]:
    """Compiles what the cache lacks. The output is untouched unless every variant succeeds."""
    start = time.monotonic()
    subfolders = ("stand_ins", *EXTRA_TARGETS)
    for name in (".", *subfolders):
        built_files(options.output / name)  # refuses another program's index before the long part
    if options.extra_targets and not any(variant.arch == "sm_80" for variant in variants):
        raise BuildError("the extra architectures run sm_80 kernels, and none is selected")
    isolate_compilers()
    with snapshot(options.sources) as sources:
        workspace = Workspace(sources, Cache(options.cache), options.toolchain)
        compilations = []
        for variant in variants:
            with _blame(variant, sources):
                compilations.append(Compilation(variant, workspace))
        kernels = _compile("kernels", compilations, options.jobs, sources)
        portable = [kernel for kernel in kernels if kernel.variant.arch == "sm_80"]
        reassembled = {}  # by subfolder
        if options.with_stand_ins:
            stand_ins = [StandIn(kernel, workspace) for kernel in portable]
            reassembled["stand_ins"] = _compile("stand-ins", stand_ins, options.jobs, sources)
        for target in options.extra_targets:
            steps = [Reassembly(kernel, workspace, target) for kernel in portable]
            reassembled[target] = _compile(target, steps, options.jobs, sources)

    versions = {name: version for c in compilations for name, version in c.versions.items()}
    header = {
        "toolchain": {"cuda": options.toolchain.cuda, **dict(sorted(versions.items()))},
        "oldest_driver": options.toolchain.oldest_driver,
    }
    write_folder(options.output, kernels, header, options.with_ptx)
    for name in subfolders:
        if name in reassembled:
            write_folder(options.output / name, reassembled[name], header, options.with_ptx)
        else:
            remove_folder(options.output / name)
    for kernel in kernels:
        if kernel.facts.spill_bytes:
            _report(f"spills: {kernel.variant.name}: {kernel.facts.spill_bytes} bytes a thread")
    megabytes = sum(len(kernel.cubin) for kernel in kernels) / 1e6
    seconds = time.monotonic() - start
    _report(
        f"wrote {len(kernels)} cubins, {megabytes:.2f} MB, to {options.output} in {seconds:.1f} s"
    )
    return kernels


def _compile(
    title: str, steps: Sequence[Compilation | Reassembly], jobs: int, sources: Sources
) -> list[BuiltKernel]:
    built: dict[str, BuiltKernel] = {}
    missing: dict[str, Compilation | Reassembly] = {}
    for step in steps:
        with _blame(step.variant, sources):
            if kernel := step.result():
                built[step.variant.name] = kernel
            else:
                step.prepare()
                missing[step.variant.name] = step
    _report(f"{title}: {len(built)} cached, {len(missing)} to compile")
    tasks = [Task(name, step.compile) for name, step in missing.items()]
    failures = []
    for count, outcome in enumerate(run_tasks(tasks, jobs), start=1):
        step, log = missing[outcome.name], sources.with_original_paths(outcome.log)
        progress = f"[{count:{len(str(len(tasks)))}}/{len(tasks)}] {outcome.name}"
        if not outcome.succeeded:
            _report(f"{progress}: failed")
            failures.append(f"{outcome.name}: {log}")
            continue
        with _blame(step.variant, sources):
            if not (kernel := step.result()):
                raise BuildError("its cache entry was removed during the build: build again")
        built[outcome.name] = kernel
        _report(f"{progress}: {_resources(kernel)}, {outcome.seconds:.1f} s")
        if log:
            _report(log)
    if failures:
        raise BuildError("\n\n".join(failures))
    return [built[step.variant.name] for step in steps]


def _resources(kernel: BuiltKernel) -> str:
    facts = kernel.facts
    shared_bytes = kernel.description.declaration.shared_bytes + facts.static_shared_bytes
    spills = f", {facts.spill_bytes} bytes spilled" if facts.spill_bytes else ""
    return f"{facts.registers} registers{spills}, {shared_bytes / 1024:.0f} KiB shared"


@contextmanager
def _blame(variant: Variant, sources: Sources) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise BuildError(sources.with_original_paths(f"{variant.name}: {error}")) from None


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
