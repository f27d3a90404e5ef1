"""Shows the driver, the GPUs and the kernels. It fails only if the installation is damaged."""

import platform
from collections import Counter
from importlib import metadata
from pathlib import Path

from .. import _native
from .._errors import Error
from .._launch import driver


def main() -> int:
    print(f"aot-attention {_version('aot-attention')} in {Path(driver.__file__).parent}")
    libraries = ", ".join(f"{name} {_version(name)}" for name in ("cuda-bindings", "numpy"))
    print(f"Python {platform.python_version()}, {libraries}")
    _show_gpus()
    return 0 if _show_kernels() else 1


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _show_gpus() -> None:
    try:
        print(f"Driver: for CUDA {driver.version_text(_native.driver_version())}")
        count = _native.device_count()
    except Error as error:
        print(f"No usable GPU: {error}")
        return
    for ordinal in range(count):
        name, major, minor, multiprocessors, shared_bytes, _ = _native.device_facts(ordinal)
        print(
            f"GPU {ordinal}: {name}, compute capability {major}.{minor}, "
            f"{multiprocessors} multiprocessors, {shared_bytes // 1024} KiB of shared memory"
        )
        try:
            device = driver.device(ordinal)
        except Error as error:
            print(f"  unusable: {error}")
            continue
        own = [kernel for kernel in device.catalog.kernels if kernel.arch == device.arch]
        fitting = sum(kernel.shared_bytes <= device.shared_bytes for kernel in own)
        if fitting:
            print(f"  usable: it runs {fitting} of the {len(own)} {device.arch} kernels")
            if device.catalog is not driver.catalog():
                print(f"  assembled for {own[0].target}, where they have never run: try `selftest`")
        else:
            print(f"  unusable: this build has no {device.arch} kernel. Install the full wheel.")


def _show_kernels() -> bool:
    try:
        catalog = driver.catalog()
    except Error as error:
        print(f"Kernels: unusable: {error}")
        return False
    print(
        f"Kernels: {len(catalog.kernels)}, built with CUDA {catalog.toolchain.get('cuda', '?')}, "
        f"for drivers from CUDA {driver.version_text(catalog.oldest_driver)}"
    )
    counts = Counter((kernel.arch, kernel.family) for kernel in catalog.kernels)
    for (arch, family), count in sorted(counts.items()):
        print(f"  {arch}  {family:<20}{count:>4}")
    is_intact = True
    for kernel in catalog.kernels:
        try:
            driver.read_cubin(kernel, catalog)
        except Error as error:
            print(f"  unusable: {error}")
            is_intact = False
    if is_intact:
        print("  every checksum matches")
    return is_intact
