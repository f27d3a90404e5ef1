"""Plans a call whose sizes are new, from a recording of the planner's work on other sizes.

A family is the calls whose signatures differ only in shapes and strides. Once it has had several
plans, the planner and the encoder are traced with the sizes that have changed so far. That gives a
template: a few hundred operations on those sizes, which end in the encoded plan. A template checks
every decision that the planner took, so it gives the planner's own result or none. The extension
keeps and replays the templates, in runtime/native/python/families.cpp.
"""

import re
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from .._plan import ArraySpec
from .encoding import Pack
from .tracing import Field, Trace, Traced

Sizes: TypeAlias = tuple[int, ...]  # the shape and then the strides of each array

_MOST_FAMILIES = 256
# A family earns the right to a trace, which takes about as long as ten plans. Its first comes with
# its eighth plan. If its templates never fit, it then has one for every forty.
_TRACE_COST, _HIT_CREDIT, _MISS_CREDIT, _FIRST_CREDIT, _MOST_CREDIT = 40, 4, 1, 32, 640


class Encoded(NamedTuple):
    """A plan as the call path needs it."""

    pieces: Sequence[Any]  # what `pack` returned; joined, they are the encoding
    allocations: tuple[tuple[int, str, ArraySpec], ...]  # each buffer's slot, name and layout
    results: tuple[int, ...]  # slots


Planner: TypeAlias = Callable[[Sizes, Pack], Encoded]


def as_replayed(planned: Encoded) -> tuple[bytes, Sizes]:
    """What a template must give for the same sizes."""
    return b"".join(planned.pieces), _allocated_sizes(planned)


def _allocated_sizes(planned: Encoded) -> Sizes:
    return tuple([n for _, _, spec in planned.allocations for n in (*spec.shape, *spec.strides)])


class Family:
    """Threads may share it: at worst, two trace the same template."""

    def __init__(self, sizes: Sizes) -> None:
        self._first = sizes
        self._varying: frozenset[int] = frozenset()
        self._credit = _FIRST_CREDIT

    def record(self, planner: Planner, sizes: Sizes, planned: Encoded, hits: int) -> bytes | None:
        """A template for a call that had to be planned, if the family has earned one."""
        self._varying |= {i for i, size in enumerate(sizes) if size != self._first[i]}
        self._credit = min(self._credit + hits * _HIT_CREDIT + _MISS_CREDIT, _MOST_CREDIT)
        if self._credit < _TRACE_COST or not self._varying:
            return None
        self._credit -= _TRACE_COST
        try:
            template = trace_planner(planner, sizes, self._varying)
        except (TypeError, AttributeError, OverflowError, struct.error):  # It cannot be recorded.
            return None
        return (
            template if _native.replay_template(template, sizes) == as_replayed(planned) else None
        )


_families: dict[bytes, Family] = {}


def family_of(key: bytes, sizes: Sizes) -> Family:
    family = _families.get(key)
    if family is None:
        if len(_families) >= _MOST_FAMILIES:
            _families.clear()
        family = _families[key] = Family(sizes)
    return family


def trace_planner(planner: Planner, sizes: Sizes, varying: frozenset[int]) -> bytes:
    """A template whose outputs are the shape and then the strides of each allocation."""
    trace = Trace(sizes, varying)
    try:
        traced = planner(trace.inputs, _pack_later)
        return trace.encode(_allocated_sizes(traced), *_join(traced.pieces))
    finally:
        trace.is_open = False


def _pack_later(layout: struct.Struct, *values: Any) -> Any:
    return layout, values


def _join(pieces: Sequence[Any]) -> tuple[bytes, list[Field]]:
    """The encoded plan, and the places in it that follow the sizes."""
    plan, fields = bytearray(), []
    for piece in pieces:
        if isinstance(piece, bytes):
            plan += piece
            continue
        layout, values = piece
        for (offset, code), value in zip(_places(layout.format), values, strict=True):
            if type(value) is Traced:
                fields.append(Field(len(plan) + offset, code, value))
        plan += layout.pack(*[x.value if type(x) is Traced else x for x in values])
    return bytes(plan), fields


@cache
def _places(format: str) -> list[tuple[int, str]]:
    """The offset and code of each value, in a format with no alignment."""
    places, offset = [], 0
    for count, code in re.findall(r"(\d*)([a-zA-Z])", format):
        for each in [count + code] if code in "sx" else [code] * int(count or 1):
            if code != "x":
                places.append((offset, code))
            offset += struct.calcsize(f"<{each}")
    return places
