"""The driver's status codes, and the objects behind its handles."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

from ptx_emulator import TensorMap


class Status(IntEnum):
    """CUresult, without the CUDA_ERROR_ prefix."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


class Refusal(Exception):
    """The real driver would return this status too. The reason goes into its error string."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def require(holds: object, reason: str, status: Status = Status.INVALID_VALUE) -> None:
    if not holds:
        raise Refusal(status, reason)


@dataclass(eq=False)
class Context:
    device: int


@dataclass(eq=False)
class Graph:
    work: list[Callable[[], None]] = field(default_factory=list)


@dataclass(eq=False)
class Stream:
    device: int
    capture: Graph | None = None


@dataclass(eq=False)
class Event:
    device: int


@dataclass(eq=False)
class Kernel:
    """A loaded cubin, which holds one kernel."""

    entry: dict[str, Any]  # from the index
    ptx: Path
    dynamic_shared_bytes: dict[int, int] = field(default_factory=dict)  # as enabled, by device


@dataclass(frozen=True)
class Launch:
    name: str  # the variant
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    shared_bytes: int
    stream: int  # the handle as given
    device: int
    dependent: bool  # programmatic stream serialisation was allowed
    arguments: dict[str, int | float | TensorMap]  # by declared name
