"""The call path. `run` is native; these are the functions that it calls on a cache miss."""

import struct
from collections.abc import Mapping
from typing import Any, TypeAlias

from .. import _native
from .._arrays.dtypes import Layout, row_major_strides, unpacked_name
from .._arrays.frameworks import Framework, describe_type
from .._errors import Unsupported
from .._plan import WORKSPACE, ArraySpec, Call, Device, Launch, Operation, Plan
from . import driver
from .arguments import (
    INTEGER_RANGES,
    check_hint,
    check_scalar,
    check_workspace,
    planned_options,
    stream_handle,
    workspace_limit,
)
from .encoding import Pack, encode, encode_pieces
from .templates import Encoded, Sizes, family_of

# `run` takes the operation, its arrays, options and scalars, and the stream.
Arguments: TypeAlias = tuple[Operation, tuple[Any, ...], tuple[Any, ...], tuple[Any, ...], Any]


def array_spec(layout: Layout) -> ArraySpec:
    shape, strides, dtype, address = layout
    return ArraySpec(shape, strides, unpacked_name(dtype), address % 16)


def make_plan(operation: Operation, call: Call) -> Plan:
    plan = operation.plan(call)
    for step in plan.steps:
        if isinstance(step, Launch) and step.kernel.shared_bytes > call.device.shared_bytes:
            raise Unsupported(
                f"{step.kernel.name} needs {step.kernel.shared_bytes} bytes of shared memory, "
                f"and {call.device.name} has {call.device.shared_bytes}. Add a variant with "
                "smaller tiles to the manifest and build again."
            )
    return plan


def encode_for_launch(
    operation: Operation,
    plan: Plan,
    slots: Mapping[str, int],
    scalars: Mapping[str, int],
    device: Device,
) -> bytes:
    """Encodes a plan, and hands its kernels to the launch core."""
    encoded = encode(plan, slots, scalars, operation.integers)
    _register_kernels(plan, device)
    return encoded


def _register_kernels(plan: Plan, device: Device) -> None:
    for step in plan.steps:
        if isinstance(step, Launch) and 0 not in step.grid:
            driver.register_for_launch(step.kernel, device.catalog)


def _describe_operation(operation: Operation) -> tuple[Any, ...]:
    """What Operation::of reads, in runtime/native/python/operation.cpp."""
    slots = {name: slot for slot, name in enumerate(operation.arrays)}

    def aliases(name: str) -> int:
        return sum(1 << slots[read] for written, read in operation.in_place if written == name)

    arrays = tuple(
        (name, name in operation.written, name in operation.scalars, aliases(name))
        for name in operation.arrays
    )
    options = tuple((name, name in operation.hints) for name in operation.options)

    def scalar(name: str) -> tuple[str, int, bool, int, int]:
        is_integer = name in operation.integers
        least, most = INTEGER_RANGES[operation.integers[name]] if is_integer else (0, 0)
        return name, slots.get(name, -1), is_integer, least, min(most, 2**63 - 1)

    return arrays, options, tuple(map(scalar, operation.scalars))


def _prepare(
    operation: Operation,
    layouts: dict[str, Layout],
    options: tuple[Any, ...],
    scalar_bits: int,
    framework: Framework,
    ordinal: int,
    can_allocate: bool,
    family: bytes,
    hits: int,
) -> tuple[tuple[Any, ...], bytes | None]:
    """Plans a signature that no template fits.

    Returns what Prepared reads, in native/python/operation.cpp, and perhaps a new template.
    `family` is the signature less its sizes, or empty if the call has no faithful signature.
    Its templates have served `hits` calls since it last came here.
    """
    sizes, device = sizes_in(layouts), driver.device(ordinal)

    def planner(new_sizes: Sizes, pack: Pack) -> Encoded:
        resized = layouts if new_sizes is sizes else with_sizes(layouts, new_sizes)
        return plan_signature(operation, resized, options, scalar_bits, device, can_allocate, pack)

    planned = planner(sizes, struct.Struct.pack)
    template = family_of(family, sizes).record(planner, sizes, planned, hits) if family else None
    allocations = []
    for slot, name, (shape, strides, dtype, _) in planned.allocations:
        own, on_stream, on_current = framework.allocator(name, dtype, ordinal)
        allocations.append((slot, name, on_stream, on_current, (shape, strides, own)))
    return (b"".join(planned.pieces), tuple(allocations), planned.results), template


def sizes_in(layouts: Mapping[str, Layout]) -> Sizes:
    return tuple([n for shape, strides, _, _ in layouts.values() for n in shape + strides])


def with_sizes(layouts: Mapping[str, Layout], sizes: Sizes) -> dict[str, Layout]:
    resized, start = {}, 0
    for name, (shape, _, dtype, address) in layouts.items():
        middle, end = start + len(shape), start + 2 * len(shape)
        resized[name], start = (sizes[start:middle], sizes[middle:end], dtype, address), end
    return resized


def plan_signature(
    operation: Operation,
    layouts: Mapping[str, Layout],
    options: tuple[Any, ...],
    scalar_bits: int,
    device: Device,
    can_allocate: bool,
    pack: Pack,
) -> Encoded:
    """All the work on a new signature that depends on its sizes."""
    names = operation.arrays
    specs = {name: array_spec(layout) for name, layout in layouts.items()}
    scalars = {name: i for i, name in enumerate(operation.scalars) if scalar_bits >> i & 1}
    named_options = planned_options(operation, options)
    limit = workspace_limit(layouts, can_allocate)
    plan = make_plan(
        operation, Call(operation.name, specs, named_options, frozenset(scalars), device, limit)
    )

    missing = {name: spec for name, spec in plan.results.items() if name not in specs}
    if WORKSPACE in specs:
        check_workspace(specs[WORKSPACE], limit or 0, plan.workspace_bytes)
    elif plan.workspace_bytes:
        missing[WORKSPACE] = ArraySpec((plan.workspace_bytes,), (1,), "uint8")
    # Slots follow the operation's arrays, then the buffers that are not among its parameters.
    names += tuple([name for name in (*missing, WORKSPACE) if name not in names])
    slots = {name: names.index(name) for name in (*specs, *missing, WORKSPACE)}
    pieces = encode_pieces(plan, slots, scalars, operation.integers, pack)
    _register_kernels(plan, device)
    allocations = tuple(
        [(slots[name], name, _with_strides(spec)) for name, spec in missing.items()]
    )
    return Encoded(pieces, allocations, tuple([slots[name] for name in plan.results]))


def _with_strides(spec: ArraySpec) -> ArraySpec:
    """Gives the axes of length 1 a stride. Only the torch adapter plans other orders of axes."""
    if 0 not in spec.strides:
        return spec
    dense = row_major_strides(spec.shape)
    return spec._replace(strides=tuple([own or dense[i] for i, own in enumerate(spec.strides)]))


_native.connect(
    _describe_operation, describe_type, check_scalar, check_hint, stream_handle, _prepare
)
run, run_bound = _native.run, _native.run_bound
