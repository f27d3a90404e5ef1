"""Refuses a plan that would drop one of the call's arguments.

A launch takes only the parameters that its kernel declares, and planners offer more than that. So
an argument could pass every check, reach no kernel, and leave a wrong result. Here each array,
scalar, option and result of the call must be used by some launch. The only exceptions are:

- an empty array, and the workspace, which may be larger than the plan needs;
- an option at the value that asks for nothing;
- every argument of a call that has an empty array and launches nothing;
- those that the planner names, with its reason, through `PlanBuilder.excuse`.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import WORKSPACE, Address, Call, Launch, Plan, Scalar, TensorMap

# The kernel parameters that can carry each option. One that is not listed needs its own name.
_CARRIERS = {
    "causal": ("window_right", "causal", "reach"),
    "window": ("window_left",),
    "window_size": ("window_left",),
    "align": ("bottom_right",),
    "dropout": ("drop_threshold",),
    "pack_gqa": ("tile_heads",),
    "num_splits": ("splits", "most_splits"),
    "return_lse": ("lse",),
    "return_grad_bias": ("dbias_accum",),
    "block_size": ("block_size", "block_shift"),
    "num_blocks": ("slots",),
    "compress_length": ("length", "reach"),
    "compress_stride": ("stride", "key_stride"),
}
# What a kernel does if it has none of those parameters. For other options, that is None or False.
_NEUTRAL = {
    "window": ((None, None), [None, None]),
    "align": ("bottom_right",),
    "dropout": (0,),
    "mask_block": (128,),
}


def check_usage(
    call: Call,
    plan: Plan,
    feeds: Mapping[int, Address],
    consulted: Collection[str],
    excused: Collection[str],
) -> None:
    """`consulted` has the options that the planner looked at.

    `feeds` has the steps that only prepare scratch for later ones, by index, with its address.
    """
    kernels, used = _trace(plan, feeds)
    arrays = {**call.arrays, **plan.results}
    unused = [name for name in arrays.keys() - used if 0 not in arrays[name].shape]
    unused += call.scalars - used
    for name, value in call.options.items():
        if value is None or value is False or _is_carried(name, consulted, kernels):
            continue
        if value not in _NEUTRAL.get(name, ()):
            unused.append(name)
    dropped = [n for n in unused if n != WORKSPACE and (n in plan.results or n not in excused)]
    if dropped and (kernels or all(0 not in spec.shape for spec in arrays.values())):
        names = ", ".join(dict.fromkeys(kernel.name for kernel in reversed(kernels)))
        raise Unsupported(
            f"{call.function} would ignore {' and '.join(sorted(dropped))}: no kernel that serves "
            f"this call ({names}) takes that. Leave it out, or use a function that supports it."
        )


def _trace(plan: Plan, feeds: Mapping[int, Address]) -> tuple[list[Kernel], set[str]]:
    """The kernels that count, last first, and the names of the buffers and scalars they take.

    A step that prepares scratch, such as a padded copy, counts only if a later one takes that.
    """
    kernels: list[Kernel] = []
    taken: list[Address | Scalar] = []
    for index in reversed(range(len(plan.steps))):
        step = plan.steps[index]
        if isinstance(step, Launch) and (index not in feeds or feeds[index] in taken):
            kernels.append(step.kernel)
            for value in filter(None, map(step.arguments.get, _reference_parameters(step.kernel))):
                if type(value) is Address or type(value) is Scalar:
                    taken.append(value)
                elif type(value) is TensorMap:
                    taken.append(value.base)
    return kernels, {each[0] for each in taken}


@lru_cache(maxsize=1024)
def _reference_parameters(kernel: Kernel) -> list[str]:
    """Those that can hold an `Address`, a `TensorMap` or a `Scalar`."""
    kinds = ("address", "tensor_map", "f32")
    return [name for name, kind in kernel.parameters.items() if kind in kinds or name == "seed"]


def _is_carried(option: str, consulted: Collection[str], kernels: Sequence[Kernel]) -> bool:
    if option in consulted:
        for kernel in kernels:
            if not kernel.parameters.keys().isdisjoint(_CARRIERS.get(option, (option,))):
                return True
    return False
