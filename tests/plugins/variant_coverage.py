"""One more test after all the others: a full run must have launched every variant.

Each test's report carries the variants that it launched, so the check needs nothing of xdist's
scheduling. The controlling process makes it, and reports it as a test.
"""

from collections.abc import Generator
from pathlib import Path
from typing import Literal

import pytest

from aot_attention import Error

from .testbed import TESTBED

NAME = "test_every_variant_was_launched"
_SELECTING_OPTIONS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(VariantCoverage(config))


class VariantCoverage:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.testbed = config.stash[TESTBED]
        self.launched: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        vars(report)["launched_variants"] = sorted(self.testbed.launched_variants() - self.launched)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.launched.update(getattr(report, "launched_variants", ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        is_worker = hasattr(self.config, "workerinput")
        if session.testscollected and not is_worker and not self.config.option.collectonly:
            session.testscollected += 1
            self._report(*self._verdict())
        return result

    def _is_partial(self) -> bool:
        suite = Path(__file__).resolve().parents[1]
        paths = [(self.config.invocation_params.dir / arg).resolve() for arg in self.config.args]
        selected = any(self.config.getoption(name, None) for name in _SELECTING_OPTIONS)
        return selected or not any(suite.is_relative_to(path) for path in paths)

    def _verdict(self) -> tuple[Literal["passed", "failed", "skipped"], str | None]:
        if self._is_partial():
            return "skipped", "only a run of the whole suite must launch every variant"
        try:
            missing = sorted(self.testbed.runnable_variants() - self.launched)
        except Error as error:
            return "failed", str(error)
        if missing:
            return "failed", "no test launched these variants:\n" + "\n".join(missing)
        return "passed", None

    def _report(self, outcome: Literal["passed", "failed", "skipped"], reason: str | None) -> None:
        path = "tests/plugins/variant_coverage.py"
        node, location, hook = f"{path}::{NAME}", (path, 0, NAME), self.config.hook
        details = (path, 1, f"Skipped: {reason}") if outcome == "skipped" else reason
        hook.pytest_runtest_logstart(nodeid=node, location=location)
        for report in (
            pytest.TestReport(node, location, {}, outcome, details, "call"),
            pytest.TestReport(node, location, {}, "passed", None, "teardown"),
        ):
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=node, location=location)
