"""A content-addressed store of compiler outputs, shared by every checkout and build."""

import hashlib
import io
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from .errors import BuildError

DIRECTORY_VARIABLE = "AOT_ATTENTION_CACHE"


def default_directory() -> Path:
    if chosen := os.environ.get(DIRECTORY_VARIABLE):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aot-attention"


def make_key(*inputs: object) -> str:
    """Dictionaries count in their own order, since that of parameters matters."""
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


@cache
def code_digest(*modules: str) -> str:
    """The hash of those of the build's own modules that shape an output."""
    folder = Path(__file__).parent
    return make_key(*((folder / f"{name}.py").read_text(encoding="utf-8") for name in modules))


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, whoever else writes and whatever is interrupted."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Cache:
    """Each entry is one zip file, whose checksums turn a damaged entry into a miss."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get(self, key: str) -> dict[str, bytes] | None:
        try:
            with zipfile.ZipFile(self._path(key)) as entry:
                return {name: entry.read(name) for name in entry.namelist()}
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error):
            return None

    def put(self, key: str, files: Mapping[str, bytes]) -> None:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as entry:
            for name, data in files.items():
                entry.writestr(name, data)
        try:
            self._path(key).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), buffer.getvalue())
        except OSError as error:
            raise BuildError(
                f"cannot write to the cache {self.directory}: {error.strerror}. "
                f"Set {DIRECTORY_VARIABLE} to another folder."
            ) from None

    def _path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}.zip"
