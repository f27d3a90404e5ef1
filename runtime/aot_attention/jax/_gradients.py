"""`jax.grad`."""

from typing import Any

import jax

from .._errors import Unsupported
from ._ffi import Arrays, Static
from ._mapping import launch_mappable


def launch_differentiable(static: Static, arrays: Arrays) -> Arrays:
    def refuse(*_: Any) -> Any:
        raise Unsupported(f"{static.operation.name} has no backward pass")

    call = jax.custom_vjp(lambda given: launch_mappable(static, given))
    call.defvjp(refuse, refuse)
    results: Arrays = call(arrays)
    return results
