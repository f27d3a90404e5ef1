"""One kernel to compile, and how it is named."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from .errors import BuildError
from .migrations import current_name, current_settings, current_source

TARGETS = {"sm_80": "sm_80", "sm_90": "sm_90a"}
# Cards that run the sm_80 kernels' PTX but load none of their cubins: Jetson Orin and Blackwell.
EXTRA_TARGETS = ("sm_87", "sm_100", "sm_120")
Setting: TypeAlias = bool | int | float | str


@dataclass(frozen=True)
class Variant:
    name: str
    family: str
    source: str  # a module, relative to kernels/
    arch: str
    settings: Mapping[str, Setting]
    key: tuple[str, ...] = ()  # the settings that tell its family's variants apart
    costs: Mapping[str, float] = field(default_factory=dict)  # from the tuning file

    @property
    def target(self) -> str:
        return TARGETS[self.arch]

    def migrated(self) -> "Variant":
        """With today's source and setting names. It keeps its own name, which filters may use."""
        source = current_source(self.source)
        return replace(self, source=source, settings=current_settings(source, self.settings))

    def setting(self, name: str) -> Setting | None:
        """By its current or its released name."""
        return self.settings.get(current_name(self.source, name))

    def changed(self, where: str, changes: Mapping[str, Setting]) -> "Variant":
        """With other settings. Those outside the key are added to the name."""
        other = replace(self, settings={**self.settings, **current_settings(self.source, changes)})
        values = {name: other.setting(name) for name in self.key}
        labels = [label(where, name, value) for name, value in values.items() if value is not None]
        for name, value in sorted(changes.items()):
            if name not in self.key and repr(value) != repr(self.setting(name)):
                labels.append(label(where, name, value) or f"no_{name}")
        return replace(other, name="-".join([self.family, self.arch, *filter(None, labels)]))


def label(where: str, name: str, value: Setting) -> str:
    if isinstance(value, bool):
        return name if value else ""
    text = value if isinstance(value, str) else f"{name}{value}"
    if not re.fullmatch(r"[\w.+-]*", text, re.ASCII):
        raise BuildError(f"{where}: {name} = {value!r} cannot be part of a variant's file name")
    return text
