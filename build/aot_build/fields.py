"""Checks the values of a manifest or a tuning file. `where` is a value's place, for the message."""

import difflib
import math
from collections.abc import Collection
from typing import Any

from .errors import BuildError
from .variant import TARGETS, Setting


def check_format(where: str, document: dict[str, Any], known: int) -> None:
    found = required(where, document, "format")
    if type(found) is not int or found != known:
        raise BuildError(f"format is {found!r}, but this build reads only format = {known}")


def check_keys(where: str, given: Collection[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {list(known)}"
            raise BuildError(f"{where} has the unknown key {key!r}; {hint}")


def as_architectures(where: str, value: Any) -> list[Setting]:
    architectures = as_values(where, value)
    for arch in architectures:
        if arch not in TARGETS:
            raise BuildError(f"{where} has {arch!r}, but the architectures are {list(TARGETS)}")
    return architectures


def as_values(where: str, value: Any) -> list[Setting]:
    values = [as_scalar(where, item) for item in as_list(where, value)]
    if len({repr(item) for item in values}) < len(values):
        raise BuildError(f"{where} lists a value twice: {value!r}")
    return values


def as_scalar(where: str, value: Any) -> Setting:
    if not isinstance(value, bool | int | float | str):
        raise BuildError(
            f"{where} must be one boolean, number or string, not {value!r}; only axes take lists"
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise BuildError(f"{where} must be finite, not {value}")
    return value


def as_list(where: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise BuildError(f"{where} must be a list with at least one item, not {value!r}")
    return value


def as_table(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BuildError(f"{where} must be a table, not {value!r}")
    return value


def required(where: str, table: dict[str, Any], key: str) -> Any:
    if key not in table:
        raise BuildError(f"{where} lacks the key {key!r}")
    return table[key]
