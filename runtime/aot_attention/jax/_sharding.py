"""Runs a call on each device's own shard of the batch and heads, in each of JAX's three modes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from .._api.axes import HEADS
from .._errors import Unsupported
from ._division import Division, divide
from ._ffi import Arrays, Static, launch
from ._seeds import shard_seed

Placement: TypeAlias = dict[str, tuple[str, ...]]  # the mesh axes that divide BATCH and HEADS


def launch_in_place(static: Static, arrays: Arrays) -> Arrays:
    """For automatic axes, whose shardings only the compiler knows, and inside `shard_map`."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        return varying_alike(launch(static, arrays), arrays)
    if jax.device_count() == 1:
        return launch(static, arrays)
    division = divide(static, arrays)

    def whole(*given: Any) -> tuple[Any, ...]:
        return tuple(launch(static, dict(zip(division.arrays, given, strict=True))).values())

    def partition(mesh: Any, operands: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        shardings = dict(zip(division.arrays, (o.sharding for o in operands), strict=True))
        if mesh.empty:
            raise Unsupported(
                "the arrays' shardings name no mesh: make the call under jax.set_mesh"
            )
        placement = _place(division, shardings, mesh)

        def shard(*given: Any) -> tuple[Any, ...]:
            local = dict(zip(division.arrays, given, strict=True))
            local = _with_shard_seed(static, local, placement)
            results = zip(whole(*local.values()), division.results.values(), strict=True)
            return tuple(_sum_parts(result, axes, placement) for result, axes in results)

        def named(labels: Mapping[str, Any]) -> tuple[Any, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in _specs(labels, placement).values())

        return mesh, shard, named(division.results), named(division.arrays)

    call = custom_partitioning(whole)
    rule, factors = _sharding_rule(division)
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *problem: partition(*problem)[2],
        sharding_rule=rule,
        **factors,
    )
    return dict(zip(division.results, call(*arrays.values()), strict=True))


def explicit_mesh(arrays: Arrays) -> Any:
    """The mesh whose axes show in the arrays' types, if there is one."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def map_over_shards(
    call: Callable[[Arrays], Arrays], static: Static, arrays: Arrays, mesh: Any
) -> Arrays:
    """For explicit axes."""
    division = divide(static, arrays)
    shardings = {name: jax.typeof(array).sharding for name, array in arrays.items()}
    placement = _place(division, shardings, mesh)
    specs = _specs(division.arrays, placement)
    placed = {
        name: jax.sharding.reshard(array, NamedSharding(mesh, specs[name]))
        for name, array in arrays.items()
    }
    results: Arrays = jax.shard_map(
        lambda local: call(_with_shard_seed(static, local, placement)),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=_specs(division.results, placement),
        axis_names=frozenset(mesh.explicit_axes),
    )(placed)
    return results


def varying_alike(arrays: Arrays, others: Arrays) -> dict[str, Any]:
    """Inside `shard_map`, marks the arrays as differing between devices where any other does."""
    axes = frozenset().union(*map(_varying_axes, others.values()))

    def marked(array: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(array), key=str))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return {name: marked(array) for name, array in arrays.items()}


def _with_shard_seed(static: Static, local: Arrays, placement: Placement) -> dict[str, Any]:
    arrays = dict(local)
    for label, axes in placement.items():
        if axes and static.has_dropout:
            size = local["q"].shape[-2 if label == HEADS else 0]
            arrays["seed"] = shard_seed(arrays["seed"], label, axes, size)
    return arrays


def _varying_axes(array: Any) -> frozenset[Any]:
    kind = jax.typeof(array)
    manual = getattr(kind, "manual_axis_type", None)  # the name since JAX 0.10
    return frozenset(kind.vma if manual is None else manual.varying)


def _place(division: Division, shardings: Mapping[str, Any], mesh: Any) -> Placement:
    """The first array that is sharded along an axis decides, as far as the axis divides evenly."""
    placement: Placement = {}
    for name, labels in division.arrays.items():
        for label, entry in zip(labels, shardings[name].spec, strict=False):
            if label is None or label in placement or not entry:
                continue
            taken = {axis for axes in placement.values() for axis in axes}
            axes = [a for a in (entry if isinstance(entry, tuple) else (entry,)) if a not in taken]
            while division.sizes[label] % math.prod(mesh.shape[axis] for axis in axes):
                axes.pop()
            placement[label] = tuple(axes)
    return placement


def _specs(labels: Mapping[str, Any], placement: Placement) -> dict[str, Any]:
    return {
        name: PartitionSpec(*(placement.get(label) or None for label in axes))
        for name, axes in labels.items()
    }


def _sum_parts(result: Any, labels: tuple[str | None, ...], placement: Placement) -> Any:
    """A result that lacks a divided axis is the gradient of an array that every part shares."""
    axes = [axis for label, axes in placement.items() if label not in labels for axis in axes]
    return jax.lax.psum(result, tuple(axes)) if axes else result


def _sharding_rule(division: Division) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation. An axis that stays whole is a factor of its own."""
    factors: dict[str, Any] = {}
    whole: list[str] = []

    def factor(label: str | None, size: int) -> str:
        if label is None or division.sizes[label] == 1:
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        if size == division.sizes[label]:
            return label
        factors["group"] = size // division.sizes[label]
        return f"({label} group)"

    def side(labels: Mapping[str, Any]) -> str:
        return ", ".join(
            " ".join(map(factor, axes, division.shapes[name])) for name, axes in labels.items()
        )

    rule = f"{side(division.arrays)} -> {side(division.results)}"
    return rule, {**factors, "need_replication_factors": tuple(whole)}
