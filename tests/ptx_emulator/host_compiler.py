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
    """The library made of `files` (relative path to text), with `name` as its soname."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aot-attention-tests"
    headers = sorted((file, text) for file, text in files.items() if not file.endswith(".cpp"))
    common = _digest(headers, _FLAGS, flags, platform.machine())
    objects = {
        file: cache / f"{_digest(common, text)}.o"
        for file, text in sorted(files.items())
        if file.endswith(".cpp")
    }
    library = cache / _digest([path.name for path in objects.values()]) / name
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=cache) as work:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test workers wait for the first
        for file, text in files.items():
            Path(work, file).parent.mkdir(exist_ok=True)
            Path(work, file).write_text(text)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda f: _make(objects[f], work, *_FLAGS, *flags, "-c", f), objects))
        _make(library, work, "-shared", f"-Wl,-soname,{name}", *map(str, objects.values()))
    return library


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _make(output: Path, work: str, *arguments: str) -> None:
    if output.exists():
        return
    command = [os.environ.get("CXX", "g++"), *arguments, "-o", output.name]
    result = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr}")
    Path(work, output.name).replace(output)
