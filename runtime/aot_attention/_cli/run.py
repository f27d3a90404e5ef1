"""Runs a Python program with `compat.install()` and `torch.activate()`, and so its children too.

The program takes this process's place. A folder on PYTHONPATH makes every Python that starts from
then on call `start`, which imports torch only when the program does.
"""

import atexit
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from .. import compat
from .._errors import Unsupported


def main(arguments: Sequence[str], force: bool) -> NoReturn:
    compat.install(force=force)  # It refuses here, once, and not in each process.
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def start() -> None:
    compat.install(force=True)
    if "torch" in sys.modules:
        _activate()
    else:
        sys.meta_path.insert(0, _AfterTorch())


def _activate() -> None:
    try:
        # Not from the package, which may itself be importing torch.
        from ..torch._activation import activate

        activation = activate()
    except Unsupported as error:
        print(f"aot_attention: torch keeps its own attention: {error}", file=sys.stderr)
        return

    def report() -> None:
        if activation.served or activation.left:
            print(f"aot_attention: {activation}", file=sys.stderr)

    atexit.register(report)


class _AfterTorch:
    """A finder that lets the others find torch, and activates once it has been imported."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_activate(module: ModuleType) -> None:
            del loader.exec_module
            execute(module)
            _activate()

        loader.exec_module = execute_and_activate
        return spec
