"""The extension built from runtime/native. Devices are ordinals and streams are handles."""

from collections.abc import Callable
from typing import Any

from ._arrays.dtypes import Layout
from ._plan import Operation

def run(
    operation: Operation,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
    scalars: tuple[Any, ...],
    stream: Any,
    /,
) -> Any:
    """Runs a call. The tuples line up with the operation's names."""

def make_binding(
    function: Callable[..., Any],
    operation: Operation,
    places: dict[str, int],
    most_positional: int,
    required_bits: int,
    defaults: tuple[Any, ...],
    sources: tuple[int, ...],
    /,
) -> object:
    """`sources` index the parameters behind the arrays, options, scalars and stream of `run`."""

def run_bound(binding: object, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
    """Matches the arguments as the binding's function would, and runs the call."""

def match_arguments(
    binding: object, args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> tuple[Operation, tuple[Any, ...], tuple[Any, ...], tuple[Any, ...], Any]:
    """Matches the arguments likewise, and returns those of `run`."""

def connect(
    describe_operation: Callable[..., Any],
    describe_type: Callable[..., Any],
    check_scalar: Callable[..., float],
    check_hint: Callable[[str, Any], None],
    stream_handle: Callable[[Any], int],
    prepare: Callable[..., Any],
    /,
) -> None:
    """Gives `run` the functions that do its cold work."""

def connect_xla(run_through_xla: Callable[..., Any], /) -> None:
    """Gives `run` the function that receives its arguments when one is a JAX array."""

def replay_template(
    template: bytes, sizes: tuple[int, ...], /
) -> tuple[bytes, tuple[float, ...]] | None:
    """The encoded plan and the outputs for these sizes, unless the template gives up."""

def forget_plans() -> None: ...
def cached_plans() -> int: ...
def driver_version() -> int: ...
def device_count() -> int: ...
def current_device() -> int: ...
def device_facts(device: int, /) -> tuple[str, int, int, int, int, int]:
    """Name, major, minor, multiprocessors, shared bytes a block, and L2 bytes."""

def push_context(device: int, primary: bool, /) -> bool:
    """Enters the caller's context on that GPU, or the primary. True if it was pushed."""

def pop_context() -> None: ...
def is_capturing(device: int, stream: int, /) -> bool: ...
def register_cubin(digest: bytes, name: str, symbol: str, image: bytes, /) -> None: ...
def load_function(digest: bytes, device: int, shared_bytes: int, /) -> None: ...
def xla_handler() -> Any:
    """A capsule for jax.ffi.register_ffi_target."""

def export_array(
    owner: object, layout: Layout, device: int, versioned: bool, read_only: bool = False, /
) -> Any:
    """A DLPack capsule that keeps `owner` alive. Only a versioned one can be read-only."""

def describe_capsule(name: str, capsule: Any, /) -> Layout: ...
def retype_capsule(capsule: Any, dtype: int, /) -> Any:
    """The same capsule, with its dtype changed."""
