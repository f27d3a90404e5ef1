"""Writes a folder of cubins and the index that the runtime reads."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import write_atomically
from .configuration import Description
from .cubin import CubinFacts
from .errors import BuildError
from .variant import Variant

INDEX_FORMAT = 1


@dataclass(frozen=True)
class BuiltKernel:
    variant: Variant
    description: Description
    target: str
    cubin: bytes
    ptx: str
    facts: CubinFacts

    def index_entry(self) -> dict[str, Any]:
        declaration = self.description.declaration
        return {
            "name": self.variant.name,
            "family": self.variant.family,
            "arch": self.variant.arch,
            "target": self.target,
            "config": self.description.config,
            "symbol": self.facts.symbol,
            "sha256": hashlib.sha256(self.cubin).hexdigest(),
            "parameters": declaration.parameters,
            "threads": declaration.threads,
            "shared_bytes": declaration.shared_bytes,
            "waits_for_predecessor": declaration.waits_for_predecessor,
            "registers": self.facts.registers,
            "spill_bytes": self.facts.spill_bytes,
            "costs": dict(self.variant.costs),
        }


def write_folder(
    folder: Path, kernels: Sequence[BuiltKernel], header: Mapping[str, Any], with_ptx: bool
) -> None:
    """Replaces what an earlier build wrote, and leaves any other file alone."""
    files = {f"{kernel.variant.name}.cubin": kernel.cubin for kernel in kernels}
    if with_ptx:
        files |= {f"{kernel.variant.name}.ptx": kernel.ptx.encode() for kernel in kernels}
    entries = [kernel.index_entry() for kernel in kernels]
    index = {"format": INDEX_FORMAT, **header, "kernels": entries}
    files["index.json"] = json.dumps(index, indent=1).encode() + b"\n"  # written last
    stale = built_files(folder) - files.keys()
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        write_atomically(folder / name, data)
    for name in stale:
        (folder / name).unlink()


def remove_folder(folder: Path) -> None:
    """Removes what an earlier build wrote, and the folder if that empties it."""
    names = built_files(folder)
    for name in names:
        (folder / name).unlink()
    if names and not any(folder.iterdir()):
        folder.rmdir()


def built_files(folder: Path) -> set[str]:
    """The files in a folder that its index accounts for."""
    path = folder / "index.json"
    if not path.exists():
        return set()
    try:
        names = [entry["name"] for entry in json.loads(path.read_bytes())["kernels"]]
    except (ValueError, KeyError, TypeError):
        raise BuildError(
            f"{path} is not a kernel index: remove it or choose another output folder"
        ) from None
    listed = {f"{name}{suffix}" for name in names for suffix in (".cubin", ".ptx")}
    return {path.name} | (listed & {file.name for file in folder.iterdir()})
