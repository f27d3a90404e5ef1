"""`vmap`: one launch with the mapped axis merged into the batch, or else a loop over it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from .._api.axes import BATCH, GRADIENT, is_broadcast
from ._division import Division, divide
from ._ffi import Arrays, Static
from ._sharding import launch_in_place


def launch_mappable(static: Static, arrays: Arrays) -> Arrays:
    call = jax.custom_batching.custom_vmap(lambda given: launch_in_place(static, given))

    def rule(count: int, is_mapped: list[Mapping[str, bool]], given: Arrays) -> tuple[Arrays, Any]:
        mapped = {name: array for name, array in given.items() if is_mapped[0][name]}
        results = _launch_mapped(static, given, mapped, count)
        return results, dict.fromkeys(results, True)

    call.def_vmap(rule)
    results: Arrays = call(dict(arrays))
    return results


def _launch_mapped(static: Static, arrays: Arrays, mapped: Arrays, count: int) -> Arrays:
    """The mapped arrays have an extra first axis, and so will the results."""
    one = {
        name: jax.ShapeDtypeStruct(array.shape[name in mapped :], array.dtype)
        for name, array in arrays.items()
    }
    division = divide(static, one)
    # Dropout's masks follow the places in the batch.
    if not count or static.has_dropout or not _can_merge(division, mapped):
        looped: Arrays = jax.lax.map(
            lambda step: launch_mappable(static, {**arrays, **step}), dict(mapped)
        )
        return looped

    merged, batch = dict(arrays), division.sizes[BATCH]
    for name, array in arrays.items():
        axes = division.arrays[name]
        is_shared = (
            is_broadcast(static.operation.name, name)
            and batch == 1
            and GRADIENT + name not in division.results
        )
        if name in mapped or (BATCH in axes and not is_shared):
            stack = array if name in mapped else array[None]
            merged[name] = _merge(stack, axes.index(BATCH), count)
    results = launch_mappable(static, merged)
    return {
        name: _unmerge(result, division.results[name].index(BATCH), count)
        for name, result in results.items()
    }


def _can_merge(division: Division, mapped: Arrays) -> bool:
    needed = [*division.results.values(), *(division.arrays[name] for name in mapped)]
    repeats_a_cache = any(
        name.endswith("_cache") and name not in mapped and BATCH in axes
        for name, axes in division.arrays.items()
    )
    return not repeats_a_cache and all(BATCH in axes for axes in needed)


def _merge(stack: Any, axis: int, count: int) -> Any:
    shape = stack.shape[1:]
    stack = jnp.moveaxis(jnp.broadcast_to(stack, (count, *shape)), 0, axis)
    return stack.reshape(*shape[:axis], count * shape[axis], *shape[axis + 1 :])


def _unmerge(array: Any, axis: int, count: int) -> Any:
    shape = array.shape
    split = array.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    return jnp.moveaxis(split, axis, 0)
