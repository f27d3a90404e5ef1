"""Builds C++ into a shared library, once for each content, in a cache outside the checkout."""

import fcntl
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_FLAGS = ("-std=c++20", "-fPIC", "-Wall")


def build_library(name: str, files: Mapping[str, str], flags: Sequence[str] = ()) -> Path:
    """The library made of `files` (name to text), with `name` as its file name and soname."""
    key = repr((name, sorted(files.items()), _FLAGS, flags, platform.machine()))
    folder = _cache() / hashlib.sha256(key.encode()).hexdigest()[:20]
    library = folder / name
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=folder) as work:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test workers wait for the first
        if library.exists():
            return library
        for file, text in files.items():
            Path(work, file).write_text(text)
        sources = [file for file in files if file.endswith(".cpp")]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda source: _compile(work, *_FLAGS, *flags, "-c", source), sources))
        objects = [source.removesuffix("cpp") + "o" for source in sources]
        _compile(work, "-shared", f"-Wl,-soname,{name}", "-o", name, *objects)
        Path(work, name).replace(library)
    return library


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aot-attention-tests"


def _compile(folder: str, *arguments: str) -> None:
    command = [os.environ.get("CXX", "g++"), *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
