"""What a test session runs on: a real GPU or the stand-in, and a folder of kernels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import pytest

import aot_attention
import stand_in
from aot_attention import _native
from aot_attention._catalog import Catalog, Kernel
from aot_attention._launch import driver as _driver

PACKAGE = Path(aot_attention.__file__).parent
PACKAGE_KERNELS = PACKAGE / "_kernels"


class Testbed:
    __test__ = False

    def __init__(self, kernels: Path) -> None:
        self.kernels = kernels
        self.driver = None if stand_in.real_gpu_present() else stand_in.install(kernels)

    @cached_property
    def catalog(self) -> Catalog:
        """The kernels under test. Of a wheel, they are its own files."""
        from_wheel = any(PACKAGE.parent.glob("aot_attention-*.dist-info"))
        if from_wheel and (differing := _differing_cubins(self.kernels, PACKAGE_KERNELS)):
            raise pytest.UsageError(
                f"{self.kernels} and the installed wheel differ in {', '.join(differing)}: "
                "build both from the same checkout with the same toolchain"
            )
        return Catalog(PACKAGE_KERNELS if from_wheel else self.kernels)

    @cached_property
    def ampere_on_hopper(self) -> Catalog | None:
        folder = self.kernels / "stand_ins"
        return Catalog(folder) if (folder / "index.json").exists() else None

    @cached_property
    def card(self) -> stand_in.Gpu:
        """Device 0, as far as the choice of kernels depends on it."""
        if self.driver:
            return stand_in.H100
        _, major, minor, _, shared_bytes, _ = _native.device_facts(0)
        return stand_in.Gpu(f"this sm_{major}{minor} card", (major, minor), shared_bytes)

    def runnable_variants(self) -> set[str]:
        """The names of all the variants that can run here, in one build or the other."""
        kernels = self.catalog.kernels
        if not self.driver:
            others = [self.ampere_on_hopper, *map(Catalog, self.kernels.glob("sm_*"))]
            kernels = kernels + [kernel for other in others if other for kernel in other.kernels]
            fitting = (k for k in kernels if k.shared_bytes <= self.card.shared_bytes)
            kernels = [k for k in fitting if self.card.runs(k.target)]
        return {kernel.name for kernel in kernels}

    def launched_variants(self) -> set[str]:
        """Those that this process has run so far. A launch that was only recorded is not one."""
        if self.driver:
            return set(self.driver.executed)
        return {kernel.name for kernel in _driver.launched_kernels()}

    @contextmanager
    def running_as(self, name: str) -> Iterator[None]:
        """Make calls plan and run as on sm_90, sm_80, sm_86 or sm_89, or skip the test."""
        wanted, catalog = stand_in.GPUS[name], self.catalog
        arch = "sm_90" if name == "sm_90" else "sm_80"
        with ExitStack() as stack:
            if self.driver:
                with self.driver.configured(gpus=(self.card,)):
                    _driver.device(0)  # the runtime keeps its first answer for the process
                stack.enter_context(self.driver.configured(gpus=(wanted,)))
            elif arch == "sm_80" and self.card.capability == (9, 0):
                if not self.ampere_on_hopper:
                    pytest.skip(f"no sm_90 build of the sm_80 kernels in {self.kernels}/stand_ins")
                catalog = self.ampere_on_hopper
            elif arch == "sm_90" and self.card.capability != (9, 0):
                pytest.skip(f"{self.card.name} cannot run {arch} kernels")
            shared_bytes = min(wanted.shared_bytes, self.card.shared_bytes)
            stack.enter_context(
                _driver.override(catalog=catalog, arch=arch, shared_bytes=shared_bytes)
            )
            yield


TESTBED = pytest.StashKey[Testbed]()


def preferring(kernel: Kernel) -> AbstractContextManager[None]:
    """Makes calls take this variant over other candidates."""
    return _driver.override(catalog=_driver.catalog().preferring(kernel.name))


def _differing_cubins(first: Path, second: Path) -> list[str]:
    """The cubins that are not in both folders with the same bytes."""
    a, b = ({p.name: p.read_bytes() for p in f.glob("*.cubin")} for f in (first, second))
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))
