"""Reads the manifest and expands it into variants. docs/extending.md describes the format."""

import difflib
import itertools
import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias

from .errors import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
TARGETS = {"sm_80": "sm_80", "sm_90": "sm_90a"}
Setting: TypeAlias = bool | int | float | str


@dataclass(frozen=True)
class Variant:
    """One kernel to compile."""

    name: str
    family: str
    source: str  # a module, relative to kernels/
    arch: str
    settings: Mapping[str, Setting]
    key: tuple[str, ...] = ()  # the settings that tell its family's variants apart

    @property
    def target(self) -> str:
        return TARGETS[self.arch]


def read_manifest(path: Path) -> list[Variant]:
    """Every variant, in the manifest's order."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _expand(tomllib.loads(text))
    except OSError as error:
        raise BuildError(f"cannot read the manifest {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BuildError(f"{path} is not UTF-8, which TOML requires: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = ascii(text.split("\n")[int(place[1]) - 1]) if place else ""  # shows odd spaces
        raise BuildError(f"{path} is not valid TOML: {error} {line}".rstrip()) from None
    except BuildError as error:
        raise BuildError(f"{path}: {error}") from None


def select(variants: Sequence[Variant], patterns: Sequence[str]) -> list[Variant]:
    """The variants whose name or family matches a pattern; all of them if there is none."""

    def matches(variant: Variant, pattern: str) -> bool:
        return fnmatchcase(variant.name, pattern) or variant.family == pattern

    for pattern in patterns:
        if not any(matches(variant, pattern) for variant in variants):
            raise BuildError(
                f"the filter {pattern!r} matches no variant: "
                "`python -m aot_build --list` prints their names"
            )
    return [v for v in variants if not patterns or any(matches(v, p) for p in patterns)]


def check_keys(where: str, given: Collection[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {list(known)}"
            raise BuildError(f"{where} has the unknown key {key!r}; {hint}")


def _expand(document: dict[str, Any]) -> list[Variant]:
    found = _required("the manifest", document, "format")
    if type(found) is not int or found != FORMAT:
        raise BuildError(f"format is {found!r}, but this build reads only format = {FORMAT}")
    check_keys("the manifest", document, ("format", "kernels"))
    families = _table("kernels", _required("the manifest", document, "kernels"))
    if not families:
        raise BuildError("kernels is empty: add a [kernels.FAMILY] table")
    return [variant for name, table in families.items() for variant in _family(name, table)]


def _family(family: str, table: Any) -> Iterator[Variant]:
    where = f"kernels.{family}"
    if not re.fullmatch(r"[A-Za-z]\w*", family, re.ASCII):
        raise BuildError(f"{where}: name a family with a letter, then letters, digits or _")
    check_keys(where, _table(where, table), ("source", "arch", "settings", "axes", "cases", "key"))
    source = _required(where, table, "source")
    if not isinstance(source, str) or not re.fullmatch(r"(\w+/)*\w+\.py", source):
        raise BuildError(
            f"{where}.source must be a Python module's path under kernels/, "
            f'such as "forward/hopper.py", not {source!r}'
        )
    settings, axes = _settings(where, table), _axes(where, table)
    cases = _cases(where, table, axes)
    key = _key(where, table, cases, defaults=settings)
    seen: dict[str, str] = {}
    for origin, case in cases.items():
        for values in itertools.product(*case.values()):
            merged = {**settings, **dict(zip(case, values, strict=True))}
            arch = str(merged.pop("arch"))
            labels = (_label(origin, name, merged[name]) for name in key if name in merged)
            name = "-".join([family, arch, *filter(None, labels)])
            if name in seen:
                raise BuildError(
                    f"{origin} repeats the variant {name} of {seen[name]}: "
                    f"remove one, or add the setting that tells them apart to {where}.key"
                )
            seen[name] = origin
            yield Variant(name, family, source, arch, merged, tuple(key))


def _settings(where: str, table: dict[str, Any]) -> dict[str, Setting]:
    given = _table(f"{where}.settings", table.get("settings", {}))
    if "arch" in given:
        raise BuildError(f"{where}.settings.arch belongs in {where}.arch")
    return {name: _scalar(f"{where}.settings.{name}", value) for name, value in given.items()}


def _axes(where: str, table: dict[str, Any]) -> dict[str, list[Setting]]:
    """The architecture is the first axis."""
    axes = {"arch": _architectures(f"{where}.arch", _required(where, table, "arch"))}
    for name, values in _table(f"{where}.axes", table.get("axes", {})).items():
        if name == "arch":
            raise BuildError(f"{where}.axes.arch belongs in {where}.arch")
        if name in table.get("settings", {}):
            raise BuildError(f"{where}.axes.{name} is also in {where}.settings: remove one")
        axes[name] = _values(f"{where}.axes.{name}", values)
    return axes


def _cases(
    where: str, table: dict[str, Any], axes: dict[str, list[Setting]]
) -> dict[str, dict[str, list[Setting]]]:
    """Each case's values to cross, by the case's place in the manifest."""
    if "cases" not in table:
        return {where: axes}
    cases = {}
    for number, case in enumerate(_list(f"{where}.cases", table["cases"])):
        origin = f"{where}.cases[{number}]"
        crossed = cases[origin] = dict(axes)
        for name, value in _table(origin, case).items():
            if name not in axes:
                crossed[name] = [_scalar(f"{origin}.{name}", value)]
                continue
            read = _architectures if name == "arch" else _values
            crossed[name] = read(f"{origin}.{name}", value if isinstance(value, list) else [value])
    return cases


def _key(
    where: str,
    table: dict[str, Any],
    cases: Mapping[str, Collection[str]],
    defaults: Collection[str],
) -> list[str]:
    varied = list(dict.fromkeys(name for case in cases.values() for name in case if name != "arch"))
    key = table.get("key", varied)
    if not isinstance(key, list) or not all(isinstance(name, str) for name in key):
        raise BuildError(f"{where}.key must be a list of the settings' names, not {key!r}")
    check_keys(f"{where}.key", key, [*varied, *defaults])
    return key


def _label(origin: str, name: str, value: Setting) -> str:
    if isinstance(value, bool):
        return name if value else ""
    label = value if isinstance(value, str) else f"{name}{value}"
    if not re.fullmatch(r"[\w.+-]*", label, re.ASCII):
        raise BuildError(f"{origin}: {name} = {value!r} cannot be part of a variant's file name")
    return label


def _architectures(where: str, value: Any) -> list[Setting]:
    architectures = _values(where, value)
    for arch in architectures:
        if arch not in TARGETS:
            raise BuildError(f"{where} has {arch!r}, but the architectures are {list(TARGETS)}")
    return architectures


def _values(where: str, value: Any) -> list[Setting]:
    values = [_scalar(where, item) for item in _list(where, value)]
    if len({repr(item) for item in values}) < len(values):
        raise BuildError(f"{where} lists a value twice: {value!r}")
    return values


def _scalar(where: str, value: Any) -> Setting:
    if not isinstance(value, bool | int | float | str):
        raise BuildError(
            f"{where} must be one boolean, number or string, not {value!r}; only axes take lists"
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise BuildError(f"{where} must be finite, not {value}")
    return value


def _list(where: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise BuildError(f"{where} must be a list with at least one item, not {value!r}")
    return value


def _table(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BuildError(f"{where} must be a table, not {value!r}")
    return value


def _required(where: str, table: dict[str, Any], key: str) -> Any:
    if key not in table:
        raise BuildError(f"{where} lacks the key {key!r}")
    return table[key]
