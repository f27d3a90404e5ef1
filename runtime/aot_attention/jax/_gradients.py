"""`jax.grad`."""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from .._api.derivatives import RULES, Request, Toolkit, check_differentiable
from ._ffi import Arrays, Static
from ._mapping import launch_mappable

# A policy that saves this name keeps the output and the LSE, so that attention is not run again.
_CHECKPOINT_NAME = "aot_attention"
_COSTLY = ("attention", "attention_varlen", "selected_attention")
_DETERMINISM = re.compile(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1|\s|$)")


def launch_differentiable(
    static: Static, arrays: Arrays, adapted: Callable[[str], Callable[..., Any]]
) -> Arrays:
    """`adapted` gives the adapter's function of a name, for the backward pass to call."""
    function, options = static.operation.name, dict(static.options)

    def forward(primals: Arrays) -> tuple[Arrays, Any]:
        given = {name: primal.value for name, primal in primals.items()}
        wanted = {
            name: None
            for name, primal in primals.items()
            if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
        }
        check_differentiable(function, wanted)
        with_lse = tuple((name, name == "return_lse" or value) for name, value in static.options)
        results = launch_mappable(static._replace(options=with_lse), given)
        if function in _COSTLY:
            results = {name: checkpoint_name(x, _CHECKPOINT_NAME) for name, x in results.items()}
        returned = {name: results[name] for name in static.plan(given).results}
        return returned, (given, {name: results[name] for name in RULES[function].reads}, wanted)

    def backward(saved: Any, cotangents: Arrays) -> tuple[Arrays]:
        given, results, wanted = saved
        nonzero = {
            name: cotangent
            for name, cotangent in cotangents.items()
            if not isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
        }
        gradients: Arrays = {}
        if nonzero:
            is_deterministic = bool(_DETERMINISM.search(os.environ.get("XLA_FLAGS", "")))
            toolkit = Toolkit(adapted, jnp, jnp.astype, is_deterministic)
            arguments = {**given, **options, **dict(static.scalars)}
            if "offsets" in dict(static.scalars):  # an int, which plans carry as a float
                arguments["offsets"] = int(arguments["offsets"])
            request = Request(arguments, results, {"out": None, "lse": None, **nonzero}, wanted)
            gradients = RULES[function].gradients(toolkit, request)
        return ({name: gradients.get(name) if name in wanted else None for name in given},)

    call = jax.custom_vjp(lambda given: launch_mappable(static, given))
    call.defvjp(forward, backward, symbolic_zeros=True)
    results: Arrays = call(arrays)
    return results
