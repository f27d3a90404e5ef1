"""A public function as a custom operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .._api.axes import GRADIENT, describe_result
from .._api.declaration import Declaration
from .._api.gradients import Gradients
from .._errors import InvalidArgument, Unsupported
from ._schema import Schema

OPERATORS: dict[str, "Operator"] = {}  # by the operation's name
_EAGER_ONLY = ("workspace", "stream")
_TRACED = "a call that is compiled, traced or differentiated"


class Operator:
    """It returns a tensor for each of `results`, and an empty one for each that the call lacks.

    With no results, it writes its arguments instead.
    """

    def __init__(self, declaration: Declaration) -> None:
        function, operation = declaration.function, declaration.operation
        # Exported programs rely on the bias's gradient being the operator's last result.
        results = tuple(sorted(declaration.results, key=lambda name: name == GRADIENT + "bias"))
        self.function, self.name, self.results = function, operation.name, results
        self.arrays = operation.arrays
        self.mutated = operation.updated
        self.destinations = tuple(name for name in results if name in operation.written)
        self.is_backward = GRADIENT + "q" in results
        self.has_backward_kernel = self.name in ("attention", "attention_varlen")
        omitted = [name for name in (*operation.written, "stream") if name not in self.mutated]
        self.schema = Schema(function, operation, omitted, self.has_backward_kernel)
        self.definition = torch.library.custom_op(
            f"aot_attention::{self.name}",
            lambda *flat: self._run(flat),
            mutates_args=self.mutated,
            schema=self.schema.text(len(results)),
        )
        self.definition.register_fake(lambda *flat: self._fake(flat))
        self.op = getattr(torch.ops.aot_attention, self.name).default
        self.transformable = self.op  # what is called under torch.func
        OPERATORS[self.name] = self

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], deterministic: bool = False
    ) -> Any:
        """As the function itself. torch.compile traces this."""
        arguments = self.schema.bind(args, kwargs)
        if not isinstance(arguments[self.schema.positional[0]], torch.Tensor):
            return self.function(*args, **kwargs)
        needs_gradient = self._check(arguments)
        returned = [name for name in self.results if has_result(name, arguments)]
        op = self.op
        if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
            op = self.transformable
            needs_gradient = torch.is_grad_enabled()  # A mapped tensor does not tell.
        if "return_lse" in arguments and (needs_gradient or arguments["lse"] is not None):
            arguments["return_lse"] = True
        outputs = self.listed(op(*self.schema.flatten(arguments, deterministic)))
        if self.mutated:
            return tuple([arguments[name] for name in self.mutated if arguments[name] is not None])
        results = {name: outputs[i] for i, name in enumerate(self.results)}
        for name in self.destinations:
            if arguments[name] is not None:
                results[name] = _copy_into(name, arguments[name], results[name])
        if self.is_backward:
            return Gradients(**{name[len(GRADIENT) :]: results[name] for name in returned})
        return tuple([results[name] for name in returned]) if returned[1:] else results["out"]

    def listed(self, outputs: Any) -> Any:
        return [outputs] if len(self.results) == 1 else outputs

    def _check(self, arguments: Mapping[str, Any]) -> bool:
        """Returns whether a gradient may be asked for."""
        for name in _EAGER_ONLY:
            if arguments.get(name) is not None:
                raise Unsupported(f"{name}= is for eager calls: leave it out of {_TRACED}")
        needs_gradient = False
        for name in self.arrays:
            tensor = arguments[name]
            if not isinstance(tensor, torch.Tensor):
                if tensor is None or f"{name}_number" in self.schema.slots:
                    continue
                raise InvalidArgument(f"{name} must be a tensor in {_TRACED}")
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
            returned = self.function(**self.schema.unflatten(flat))
        if len(self.results) < 2:
            return returned if self.results else None
        if self.is_backward:
            results = [getattr(returned, name.removeprefix(GRADIENT)) for name in self.results]
        else:
            results = list(returned) if isinstance(returned, tuple) else [returned, None]
        return tuple(_absent(flat[0]) if result is None else result for result in results)

    def _fake(self, flat: Sequence[Any]) -> Any:
        arguments = self.schema.unflatten(flat)
        given = ((name, arguments.get(name)) for name in self.arrays)
        tensors = {name: value for name, value in given if isinstance(value, torch.Tensor)}

        def result(name: str) -> Any:
            if not has_result(name, arguments):
                return _absent(flat[0])
            shape, dtype = describe_result(name, self.name, tensors, arguments, torch.sym_max)
            return flat[0].new_empty(shape, dtype=getattr(torch, dtype))

        results = tuple(map(result, self.results))
        return results if len(results) > 1 else results[0] if results else None


def has_result(name: str, arguments: Mapping[str, Any]) -> bool:
    if name == "lse":
        return bool(arguments.get("return_lse", True))
    if name == GRADIENT + "bias":
        bias = arguments["bias"]
        return bias is not None and bias.dtype != torch.bool and arguments["return_grad_bias"]
    return name != GRADIENT + "sinks" or arguments["sinks"] is not None


def _absent(beside: torch.Tensor) -> torch.Tensor:
    return beside.new_empty(0, dtype=torch.float32)


def _copy_into(name: str, destination: Any, result: Any) -> Any:
    if destination.shape != result.shape or destination.dtype != result.dtype:
        raise InvalidArgument(
            f"{name} must be {result.dtype} with shape {result.shape} in {_TRACED}, "
            f"but is {destination.dtype} with shape {destination.shape}"
        )
    return destination.copy_(result)
