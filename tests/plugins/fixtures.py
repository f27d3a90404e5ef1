"""The suite's options, markers and fixtures."""

import dataclasses
import subprocess
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import stand_in
from aot_attention._launch import driver as _driver
from aot_attention._planning.core.heuristics import HEURISTICS

from .testbed import PACKAGE_KERNELS, TESTBED, Testbed

GPU_TIMEOUT_SECONDS = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--kernels",
        type=Path,
        default=PACKAGE_KERNELS,
        metavar="DIR",
        help="a folder made by `aot_build --development` (default: the package's own kernels)",
    )
    parser.addoption(
        "--warp-order",
        type=int,
        metavar="SEED",
        help="shuffle the order in which the emulator runs warps, to look for races",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is skipped where there is none")
    testbed = config.stash[TESTBED] = Testbed(config.getoption("kernels").resolve())
    if testbed.driver:
        testbed.driver.warp_order = config.getoption("warp_order")
    if (testbed.kernels / "index.json").exists():
        testbed.catalog  # noqa: B018  (stops the run if these are not the wheel's cubins)
    elif testbed.kernels != PACKAGE_KERNELS.resolve():
        raise pytest.UsageError(f"--kernels: {testbed.kernels} has no index.json")


def pytest_report_header(config: pytest.Config) -> str:
    testbed = config.stash[TESTBED]
    return f"kernels: {testbed.kernels}, on {'the PTX emulator' if testbed.driver else 'the GPU'}"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    emulated = config.stash[TESTBED].driver is not None
    for item in items:
        if emulated and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU, and this machine has none"))
        if not emulated and not item.get_closest_marker("timeout"):
            # No signal handler runs while the driver waits for a hung kernel.
            item.add_marker(pytest.mark.timeout(GPU_TIMEOUT_SECONDS, method="thread"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Fail a test with the emulator's own error, even if it caught the driver's."""
    driver = item.config.stash[TESTBED].driver
    try:
        return (yield)
    finally:
        if driver:
            driver.raise_faults()


@pytest.fixture(scope="session")
def testbed(pytestconfig: pytest.Config) -> Testbed:
    return pytestconfig.stash[TESTBED]


@pytest.fixture(scope="session", autouse=True)
def _kernels_under_test(testbed: Testbed) -> Iterator[None]:
    chosen: AbstractContextManager[Any] = nullcontext()
    if testbed.kernels != PACKAGE_KERNELS.resolve():
        chosen = _driver.override(catalog=testbed.catalog)
    with chosen:
        yield


@pytest.fixture(params=["sm_90", "sm_80"])
def arch(request: pytest.FixtureRequest, testbed: Testbed) -> Iterator[str]:
    """Runs the test on each architecture. Parametrize it indirectly for others, such as sm_86."""
    with testbed.running_as(request.param):
        yield request.param


@pytest.fixture
def eager_splits(arch: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Makes the forward kernels split even the short sequences that the emulator has time for."""
    costs = {"item_cost": 0.05, "partial_row_cost": 0.0, "combine_cost": 0.0}
    keys = {"least_split_keys": 1, "least_own_split_keys": 1, "least_own_split_keys_per_row": 0}
    keys["shares_least_keys"] = 1
    monkeypatch.setitem(HEURISTICS, arch, dataclasses.replace(HEURISTICS[arch], **costs, **keys))
    with _driver.override(multiprocessors=24):
        yield


@pytest.fixture
def short_fixed_splits(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Makes the decode and MLA kernels cut even short requests into all of `num_splits`."""
    for arch, heuristics in list(HEURISTICS.items()):
        changed = dataclasses.replace(heuristics, least_fixed_split_keys=1)
        monkeypatch.setitem(HEURISTICS, arch, changed)
    with _driver.override():
        yield


@pytest.fixture
def driver(testbed: Testbed) -> Iterator[stand_in.Driver]:
    """The stand-in, with an empty record. Its settings are put back after the test."""
    if not testbed.driver:
        pytest.skip("needs the stand-in driver, which cannot share a process with a real one")
    testbed.driver.forget_calls()
    with testbed.driver.configured(failures={}):
        yield testbed.driver


@pytest.fixture
def python_on_stand_in(testbed: Testbed) -> Callable[..., subprocess.CompletedProcess[str]]:
    """Runs Python's command line in a new process whose driver is the stand-in, on any machine."""

    def run(*arguments: str, **settings: Any) -> subprocess.CompletedProcess[str]:
        command = stand_in.command(testbed.kernels, **settings)
        return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture
def rng() -> np.random.Generator:
    return np.random.default_rng(0)


@pytest.fixture
def torch() -> Iterator[Any]:
    """With a GPU. It hands its memory back after the test, since other workers share the card."""
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    module.manual_seed(0)
    yield module
    module.cuda.empty_cache()
