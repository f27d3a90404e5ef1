"""The kernels' source files: importing them, and finding those that a variant depends on."""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from .errors import BuildError

_ALIAS = "_aot_kernels"  # Hugging Face publishes a package named `kernels`
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class Sources:
    """A private copy of kernels/, so that an edit during a build cannot poison the cache."""

    def __init__(self, original: Path, root: Path) -> None:
        self.original = original
        self.root = root
        self._digests: dict[str, dict[str, str]] = {}

    def load(self, source: str) -> ModuleType:
        return importlib.import_module(f"{_ALIAS}.{source.removesuffix('.py').replace('/', '.')}")

    def digests(self, source: str) -> dict[str, str]:
        """The hash of a file and of all that it imports or includes, by relative path."""
        if source not in self._digests:
            found: dict[str, str] = {}
            pending = [self.root / source]
            if not pending[0].is_file():
                raise BuildError(f"the source {self.original / source} does not exist")
            while pending:
                path = Path(os.path.normpath(pending.pop()))
                name = os.path.relpath(path, self.root)
                if name not in found and path.is_relative_to(self.root) and path.is_file():
                    text = path.read_bytes()
                    found[name] = hashlib.sha256(text).hexdigest()
                    follow = self._imports if path.suffix == ".py" else self._includes
                    pending += follow(path, text)
            self._digests[source] = found
        return self._digests[source]

    def with_original_paths(self, message: str) -> str:
        return message.replace(str(self.root), str(self.original))

    def _imports(self, path: Path, text: bytes) -> Iterator[Path]:
        """Every file that the module's imports could name, whether or not it exists."""
        yield from (folder / "__init__.py" for folder in path.parents)
        try:
            tree = ast.parse(text)
        except SyntaxError as error:
            raise BuildError(f"{path}:{error.lineno}: {error.msg}") from None
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for module in (base, *(base / alias.name for alias in node.names)):
                    yield from (module.parent / f"{module.name}.py", module / "__init__.py")
            elif isinstance(node, ast.Import | ast.ImportFrom):
                imported = [a.name for a in node.names]
                names = imported if isinstance(node, ast.Import) else [node.module or ""]
                if any(name.partition(".")[0] in ("kernels", "aot_attention") for name in names):
                    raise BuildError(
                        f"{path}:{node.lineno}: the cache cannot follow this import. Import other "
                        "kernel modules relatively, and nothing from the runtime."
                    )

    def _includes(self, path: Path, text: bytes) -> Iterator[Path]:
        for name in _INCLUDE.findall(text):
            yield from (path.parent / name.decode(), self.root / name.decode())


@contextmanager
def snapshot(original: Path) -> Iterator[Sources]:
    """Copies a folder of kernels and makes the copy importable while the context lasts."""
    if not original.is_dir():
        raise BuildError(f"the folder of kernel sources {original} does not exist")
    with tempfile.TemporaryDirectory(prefix="aot-build-") as scratch:
        root = Path(scratch) / "kernels"
        shutil.copytree(original, root, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        # The original has none, so that in a clone it does not hide an installed `kernels`.
        (root / "__init__.py").touch()
        spec = importlib.machinery.ModuleSpec(_ALIAS, None, is_package=True)
        spec.submodule_search_locations = [str(root)]
        sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
        try:
            yield Sources(original, root)
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == _ALIAS]:
                del sys.modules[name]
