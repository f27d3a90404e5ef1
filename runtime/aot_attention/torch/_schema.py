"""A function's parameters as an operator's, which may have neither unions nor tuples."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin, get_type_hints

import torch

from .._errors import InvalidArgument
from .._plan import Operation

_ONE, _EITHER, _PAIR = range(3)  # a tensor or a number takes two slots, and so does a window
_NUMBER_TYPES = {bool: "bool", int: "SymInt", float: "float"}
DETERMINISTIC = "deterministic_backward"  # It is the operator's own, and not the function's.
# Programs that were exported earlier lack these, so they come last, in this order, with defaults.
_ADDED = ("sm_margin", "chunk", "key_ranges", "block_mask", "mask_block", "dropout", "seed")
# None may be written: torch 2.11 fails on a mutated argument that is left at its default.
_ADDED_TO = {"mla_decode": ("cu_seqlens_q", "sinks", "latent_scale", "rope_scale")}


class Schema:
    """torch.compile traces `bind` and `flatten`, so they are plain Python."""

    def __init__(
        self,
        function: Callable[..., Any],
        operation: Operation,
        omitted: Sequence[str],
        has_backward_kernel: bool,
    ) -> None:
        parameters = inspect.signature(function).parameters
        self.function = operation.name
        self.names = tuple(parameters)
        self._added = (*_ADDED, *_ADDED_TO.get(operation.name, ()))
        self.positional = tuple(n for n, p in parameters.items() if p.kind != p.KEYWORD_ONLY)
        self.defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        self.kinds: list[tuple[str, int]] = []
        self.slots: dict[str, str] = {}  # name to type
        types = get_type_hints(function)  # These are the annotations without their marks.
        for name in parameters:
            if name not in omitted and name not in self._added:
                self.kinds.append((name, self._declare(name, types[name], operation)))
        if has_backward_kernel:
            self.slots[DETERMINISTIC] = "bool"
            self.kinds.append((DETERMINISTIC, _ONE))
        for name in self._added:
            if name in parameters:
                self.kinds.append((name, self._declare(name, types[name], operation)))

    def _declare(self, name: str, annotation: Any, operation: Operation) -> int:
        members = get_args(annotation) or (annotation,)
        number = next((text for kind, text in _NUMBER_TYPES.items() if kind in members), None)
        if name in operation.written:
            self.slots[name] = f"Tensor({name}!)" + "?" * (name in self.defaults)
        elif name in operation.arrays:
            self.slots[name] = "Tensor?" if self.slots else "Tensor"
            if number:
                self.slots[f"{name}_number"] = f"{number}?"
                return _EITHER
        elif get_origin(annotation) is tuple:
            self.slots |= {f"{name}_left": "SymInt?", f"{name}_right": "SymInt?"}
            return _PAIR
        else:
            self.slots[name] = "str" if get_origin(annotation) is Literal else f"{number}?"
        return _ONE

    def text(self, results: int) -> str:
        parameters = ", ".join(
            f"{kind} {name}={self.defaults.get(name)}"
            if name.removesuffix("_number") in self._added
            else f"{kind} {name}"
            for name, kind in self.slots.items()
        )
        return f"({parameters}) -> ({', '.join(['Tensor'] * results)})"

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: args[i] for i, name in enumerate(self.positional[: len(args)])}
        if len(given) < len(args):
            raise TypeError(f"{self.function}() takes {len(given)} positional arguments at most")
        for name in kwargs:
            if name in given or name not in self.names:
                raise TypeError(f"{self.function}() got an unknown or repeated argument {name}")
        arguments = {**self.defaults, **given, **kwargs}
        for name in self.names:
            if name not in arguments:
                raise TypeError(f"{self.function}() lacks the argument {name}")
        return arguments

    def flatten(self, arguments: Mapping[str, Any], deterministic: bool = False) -> list[Any]:
        flat: list[Any] = []
        for name, kind in self.kinds:
            value = deterministic if name == DETERMINISTIC else arguments[name]
            if name == "seed" and type(value) is int:
                value = _signed(value)
            if kind == _ONE:
                flat.append(value)
            elif kind == _EITHER:
                flat += [value, None] if isinstance(value, torch.Tensor) else [None, value]
            elif isinstance(value, (tuple, list)) and len(value) == 2:
                flat += [value[0], value[1]]
            else:
                raise InvalidArgument(f"{name} must be a pair (left, right), not {value!r}")
        return flat

    def unflatten(self, flat: Sequence[Any]) -> dict[str, Any]:
        """The dispatcher leaves out trailing values that equal their defaults."""
        arguments, values = {}, iter(flat)
        for name, kind in self.kinds:
            value = next(values, self.defaults.get(name))
            if kind != _ONE:
                second = next(values, None)
                value = (value, second) if kind == _PAIR else second if value is None else value
            if name == "seed" and type(value) is int:
                value %= 2**64
            if name != DETERMINISTIC:
                arguments[name] = value
        return arguments


def _signed(seed: int) -> int:
    """An operator's integers have a sign."""
    if not 0 <= seed < 2**64:
        raise InvalidArgument(f"seed must fit in uint64, but is {seed}")
    return seed - 2**64 if seed >= 2**63 else seed
