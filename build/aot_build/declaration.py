"""What a kernel module tells the build.

A kernel module defines `Config`, a frozen dataclass that the manifest fills in, and
`declare(config) -> Declaration`. The build writes the entry point from the declared parameters
and hands them to the kernel as one record:

- CuTe DSL: the module's `run(config, parameters)`, a `cute.jit` function.
- CuTe C++: `__device__ void run(Parameters const&)` in the file named by `Declaration.cpp`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

ParameterType: TypeAlias = Literal["tensor_map", "address", "i64", "i32", "f32"]
PARAMETER_BYTES: dict[ParameterType, int] = {
    "tensor_map": 128,
    "address": 8,
    "i64": 8,
    "i32": 4,
    "f32": 4,
}


@dataclass(frozen=True)
class Declaration:
    """One variant's interface. The build holds the cubin to it and copies it into the index."""

    parameters: Mapping[str, ParameterType]  # the entry point takes the tensor maps first
    threads: int
    shared_bytes: int = 0  # dynamic
    min_blocks: int = 1  # on one multiprocessor, which caps the registers
    # Runs griddepcontrol.wait before it touches global memory, so it may be launched early.
    waits_for_predecessor: bool = False
    facts: Mapping[str, int] = field(default_factory=dict)  # derived sizes that a planner needs
    cpp: str | None = None  # a file beside the module
    constants: Mapping[str, int | bool | str] = field(default_factory=dict)  # C++; str is a type


class Traced:
    """A record of DSL values that crosses run-time loops and branches unchanged.

    Its fields are never rebound. State that changes lives in register tensors.
    """

    def __extract_mlir_values__(self) -> list[Any]:
        return []

    def __new_from_mlir_values__(self, values: list[Any]) -> "Traced":
        return self


class Parameters(Traced):
    """A DSL kernel's parameters by their declared names. An address is an Int64."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the kernel reads the parameter {name!r}, which it does not declare")
