"""What a planner is given and what it returns. All of it is plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ._catalog import Catalog, Kernel

WORKSPACE = "workspace"
WORKSPACE_ALIGNMENT = 16  # of its first byte
ITEM_BYTES = {
    "bool": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
}


class ArraySpec(NamedTuple):
    """All that a plan may depend on in an array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 for an axis of length 1
    dtype: str  # NumPy's name, or ml_dtypes's
    misalignment: int = 0  # the address modulo 16


class Device(NamedTuple):
    """All that a plan may depend on in a GPU."""

    name: str
    arch: str  # which kernels it runs: sm_80 or sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    l2_bytes: int
    catalog: Catalog


class Call(NamedTuple):
    """The signature of a call. Arrays and scalars that were None are absent."""

    function: str
    arrays: Mapping[str, ArraySpec]
    options: Mapping[str, Any]
    scalars: frozenset[str]
    device: Device
    # The bytes of the caller's workspace, 0 if none can be allocated, and otherwise None.
    workspace_limit: int | None = None


class Address(NamedTuple):
    """A place in an array of the call, in a result, or in the workspace."""

    buffer: str
    offset: int = 0  # in bytes from the element at index 0; may be negative


class TensorMap(NamedTuple):
    """A tiled TMA descriptor that reads zeros out of bounds. Axes run innermost first."""

    base: Address
    element_bytes: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, without the innermost
    box: tuple[int, ...]
    swizzle: int  # its span in bytes, or 0
    extent: int = 0  # bytes from the base to the array's end, if dims and strides overstate them


class Scalar(NamedTuple):
    """A real or integer argument of the call, filled in at each launch."""

    name: str


Argument: TypeAlias = int | float | Address | TensorMap | Scalar  # a null address is 0


class Load(NamedTuple):
    """A launch's work on its busiest multiprocessor. A variant's `costs` turn it into a time."""

    launch: float  # 1, or 0 for work that is only a share of a call
    tile: float
    step: float  # turns of the main loop, over all its tiles

    def nanoseconds(self, costs: Mapping[str, float]) -> float:
        return self.launch * costs["launch"] + self.tile * costs["tile"] + self.step * costs["step"]


class Trial(NamedTuple):
    """What the tuner learns about the launch of a preferred variant."""

    load: Load
    deciding: Load | None  # what the planner compares candidates by; None takes the first


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    arguments: Mapping[str, Argument]  # holds every parameter that the kernel declares
    cluster: int = 1  # blocks along x
    trial: Trial | None = None


class Clear(NamedTuple):
    """Sets bytes to zero."""

    start: Address
    size: int


class Plan(NamedTuple):
    steps: tuple[Launch | Clear, ...]
    # What the call returns, in order. One that is not among the call's arrays is allocated, dense.
    results: Mapping[str, ArraySpec]
    workspace_bytes: int


@dataclass(frozen=True, eq=False)
class Operation:
    """A public function, as the call path and the adapters see it.

    `_api/declaration.py` reads it from the function's signature, so the names are the function's
    own parameters. `arrays` starts with the one whose framework allocates the results. A name in
    both `arrays` and `scalars` may be given as either.
    """

    name: str
    arrays: tuple[str, ...]
    written: tuple[str, ...]  # those of `arrays` that the call writes
    options: tuple[str, ...]
    scalars: tuple[str, ...]
    plan: Callable[[Call], Plan]
    # Pairs (written, read) that may be the very same elements. Any other overlap is refused.
    in_place: tuple[tuple[str, str], ...] = ()
    updated: tuple[str, ...] = ()  # those of `written` whose other contents are kept
    positive: tuple[str, ...] = ()  # scalars that must be above zero
    divisors: tuple[str, ...] = ()  # scalars that must not be zero
    # The scalars that are integers, each with its dtype's name. The others are float32.
    integers: Mapping[str, str] = field(default_factory=dict)
    hints: tuple[str, ...] = ()  # those of `options` that are checked, and then left out of a Call
