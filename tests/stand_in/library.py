"""Builds the stand-in's libcuda.so.1 and loads it, so that every later dlopen finds it."""

import atexit
import ctypes
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ptx_emulator.host_compiler import build_library

from . import entries  # noqa: F401  (fills ENTRIES)
from .driver import ENTRIES, Driver

SONAME = "libcuda.so.1"
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_kept_alive: list[object] = []


@cache
def real_gpu_present() -> bool:
    """Asked of another process, since a real libcuda, once loaded, shuts the stand-in out."""
    probe = f"import ctypes, sys; sys.exit(ctypes.CDLL({SONAME!r}).cuInit(0) != 0)"
    command = [sys.executable, "-I", "-S", "-c", probe]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def install(*kernel_folders: Path | str) -> Driver:
    """Make the stand-in this process's driver. Call it before anything else touches CUDA.

    The folders are development builds, in which it looks for the PTX of each loaded cubin.
    """
    driver = _load()
    for folder in map(Path, kernel_folders):
        driver.kernel_folders += [folder, folder / "stand_ins", *folder.glob("sm_*")]
    return driver


def command(
    kernels: Path,
    gpus: Sequence[str] = ("sm_90",),
    driver_version: int = 13000,
    execute: bool = True,
) -> list[str]:
    """What takes the place of `python` in a command line that is to run on the stand-in."""
    options = [f"--kernels={kernels}", f"--driver-version={driver_version}"]
    options += [f"--gpu={name}" for name in gpus or ["none"]]
    options += [] if execute else ["--no-execute"]
    return [sys.executable, str(Path(__file__).parent), *options]


@cache
def _load() -> Driver:
    files = {
        "libcuda.cpp": Path(__file__).with_name("libcuda.cpp").read_text(),
        "entries.inc": "".join(f"ENTRY({symbol})\n" for symbol in ENTRIES),
    }
    library = ctypes.CDLL(str(build_library(SONAME, files)))
    if not hasattr(ctypes.CDLL(SONAME), "stand_in_attach"):
        raise RuntimeError(f"the real {SONAME} is already loaded: install the stand-in earlier")
    driver = Driver(library)
    handler = _Handler(lambda symbol, words: driver.dispatch(symbol.decode(), words))
    _kept_alive.append(handler)
    library.stand_in_attach(handler)
    atexit.register(library.stand_in_attach, None)
    return driver
