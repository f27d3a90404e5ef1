"""Where every call with a JAX array arrives."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from .._api.declaration import DECLARATIONS, adapter_module
from .._arrays.dtypes import is_number_type
from .._errors import InvalidArgument, Unsupported
from .._launch.arguments import check_scalar, planned_options
from .._launch.binding import binding_of
from .._plan import Operation
from ._ffi import Arrays, Static, planned_device
from ._gradients import launch_differentiable
from ._seeds import words_of
from ._sharding import explicit_mesh, map_over_shards, varying_alike

_Parameters = ParamSpec("_Parameters")


def through_xla(function: Callable[_Parameters, Any]) -> Callable[_Parameters, Any]:
    """The same function, which goes to XLA even if all its arrays are NumPy's."""
    binding = binding_of(function)

    @wraps(function)
    def adapted(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        return binding.finish(run(*binding.match(args, kwargs)), kwargs)

    adapted.__module__ = adapter_module(__package__, function)
    return adapted


def _adapted(name: str) -> Callable[..., Any]:
    return through_xla(DECLARATIONS[name].function)


def run(
    operation: Operation,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
    scalars: tuple[Any, ...],
    stream: Any = None,
) -> Any:
    if stream is not None:
        raise Unsupported("with JAX arrays, XLA chooses the stream: leave out stream=")
    given = {
        name: _array(operation, name, array)
        for name, array in zip(operation.arrays, arrays, strict=True)
        if array is not None and not (name in operation.scalars and is_number_type(type(array)))
    }
    values = dict(zip(operation.scalars, scalars, strict=True))
    if "q_scale" in operation.arrays:
        _move_traced_scale(operation, given, values)
    if (seed := values.pop("seed", None)) is not None:
        given["seed"] = words_of(seed if "seed" in given else check_scalar("seed", seed, operation))
    numbers = tuple(
        (name, _number(operation, name, value))
        for name, value in values.items()
        if value is not None and name not in given
    )
    settings = tuple(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in planned_options(operation, options).items()
    )
    static = Static(operation, settings, numbers, planned_device())
    try:
        hash(static)
    except TypeError:
        raise InvalidArgument(
            f"{', '.join(operation.options)} must be plain Python values, and static under jit"
        ) from None
    results = _compiled(static, given)
    return results[0] if len(results) == 1 else results


def _array(operation: Operation, name: str, array: Any) -> Any:
    if name in operation.written and name not in operation.updated:
        raise Unsupported(f"JAX arrays are immutable, and XLA allocates: leave out {name}=")
    if not isinstance(array, jax.Array | np.ndarray) and "jax" not in type(array).__module__:
        raise InvalidArgument(
            f"beside JAX arrays, {name} must be a JAX or NumPy array, not {type(array).__name__}"
        )
    return array


def _move_traced_scale(
    operation: Operation, arrays: dict[str, Any], scalars: dict[str, Any]
) -> None:
    """`scale` is part of the plan. The kernels read `q_scale` on the GPU, to the same effect."""
    scale, q_scale = scalars["scale"], scalars["q_scale"]
    if not isinstance(scale, jax.core.Tracer):
        return
    if scale.shape or jnp.iscomplexobj(scale):
        raise InvalidArgument(f"scale must be one real number, not {jax.typeof(scale)}")
    if q_scale is not None and "q_scale" not in arrays:
        q_scale = check_scalar("q_scale", q_scale, operation)
    factor = _without_gradient(scale.astype(jnp.float32))
    arrays["q_scale"] = factor if q_scale is None else factor * q_scale
    scalars["scale"] = 1.0


def _refuse_gradient(*_: Any) -> Any:
    raise Unsupported(
        "scale has no gradient. To learn it, multiply the queries by it and pass scale=1.0."
    )


_without_gradient = jax.custom_jvp(lambda scale: scale)
_without_gradient.defjvp(_refuse_gradient)


def _number(operation: Operation, name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise InvalidArgument(f"{name} is part of the plan and cannot be traced: make it static")
    if isinstance(value, jax.Array) and not value.ndim:
        value = value.item()
    return check_scalar(name, value, operation)


@partial(jax.jit, static_argnums=0)
def _compiled(static: Static, arrays: Arrays) -> tuple[Any, ...]:
    order = static.plan(arrays).results  # JAX sorts the keys of a dict

    def call(given: Arrays) -> Arrays:
        return launch_differentiable(static, varying_alike(given, given), _adapted)

    mesh = explicit_mesh(arrays)
    results = call(arrays) if mesh is None else map_over_shards(call, static, arrays, mesh)
    return tuple(results[name] for name in order)
