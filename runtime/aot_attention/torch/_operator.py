"""A public function as a custom operator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .._axes import shape_of
from .._errors import InvalidArgument, Unsupported
from .._plan import Operation
from ._schema import Schema

_DESTINATIONS = ("out", "lse")
_EAGER_ONLY = ("workspace", "stream")
OPERATORS: dict[str, "Operator"] = {}  # by function


class Operator:
    """It returns a tensor for each of `results`, an empty one for an LSE that is not wanted.

    With no results, it writes its arguments instead.
    """

    def __init__(
        self, function: Callable[..., Any], operation: Operation, results: tuple[str, ...]
    ) -> None:
        self.function, self.name, self.results = function, operation.name, results
        self.arrays = operation.arrays
        self.mutated = () if results else operation.written
        omitted = [n for n in (*operation.written, "stream") if n not in self.mutated]
        self.schema = Schema(function, operation, omitted)
        self.destinations = tuple(name for name in _DESTINATIONS if name in omitted)
        self.definition = torch.library.custom_op(
            f"aot_attention::{self.name}",
            lambda *flat: self._run(flat),
            mutates_args=self.mutated,
            schema=self.schema.text(len(results)),
        )
        self.definition.register_fake(lambda *flat: self._fake(flat))
        self.op = getattr(torch.ops.aot_attention, self.name).default
        OPERATORS[self.name] = self

    def flatten(self, arguments: Mapping[str, Any]) -> list[Any]:
        return self.schema.flatten(arguments)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """As the function itself. torch.compile traces this."""
        arguments = self.schema.bind(args, kwargs)
        if not isinstance(arguments[self.arrays[0]], torch.Tensor):
            return self.function(*args, **kwargs)
        needs_gradient = self._check(arguments)
        returns_lse = arguments.get("return_lse", True)
        if "return_lse" in arguments and (needs_gradient or arguments["lse"] is not None):
            arguments["return_lse"] = True
        outputs = self.op(*self.flatten(arguments))
        if self.mutated:
            return tuple([arguments[name] for name in self.mutated])
        results = list(outputs) if len(self.results) > 1 else [outputs]
        for i, name in enumerate(self.results):
            if name in self.destinations and arguments[name] is not None:
                results[i] = _copy_into(name, arguments[name], results[i])
        return tuple(results) if returns_lse and len(results) > 1 else results[0]

    def _check(self, arguments: Mapping[str, Any]) -> bool:
        """Returns whether a gradient may be asked for."""
        for name in _EAGER_ONLY:
            if arguments.get(name) is not None:
                raise Unsupported(
                    f"{name}= is for eager calls without gradients. Leave it out when the call is "
                    "compiled, traced or differentiated."
                )
        needs_gradient = False
        for name in self.arrays:
            tensor = arguments[name]
            if (
                tensor is None
                or (f"{name}_number" in self.schema.slots
                and not isinstance(tensor, torch.Tensor))
            ):
                continue
            if not isinstance(tensor, torch.Tensor):
                raise InvalidArgument(
                    f"{name} must be a tensor in a call that is compiled, traced or differentiated"
                )
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor)[1] is not None:
                raise Unsupported(f"{name} has a tangent, and there is no forward-mode derivative")
            if tensor.requires_grad and torch.is_grad_enabled():
                if self.mutated:
                    raise Unsupported(
                        f"{name} requires grad, and {self.name} has no backward pass. "
                        f"Call it under torch.no_grad(), or pass {name}.detach()."
                    )
                needs_gradient = True
        return needs_gradient

    def _run(self, flat: Sequence[Any]) -> Any:
        with torch.no_grad():
            results = self.function(**self.schema.unflatten(flat))
        if self.mutated:
            return None
        if len(self.results) > 1 and not isinstance(results, tuple):
            return results, results.new_empty(0, dtype=torch.float32)
        return results

    def _fake(self, flat: Sequence[Any]) -> Any:
        arguments = self.schema.unflatten(flat)
        first, shapes = flat[0], shapes_in(arguments, self.arrays)
        results = []
        for name in self.results:
            is_wanted = name != "lse" or arguments.get("return_lse", True)
            shape = shape_of(name, self.name, shapes) if is_wanted else (0,)
            dtype = torch.bfloat16 if first.dtype == torch.float8_e4m3fn else first.dtype
            results.append(first.new_empty(shape, dtype=torch.float32 if name == "lse" else dtype))
        return tuple(results) if len(results) > 1 else results[0] if results else None


def shapes_in(arguments: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    given = ((name, arguments.get(name)) for name in names)
    return {name: value.shape for name, value in given if isinstance(value, torch.Tensor)}


def _copy_into(name: str, destination: Any, result: Any) -> Any:
    if destination.shape != result.shape or destination.dtype != result.dtype:
        raise InvalidArgument(
            f"in a call that is compiled, traced or differentiated, {name} must be {result.dtype} "
            f"with shape {result.shape}, but is {destination.dtype} with shape {destination.shape}"
        )
    return destination.copy_(result)
