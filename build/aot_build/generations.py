"""The CUDA generations that a wheel is built for, and whether one's compilers are installed."""

import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from .errors import BuildError
from .toolchain import CUDA_12, Toolchain

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CHECKOUT = Path(__file__).resolve().parents[2]

CUDA_13 = Toolchain(
    cuda="13.4",  # that of the assembler inside the DSL
    oldest_driver=13000,
    dsl=("nvidia-cutlass-dsl", "nvidia-cutlass-dsl-libs-cu13"),
    nvrtc=("nvidia-cuda-nvrtc", "nvidia/cu13/lib/libnvrtc.so.13"),
    ptxas=("nvidia-cuda-nvcc", "nvidia/cu13/bin/ptxas"),
    includes=(
        ("nvidia-cutlass", "cutlass_library/source/include"),
        ("nvidia-cuda-cccl", "nvidia/cu13/include/cccl"),
        ("nvidia-cuda-runtime", "nvidia/cu13/include"),
        ("nvidia-cuda-crt", "nvidia/cu13/include"),
    ),
)


@dataclass(frozen=True)
class Generation:
    major: str
    toolchain: Toolchain
    driver_release: int  # `toolchain.oldest_driver`, as nvidia-smi numbers it
    version_label: str  # PyPI refuses a label, so only the default has none

    @property
    def group(self) -> str:
        return f"cuda{self.major}"

    def requirements(self) -> list[str]:
        """The pins of its dependency group in pyproject.toml."""
        path = CHECKOUT / "pyproject.toml"
        try:
            project = tomllib.loads(path.read_text(encoding="utf-8"))
            return list(project["dependency-groups"][self.group])
        except (OSError, ValueError, KeyError) as error:
            raise BuildError(f"cannot read the group {self.group} of {path}: {error}") from None

    def check_installed(self) -> None:
        wrong = []
        for requirement in self.requirements():
            name, _, pinned = requirement.partition("==")
            if (found := _installed_version(name)) != pinned:
                wrong.append(f"{name} is {found or 'not installed'}, but must be {pinned}")
        if wrong:
            raise BuildError(
                f"the toolchain does not match CUDA {self.major}: {'; '.join(wrong)}.\n"
                f"Run `pip install --group builder --group {self.group}` (pip 25.1 or newer) in "
                "an environment of its own, or let pip isolate the build."
            )


GENERATIONS = {
    "12": Generation("12", CUDA_12, 525, ""),
    "13": Generation("13", CUDA_13, 580, "+cu13"),
}
DEFAULT = "12"


def generation(major: str) -> Generation:
    if major not in GENERATIONS:
        raise BuildError(f"the CUDA version must be {' or '.join(GENERATIONS)}, not {major!r}")
    return GENERATIONS[major]


def check_dsl_compiler(toolchain: Toolchain) -> None:
    """The DSL takes no setting: it loads the newest installed compiler that the driver can run."""
    from cutlass import CUDA_VERSION as loaded

    found = f"{loaded.major}.{loaded.minor}"
    if found == toolchain.cuda:
        return
    if loaded.major > int(toolchain.cuda.partition(".")[0]):
        way_out = f"Build in an environment without nvidia-cutlass-dsl-libs-cu{loaded.major}."
    else:
        way_out = "This machine's driver is too old for that one: build where there is no driver."
    raise BuildError(
        f"the CuTe DSL loaded its CUDA {found} compiler, but this build is for CUDA "
        f"{toolchain.cuda}. {way_out}"
    )


def _installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
