"""The compiled kernels, as the build's index lists them."""

import copy
import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeAlias

from ._errors import Error

INDEX_FORMAT = 1
Setting: TypeAlias = bool | int | float | str


@dataclass(frozen=True, eq=False)
class Kernel:
    """One compiled variant. Its cubin is `<name>.cubin`, beside the index."""

    name: str
    family: str  # its table in the manifest
    arch: str  # whose planner uses it: sm_80 or sm_90
    target: str  # what it was assembled for: sm_90a, sm_80, or a card that borrows sm_80's PTX
    config: dict[str, Setting]  # its Config's fields and its declaration's facts
    symbol: str
    sha256: str  # of the cubin
    parameters: dict[str, str]  # name to type, in the entry point's order
    threads: int
    shared_bytes: int
    waits_for_predecessor: bool
    registers: int
    spill_bytes: int
    costs: dict[str, float] = field(default_factory=dict)  # ns for each unit of a Load, if tuned

    def size(self, name: str) -> int:
        return int(self.config[name])


class Catalog:
    """A folder of cubins and their index."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.preferred: frozenset[str] = frozenset()
        path = directory / "index.json"
        try:
            index = json.loads(path.read_bytes())
            if index["format"] != INDEX_FORMAT:
                raise ValueError(f"it has format {index['format']}, not {INDEX_FORMAT}")
            self.toolchain: dict[str, str] = index["toolchain"]
            self.oldest_driver: int = index["oldest_driver"]  # as cuDriverGetVersion counts
            self.kernels = [Kernel(**entry) for entry in index["kernels"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(
                f"cannot read the kernel index {path}: {error}. Reinstall aot-attention."
            ) from error
        self._families: dict[tuple[str, str], list[Kernel]] = {}
        for kernel in self.kernels:
            self._families.setdefault((kernel.family, kernel.arch), []).append(kernel)

    def family(self, name: str, arch: str) -> list[Kernel]:
        """A family's variants for one architecture, in the manifest's order."""
        return self._families.get((name, arch), [])

    def reassembled(self, target: str) -> "Catalog | None":
        """The sm_80 kernels as assembled for another card, if the build was asked for them."""
        if self.directory.name == target:
            return self
        if not (self.directory / target / "index.json").exists():
            return None
        return Catalog(self.directory / target).preferring(*self.preferred)

    def preferring(self, *names: str) -> "Catalog":
        """For the tuner and tests: a copy in which these variants win over other candidates."""
        other = copy.copy(self)
        other.preferred = frozenset(names)
        return other


@cache
def installed() -> Catalog:
    """The kernels that came with the package."""
    return Catalog(Path(__file__).parent / "_kernels")
