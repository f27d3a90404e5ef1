"""Checks of single arguments. Each error names the argument and what would do."""

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

from ..._errors import InvalidArgument, Unsupported
from ..._plan import ITEM_BYTES
from ..core.builder import PlanBuilder
from ..core.problem import UNBOUNDED
from ..core.view import View


def required(builder: PlanBuilder, name: str, axes: Sequence[str]) -> View:
    view = builder.array(name)
    if view is None:
        raise InvalidArgument(f"{name} must be an array of shape ({', '.join(axes)}), not None")
    if len(view.shape) != len(axes):
        raise InvalidArgument(f"{name} must have shape ({', '.join(axes)}), but has {view.shape}")
    if max(view.shape) >= UNBOUNDED:
        raise Unsupported(f"{name} has shape {view.shape}; each axis must be under 2^30")
    return view


def check_dtype(name: str, view: View, *allowed: str) -> None:
    if view.dtype not in allowed:
        raise InvalidArgument(f"{name} must be {' or '.join(allowed)}, not {view.dtype}: cast it")
    check_element_alignment(name, view)


def check_element_alignment(name: str, view: View) -> None:
    if view.misalignment % ITEM_BYTES[view.dtype]:
        raise InvalidArgument(f"{name} starts in the middle of a {view.dtype} element: copy it")


def exact(builder: PlanBuilder, name: str, shape: tuple[int, ...], *dtypes: str) -> View | None:
    """An optional array of just this shape."""
    view = builder.array(name)
    if view is not None:
        check_dtype(name, view, *dtypes)
        if view.shape != shape:
            raise InvalidArgument(f"{name} must have shape {shape}, but has {view.shape}")
    return view


def read_offsets(builder: PlanBuilder, name: str) -> View:
    offsets = required(builder, name, ("batch + 1",))
    check_dtype(name, offsets, "int32")
    if not offsets.shape[0]:
        raise InvalidArgument(f"{name} is empty: it must hold batch + 1 offsets")
    if offsets.shape[0] == 1:
        builder.excuse_inputs()  # There is no sequence for any row to belong to.
    return offsets


def broadcast(builder: PlanBuilder, name: str, shape: tuple[int, ...], *dtypes: str) -> View | None:
    """An optional array, broadcast to `shape` with strides of 0."""
    view = builder.array(name)
    if view is None:
        return None
    check_dtype(name, view, *dtypes)
    missing = len(shape) - len(view.shape)
    if missing < 0 or any(
        n not in (1, m) for n, m in zip(view.shape, shape[missing:], strict=True)
    ):
        raise InvalidArgument(f"{name} has shape {view.shape}, which does not broadcast to {shape}")
    return view._replace(shape=shape, strides=(0,) * missing + view.strides)


def flag(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (False, True):
        raise InvalidArgument(f"{name} must be True or False, not {value!r}")
    return bool(value)


def probability(name: str, value: Any) -> float:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < 1:
        raise InvalidArgument(f"{name} must be a number from 0 to below 1, not {value!r}")
    return float(value)


def integer(name: str, value: Any, least: int) -> int | None:
    """An optional whole number."""
    if value is None:
        return None
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer or None, not {value!r}") from None
    if number < least:
        raise InvalidArgument(f"{name} must be None or at least {least}, not {number}")
    return number
