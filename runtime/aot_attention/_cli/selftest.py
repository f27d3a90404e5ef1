"""Runs every kernel that the current GPU can, and checks every function against the reference."""

from collections import Counter
from itertools import islice

from .. import _native
from .._catalog import Catalog, Kernel
from .._errors import DriverError, Unsupported
from .._launch import driver
from .._launch.explain import explain
from .._launch.preload import preload
from .comparison import Case, compare
from .selftest_cases import HELPERS, RECIPES


class _Report:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.launched: set[str] = set()
        self.incomplete: set[str] = set()  # the families of which a call was skipped

    def add(self, outcome: str, text: str) -> None:
        self.outcomes[outcome] += 1
        print(f"{outcome:<8}{text}", flush=True)

    def check(self, case: Case, kernel: Kernel) -> None:
        title = f"{case.function_name}, {case.title} ({kernel.name})"
        try:
            case = case._replace(title=title).on_device()
            plan = explain(case.function, *case.arguments, **case.options)
            verdict = compare(case)
        except Unsupported as error:  # a filtered build may lack a kernel that the call needs
            self.add("skipped", f"{title}: {error}")
            self.incomplete.add(kernel.family)
            return
        except DriverError as error:  # after a kernel's fault, no later call can run
            raise DriverError(f"{title}: {error}") from error
        self.launched.update(plan.kernels)
        self.add("passed" if verdict.passed else "FAILED", f"{title}: {verdict}")


def main() -> int:
    device = driver.device(_native.current_device())
    loaded = preload()
    kernels = [kernel for kernel in device.catalog.kernels if kernel.name in loaded]
    print(f"Loaded {len(kernels)} kernels on {device.name}.")
    report = _Report()
    families = _run_recipes(report, kernels, device.catalog)
    for kernel in kernels:
        if kernel.name in report.launched:
            continue
        if kernel.family in HELPERS and families.isdisjoint(HELPERS[kernel.family]):
            report.add("skipped", f"{kernel.name}: this build has none of the kernels it serves")
        elif not report.incomplete.isdisjoint(HELPERS.get(kernel.family, ())):
            report.add("skipped", f"{kernel.name}: it may serve only a call that was skipped")
        else:
            report.add("FAILED", f"{kernel.name}: no call launched it")
    counts = "".join(f", {count} {outcome}" for outcome, count in report.outcomes.items())
    print(f"Launched {len(report.launched)} of {len(kernels)} kernels{counts}.")
    return 0 if report.outcomes["passed"] and not report.outcomes["FAILED"] else 1


def _run_recipes(report: _Report, kernels: list[Kernel], catalog: Catalog) -> set[str]:
    """Each variant's own call, and a family's other calls on its first. Returns the families."""
    families: set[str] = set()
    for kernel in kernels:
        if kernel.family not in RECIPES:
            continue
        cases = islice(RECIPES[kernel.family](kernel), 1 if kernel.family in families else None)
        families.add(kernel.family)
        with driver.override(catalog=catalog.preferring(kernel.name)):
            for case in cases:
                report.check(case, kernel)
    return families
