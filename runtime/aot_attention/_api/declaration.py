"""Makes a public function out of a signature and a planner.

The signature is the one place where a function's parameters are listed. Their annotations carry
the marks of `kinds.py`, from which the call path and the adapters learn all that they need.
"""

from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeAlias, TypeVar, get_args, get_origin

from .._launch.binding import Adjust, Binding, Finish, Spread, binding_of
from .._plan import Call, Operation, Plan
from .kinds import ArrayKind, Fixed, Hint, Integer, Reads, Real, Scratch, Updates, Writes

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_Mark = TypeVar("_Mark")
# Given the inputs' sizes by axis, the options, and a `max` that takes symbolic sizes, it returns
# the sizes of the axes that only a result has.
NewSizes: TypeAlias = Callable[
    [Mapping[str, Any], Mapping[str, Any], Callable[[Any, Any], Any]], Mapping[str, Any]
]


class Declaration(NamedTuple):
    """What the adapters know about a public function."""

    function: Callable[..., Any]
    operation: Operation
    arrays: Mapping[str, ArrayKind]  # It includes the results that are not parameters.
    new_sizes: NewSizes | None

    @property
    def results(self) -> tuple[str, ...]:
        """The new arrays that a call may return."""
        return tuple(name for name, kind in self.arrays.items() if isinstance(kind, Writes))


DECLARATIONS: dict[str, Declaration] = {}  # by the operation's name


def declaration_of(function: Callable[..., Any]) -> Declaration:
    return DECLARATIONS[binding_of(function).operation.name]


def adapter_module(package: str, function: Callable[..., Any]) -> str:
    """Where an adapter exports its version of a function, which is where pickle looks for it."""
    return f"{package}.nsa" if function.__module__.endswith(".nsa") else package


def planned_by(
    plan: Callable[[Call], Plan],
    *,
    name: str | None = None,
    first: str | None = None,
    also_returns: Mapping[str, Writes] | None = None,
    new_sizes: NewSizes | None = None,
    adjust: Adjust | None = None,
    finish: Finish | None = None,
    spread: Spread | None = None,
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Decorates a function that has a signature and a docstring, and no other body.

    `name` is the operation's, if it is not the function's. `first` is the array whose framework
    allocates the results, if it is not the first parameter. `also_returns` gives the results that
    are not parameters. `Binding` explains `adjust`, `finish` and `spread`.
    """

    def declare(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        marks = _read_marks(function)
        operation = _operation(name or function.__name__, marks, first, plan)
        public = Binding(function, operation, adjust, finish, spread).public_function()
        arrays = {n: m for n in operation.arrays for m in marks[n] if isinstance(m, ArrayKind)}
        arrays.update(also_returns or {})
        DECLARATIONS[operation.name] = Declaration(public, operation, arrays, new_sizes)
        return public

    return declare


def _read_marks(function: Callable[..., Any]) -> dict[str, list[Any]]:
    """The marks of each parameter but the stream."""
    marks = {}
    for name, parameter in signature(function).parameters.items():
        if name == "stream":
            continue
        parts = list(_parts(parameter.annotation))
        marks[name] = [p for p in parts if isinstance(p, ArrayKind | Real | Integer | Hint | Fixed)]
        if not marks[name] and (Any in parts or float in parts or parameter.empty in parts):
            raise TypeError(
                f"{function.__name__}'s parameter {name} needs a mark from kinds.py, or else the "
                "type of an option"
            )
    return marks


def _parts(annotation: Any) -> Iterator[Any]:
    """The annotation, and every type and mark inside it."""
    yield annotation
    if get_origin(annotation) is Annotated:
        yield from annotation.__metadata__
        yield from _parts(annotation.__origin__)
    else:
        for member in get_args(annotation):
            yield from _parts(member)


def _operation(
    name: str, marks: Mapping[str, list[Any]], first: str | None, plan: Callable[[Call], Plan]
) -> Operation:
    def marked(*kinds: type[_Mark]) -> dict[str, _Mark]:
        return {n: m for n, found in marks.items() for m in found if isinstance(m, kinds)}

    arrays = marked(Reads, Writes, Updates, Scratch)
    scalars, reals = marked(Real, Integer), marked(Real)
    return Operation(
        name=name,
        arrays=tuple(sorted(arrays, key=lambda array: array != first)),
        written=tuple(marked(Writes, Updates, Scratch)),
        options=tuple(n for n in marks if n not in arrays and n not in scalars),
        scalars=tuple(scalars),
        plan=plan,
        in_place=tuple((n, read) for n, mark in marked(Writes).items() for read in mark.may_be),
        updated=tuple(marked(Updates)),
        positive=tuple(n for n, mark in reals.items() if mark.must_be == "positive"),
        divisors=tuple(n for n, mark in reals.items() if mark.must_be == "nonzero"),
        integers={n: mark.dtype for n, mark in marked(Integer).items()},
        hints=tuple(marked(Hint)),
    )
