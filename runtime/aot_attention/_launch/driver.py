"""The GPUs of this process, and the kernels loaded on them.

`override` and `launched_kernels` are for tests and benchmarks.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from .. import _catalog, _native
from .._arrays.context import context as context  # Tests and benchmarks take it from here.
from .._catalog import Catalog, Kernel
from .._errors import DriverError, InvalidArgument, Unsupported
from .._plan import Device

_KIB, _MIB = 2**10, 2**20
# For planning with no GPU: a typical card's name, kernels, multiprocessors, shared memory and L2.
_TYPICAL = {
    "sm_80": ("A100", "sm_80", 108, 163 * _KIB, 40 * _MIB),
    "sm_86": ("A10", "sm_80", 72, 99 * _KIB, 6 * _MIB),
    "sm_89": ("L40S", "sm_80", 142, 99 * _KIB, 96 * _MIB),
    "sm_90": ("H100 SXM", "sm_90", 132, 227 * _KIB, 50 * _MIB),
}

# By compute capability, the cubins of the cards that only a build with `kernels.extra-archs` has.
# Those of a desktop card do not run on a Jetson.
_EXTRA_TARGETS = {
    (8, 7): "sm_87",
    (10, 0): "sm_100",
    (10, 3): "sm_100",
    (12, 0): "sm_120",
    (12, 1): "sm_120",
}

_overrides: dict[str, Any] = {}
_launched: set[Kernel] = set()


def catalog() -> Catalog:
    return _overrides.get("catalog") or _catalog.installed()


def device(ordinal: int) -> Device:
    """A GPU of this process. Raises if the kernels cannot run on it."""
    found = _query(ordinal, catalog())
    return found._replace(**_overrides)._replace(catalog=found.catalog) if _overrides else found


def check_ordinal(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value < 2**31:
        raise InvalidArgument(f"device must be a GPU's index, not {value!r}")
    return int(value)


def named_device(name: str | int) -> Device:
    """A GPU by its index, or a typical card of an architecture, which needs no driver."""
    if not isinstance(name, str):
        return device(check_ordinal(name))
    if name not in _TYPICAL:
        raise InvalidArgument(
            f"device must be a GPU's index or one of {', '.join(_TYPICAL)}, not {name!r}"
        )
    return Device(*_TYPICAL[name], catalog())


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@cache
def _query(ordinal: int, kernels: Catalog) -> Device:
    version = _native.driver_version()
    if version < kernels.oldest_driver:
        other_wheel = ", or install the CUDA 12 wheel" if version >= 12000 else ""
        raise DriverError(
            f"the NVIDIA driver supports CUDA {version_text(version)}, but these kernels need "
            f"{version_text(kernels.oldest_driver)}. Update the driver{other_wheel}."
        )
    name, major, minor, *sizes = _native.device_facts(ordinal)
    gpu = f"GPU {ordinal} ({name}) has compute capability {major}.{minor}"
    if target := _EXTRA_TARGETS.get((major, minor)):
        if not (reassembled := kernels.reassembled(target)):
            raise Unsupported(
                f"{gpu}, which this build leaves out because the kernels have never run on such "
                f"a card. To try them, build with `pip install -C kernels.extra-archs={target} .` "
                "and check them with `aot-attention selftest`."
            )
        kernels = reassembled
    elif (major, minor) not in ((8, 0), (8, 6), (8, 9), (9, 0)):
        raise Unsupported(
            f"{gpu}. The kernels run on 8.0, 8.6, 8.9 (Ampere, Ada) and 9.0 (Hopper)."
        )
    multiprocessors, shared_bytes, l2_bytes = sizes
    arch = "sm_90" if major == 9 else "sm_80"
    return Device(name, arch, multiprocessors, shared_bytes, l2_bytes, kernels)


def read_cubin(kernel: Kernel, kernels: Catalog) -> bytes:
    """The kernel's cubin, checked against the index."""
    import hashlib

    path = kernels.directory / f"{kernel.name}.cubin"
    try:
        image = path.read_bytes()
    except OSError as error:
        raise DriverError(
            f"cannot read the kernel {path}: {error}. Reinstall aot-attention."
        ) from error
    if hashlib.sha256(image).hexdigest() != kernel.sha256:
        raise DriverError(
            f"the kernel {path} is damaged: its SHA-256 is not the one in the index. "
            "Reinstall aot-attention."
        )
    return image


@cache
def register(kernel: Kernel, kernels: Catalog) -> None:
    """Hands a cubin to the launch core, which loads it on a device when a plan first needs it."""
    image = read_cubin(kernel, kernels)
    _native.register_cubin(bytes.fromhex(kernel.sha256), kernel.name, kernel.symbol, image)


def register_for_launch(kernel: Kernel, kernels: Catalog) -> None:
    if kernel not in _launched:
        register(kernel, kernels)
        _launched.add(kernel)


def launched_kernels() -> frozenset[Kernel]:
    """The kernels that calls have loaded in order to launch them. Preloading does not count."""
    return frozenset(_launched)


@contextmanager
def override(
    *,
    catalog: Catalog | str | os.PathLike[str] | None = None,
    arch: str | None = None,
    shared_bytes: int | None = None,
    multiprocessors: int | None = None,
    l2_bytes: int | None = None,
) -> Iterator[None]:
    """Plans every call of the process as if the GPU had these properties.

    `catalog` is a folder that the build wrote. Overrides nest, and what is None stays as it was.
    To run the Ampere kernels on a Hopper card as an sm_86 card would:

        with override(catalog=folder / "stand_ins", arch="sm_80", shared_bytes=99 * 1024): ...
    """
    if arch not in (None, "sm_80", "sm_90"):
        raise InvalidArgument(f"arch must be 'sm_80' or 'sm_90', not {arch!r}")
    if catalog is not None and not isinstance(catalog, Catalog):
        folder = Path(catalog).resolve()
        index = folder / "index.json"
        catalog = _open_catalog(folder, index.stat().st_mtime_ns if index.exists() else 0)
    changes = {
        "catalog": catalog,
        "arch": arch,
        "shared_bytes": shared_bytes,
        "multiprocessors": multiprocessors,
        "l2_bytes": l2_bytes,
    }
    previous = _overrides
    _switch_to(previous | {name: value for name, value in changes.items() if value is not None})
    try:
        yield
    finally:
        _switch_to(previous)


@cache
def _open_catalog(folder: Path, _modified: int) -> Catalog:
    return Catalog(folder)


def _switch_to(overrides: dict[str, Any]) -> None:
    global _overrides
    _overrides = overrides
    _native.forget_plans()
