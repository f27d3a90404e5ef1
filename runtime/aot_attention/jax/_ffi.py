"""One planned call as an XLA custom call. runtime/native/xla/handler.h describes its attribute."""

import math
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import _native
from .._errors import Unsupported
from .._launch import driver
from .._launch.call import encode_for_launch, make_plan
from .._plan import WORKSPACE, ArraySpec, Call, Device, Operation, Plan
from .._planning.core.builder import dense_strides

Arrays = Mapping[str, Any]  # by the operation's names
_TARGET = "aot_attention"


class Static(NamedTuple):
    """All of a call but its arrays."""

    operation: Operation
    options: tuple[tuple[str, Any], ...]
    scalars: tuple[tuple[str, float], ...]
    device: Device

    @property
    def has_dropout(self) -> bool:
        return bool(dict(self.options).get("dropout"))

    def plan(self, arrays: Arrays) -> Plan:
        specs = {
            name: ArraySpec(array.shape, dense_strides(array.shape), array.dtype.name)
            for name, array in arrays.items()
        }
        scalars = frozenset(dict(self.scalars))
        call = Call(self.operation.name, specs, dict(self.options), scalars, self.device)
        return make_plan(self.operation, call)


class Target(NamedTuple):
    name: str
    ordinal: int  # the GPU that calls are planned for


@cache
def target() -> Target:
    try:
        ordinal = jax.local_devices(backend="cuda")[0].local_hardware_id
    except RuntimeError as error:
        raise Unsupported(
            "JAX has no CUDA GPU here. Install a CUDA build of it (pip install 'jax[cuda12]'), and "
            "see `python -m aot_attention info`; aot_attention.reference computes on the CPU."
        ) from error
    for platform in ("CUDA", "cpu"):  # on the CPU, the handler explains its refusal
        jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(), platform=platform)
    return Target(_TARGET, ordinal)


def planned_device() -> Device:
    return driver.device(target().ordinal)


def launch(static: Static, arrays: Arrays) -> dict[str, Any]:
    """The results by name. One that is also among the arrays, such as a cache, aliases it."""
    plan = static.plan(arrays)
    results = {
        name: jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype))
        for name, spec in plan.results.items()
    }
    if plan.workspace_bytes:
        results[WORKSPACE] = jax.ShapeDtypeStruct((plan.workspace_bytes,), jnp.uint8)
    buffers = [*arrays.items(), *results.items()]
    slots = {name: slot for slot, name in enumerate({**arrays, **results, WORKSPACE: None})}
    scalars = dict(static.scalars)
    encoded = [
        struct.pack("<2I", len(buffers), len(scalars)),
        *(struct.pack("<2Q", slots[name], _size(buffer)) for name, buffer in buffers),
        *(_cell(value, name in static.operation.integers) for name, value in scalars.items()),
        encode_for_launch(
            static.operation,
            plan,
            slots,
            {name: i for i, name in enumerate(scalars)},
            static.device,
        ),
    ]
    aliases = {slots[name]: i for i, name in enumerate(results) if name in arrays}
    call = jax.ffi.ffi_call(target().name, list(results.values()), input_output_aliases=aliases)
    return dict(zip(plan.results, call(*arrays.values(), call=b"".join(encoded)), strict=False))


def _cell(scalar: float, is_integer: bool) -> bytes:
    return struct.pack("<Q", int(scalar) % 2**64) if is_integer else struct.pack("<f4x", scalar)


def _size(buffer: Any) -> int:
    return int(math.prod(buffer.shape) * buffer.dtype.itemsize)
