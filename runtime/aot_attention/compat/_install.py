"""Answers to the other libraries' names in this process. Nothing is written to disk."""

import importlib
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import Error

# For each name that programs import: our module, and the distribution and version that it follows.
PACKAGES = {
    "flash_attn": ("flash_attn", "flash_attn", "2.8.3"),
    "flash_attn_interface": ("flash_attn_3", "flash_attn_3", "3.0.0"),
    "flash_attn_3": ("flash_attn_3", "flash_attn_3", "3.0.0"),  # diffusers looks for this one.
    "flash_mla": ("flash_mla", "flash_mla", "1.0.0"),
}
_REMEMBERED = ("is_flash_attn", "_package_distribution_mapping")  # transformers' cached functions


def install(*, force: bool = False) -> None:
    """Makes `import flash_attn`, `flash_attn_interface` and `flash_mla` give our modules.

    Call it before importing the libraries that look for them. It refuses to hide a real
    installation, unless `force` is true.
    """
    if _FINDER in sys.meta_path:
        return
    if not force and (real := [name for name in PACKAGES if _exists(name)]):
        raise Error(
            f"{', '.join(real)} can be imported already, and would be hidden. To hide it, pass "
            "force=True to install(), or --force to `python -m aot_attention run`."
        )
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    sys.meta_path.insert(0, _FINDER)
    _tell_transformers()


def _exists(name: str) -> bool:
    if name in sys.modules:
        return sys.modules[name] is not None
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # A bare folder has no origin.


def _tell_transformers() -> None:
    """It lists the distributions when it is imported, and remembers what it failed to find."""
    if utilities := sys.modules.get("transformers.utils.import_utils"):
        known = getattr(utilities, "PACKAGE_DISTRIBUTION_MAPPING", {})
        known.update({name: [distribution] for name, (_, distribution, _) in PACKAGES.items()})
        for name, function in vars(utilities).items():
            if name.startswith(_REMEMBERED) and hasattr(function, "cache_clear"):
                function.cache_clear()


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        packages = [package for package, facts in PACKAGES.items() if facts[1] == name]
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            "Summary: Served by aot-attention\n",
            "top_level.txt": "\n".join(packages),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    """A finder of modules and of distributions, and the loader of those modules."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package not in PACKAGES:
            return None
        ours = importlib.util.find_spec(f"{__package__}.{PACKAGES[package][0]}{dot}{rest}")
        if ours is None:
            return None
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=ours.origin, loader_state=ours.name)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, which `exec_module` then replaces with ours."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for _, name, version in dict.fromkeys(PACKAGES.values()):
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield _Distribution(name, version)

    def invalidate_caches(self) -> None:
        """It keeps none."""


_FINDER = _Finder()
