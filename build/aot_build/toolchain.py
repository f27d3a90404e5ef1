"""Finds the compilers among the installed PyPI packages. A system toolkit is never used."""

import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from .errors import BuildError


@dataclass(frozen=True)
class Toolchain:
    """One CUDA generation. Each file is a distribution's name and a path within it."""

    cuda: str
    oldest_driver: int  # as cuDriverGetVersion counts
    dsl: tuple[str, ...]
    nvrtc: tuple[str, str]
    ptxas: tuple[str, str]
    includes: tuple[tuple[str, str], ...]

    def dsl_versions(self) -> dict[str, str]:
        return _versions(*self.dsl)

    def cpp_versions(self) -> dict[str, str]:
        return _versions(*(name for name, _ in (self.nvrtc, self.ptxas, *self.includes)))

    def assembler_versions(self) -> dict[str, str]:
        return _versions(self.ptxas[0])

    def assemble(self, ptx: str, target: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            command = [
                str(locate(*self.ptxas)),
                "-arch",
                target,
                "kernel.ptx",
                "-o",
                "kernel.cubin",
            ]
            result = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
            if result.returncode:
                raise BuildError(f"ptxas failed for {target}:\n{result.stderr}")
            print(result.stderr, end="")
            return Path(folder, "kernel.cubin").read_bytes()


CUDA_12 = Toolchain(
    cuda="12.9",
    # A cubin needs no PTX compiler, so minor-version compatibility lets any 12.x driver load it.
    oldest_driver=12000,
    dsl=("nvidia-cutlass-dsl", "nvidia-cutlass-dsl-libs-cu12"),
    nvrtc=("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    ptxas=("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas"),
    includes=(
        ("nvidia-cutlass", "cutlass_library/source/include"),
        ("nvidia-cuda-cccl-cu12", "nvidia/cuda_cccl/include"),
        ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include"),
        ("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/include"),
    ),
)


def locate(distribution: str, path: str) -> Path:
    return Path(str(_distribution(distribution).locate_file(path)))


@cache
def _versions(*distributions: str) -> dict[str, str]:
    return {name: _distribution(name).version for name in distributions}


def _distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise BuildError(
            f"the build needs the package {name}: "
            "run `pip install --group toolchain` (pip 25.1 or newer) in the checkout"
        ) from None
