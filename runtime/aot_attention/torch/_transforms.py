"""The operators under torch.func: a batching rule, and an autograd function that `grad` accepts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._api.axes import BATCH, GRADIENT, Axes, axes_of, is_broadcast
from ._operator import Operator, has_result


def register_transforms(
    operator: Operator, save: Callable[..., None], backward: Callable[..., Any]
) -> None:
    """torch.func refuses the autograd function that torch makes for a custom operator."""
    methods = {"forward": lambda *flat: operator.op(*flat), "setup_context": save}
    members = {name: staticmethod(f) for name, f in {**methods, "backward": backward}.items()}
    function: Any = type(
        operator.name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True}
    )
    operator.transformable = function.apply
    if hasattr(operator.definition, "register_vmap"):  # Before 2.5, torch loops by itself.
        operator.definition.register_vmap(
            lambda info, places, *flat: _map(operator, info.batch_size, places, flat)
        )


def _map(operator: Operator, count: int, places: Any, flat: tuple[Any, ...]) -> tuple[Any, Any]:
    """One launch with the mapped axis merged into the batch, or else a loop over it."""
    slots = dict(zip(operator.schema.slots, flat, strict=False))  # less trailing defaults
    mapped = {
        name: slots[name].movedim(place, 0)
        for name, place in zip(slots, places, strict=True)
        if place is not None
    }
    shapes = {
        name: mapped[name].shape[1:] if name in mapped else value.shape
        for name, value in slots.items()
        if isinstance(value, torch.Tensor)
    }
    axes, arguments = axes_of(operator.name, shapes), operator.schema.unflatten(flat)
    present = [name for name in operator.results if has_result(name, arguments)]
    batch = _merged_batch(operator.name, axes, shapes, mapped, present)
    if batch is None or arguments.get("dropout"):  # Its masks follow the places in the batch.
        steps = ({name: stack[step] for name, stack in mapped.items()} for step in range(count))
        looped = [operator.listed(operator.op(*(slots | step).values())) for step in steps]
        results = [torch.stack(parts) for parts in zip(*looped, strict=True)]
        result_places: list[int | None] = [0] * len(results)
    else:
        for name, shape in shapes.items():
            if BATCH not in axes[name]:
                continue
            axis = axes[name].index(BATCH)
            is_shared = is_broadcast(operator.name, name) and shape[axis] == 1
            if name in mapped or not is_shared or GRADIENT + name in present:
                sizes = (count, *shape[:axis], batch if is_shared else -1, *shape[axis + 1 :])
                stack = mapped.get(name, slots[name][None]).expand(sizes)
                slots[name] = stack.movedim(0, axis).flatten(axis, axis + 1)
        result_places = [axes[n].index(BATCH) if n in present else None for n in operator.results]
        merged = operator.listed(operator.op(*slots.values()))
        results = [
            result if axis is None else result.unflatten(axis, (count, batch))
            for result, axis in zip(merged, result_places, strict=True)
        ]
    return (tuple(results), tuple(result_places)) if results[1:] else (results[0], result_places[0])


def _merged_batch(
    function: str,
    axes: Mapping[str, Axes],
    shapes: Mapping[str, Any],
    mapped: Mapping[str, Any],
    results: list[str],
) -> Any:
    """The size of one step's batch, or None if the steps cannot be merged."""
    if not all(BATCH in axes[name] for name in (*results, *mapped)):
        return None
    sizes = {n: shape[axes[n].index(BATCH)] for n, shape in shapes.items() if BATCH in axes[n]}
    batch = next(size for name, size in sizes.items() if not is_broadcast(function, name))
    repeats_a_cache = any(name.endswith("_cache") and name not in mapped for name in sizes)
    sums_a_gradient = any(GRADIENT + n in results and size != batch for n, size in sizes.items())
    return None if repeats_a_cache or sums_a_gradient else batch
