"""Fills a kernel module's `Config` from the manifest and asks for its `Declaration`."""

import dataclasses
import json
import traceback
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal

from .declaration import PARAMETER_BYTES, Declaration
from .errors import BuildError
from .fields import check_keys
from .sources import Sources
from .variant import Setting, Variant


@dataclass(frozen=True)
class Description:
    """All that the index needs from a kernel module, as data that can be cached."""

    config: dict[str, Setting]  # Config's fields and the declaration's facts
    declaration: Declaration  # with its parameters in the entry point's order

    def to_json(self) -> bytes:
        return json.dumps({"config": self.config, **vars(self.declaration)}).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "Description":
        fields = json.loads(text)
        return cls(fields.pop("config"), Declaration(**fields))


def describe(variant: Variant, sources: Sources) -> Description:
    try:
        config = make_config(variant, sources)
        declaration = sources.load(variant.source).declare(config)
    except BuildError:
        raise
    except ValueError as error:
        raise BuildError(f"kernels.{variant.family}: {error}") from None
    except Exception:
        raise BuildError(f"{variant.source} failed:\n{traceback.format_exc()}") from None
    _check_declaration(declaration)
    fields = {**vars(config), **declaration.facts}
    for name, value in fields.items():
        if not isinstance(value, bool | int | float | str):
            raise BuildError(f"{name} = {value!r} is not a boolean, number or string")
        if value != getattr(config, name, value) and name in declaration.facts:
            raise BuildError(f"the fact {name} contradicts the Config field of that name")
    ordered = sorted(declaration.parameters.items(), key=lambda item: item[1] != "tensor_map")
    plain = dataclasses.replace(
        declaration,
        parameters=dict(ordered),
        facts=dict(declaration.facts),
        constants=dict(declaration.constants),
    )
    return Description(fields, plain)


def make_config(variant: Variant, sources: Sources) -> Any:
    module, where = sources.load(variant.source), f"kernels.{variant.family}"
    if not dataclasses.is_dataclass(vars(module).get("Config")) or "declare" not in vars(module):
        raise BuildError(f"{where}.source must define a dataclass Config and declare(config)")
    fields = {field.name: field for field in dataclasses.fields(module.Config) if field.init}
    check_keys(where, variant.settings, fields)
    values = {**variant.settings, **({"arch": variant.arch} if "arch" in fields else {})}
    hints = typing.get_type_hints(module.Config)
    for name, field in fields.items():
        if name not in values:
            if field.default is field.default_factory is dataclasses.MISSING:
                raise BuildError(f"{where} lacks the key {name!r}, which {variant.source} needs")
        elif hints[name] is float and type(values[name]) is int:
            values[name] = float(values[name])
        elif not _is_instance(values[name], hints[name]):
            raise BuildError(f"{where}: {name} must be {_show(hints[name])}, not {values[name]!r}")
    return module.Config(**values)


def _is_instance(value: Setting, hint: Any) -> bool:
    """Stricter than `isinstance`: true is not an integer."""
    origin, choices = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return any(type(value) is type(choice) and value == choice for choice in choices)
    if origin in (typing.Union, types.UnionType):
        return any(_is_instance(value, choice) for choice in choices)
    return type(value) is hint


def _show(hint: Any) -> str:
    if typing.get_origin(hint) is Literal:
        return f"one of {list(typing.get_args(hint))}"
    names = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
    return names.get(hint, str(hint))


def _check_declaration(declaration: Any) -> None:
    if not isinstance(declaration, Declaration):
        raise BuildError(f"declare returned {declaration!r}, not a Declaration")
    for name, kind in declaration.parameters.items():
        if kind not in PARAMETER_BYTES:
            raise BuildError(f"the parameter {name} is {kind!r}, not one of {[*PARAMETER_BYTES]}")
    if not 1 <= declaration.threads <= 1024:
        raise BuildError(f"it declares {declaration.threads} threads, but a block has 1 to 1024")
