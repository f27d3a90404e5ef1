"""The oldest frameworks that work. pyproject.toml's group `oldest` pins the same, for the tests."""

import re
from types import ModuleType

from ._errors import Unsupported

OLDEST = {"torch": "2.4", "jax": "0.8.2", "cupy": "13.2", "transformers": "5.4"}


class _TooOld(Unsupported, ImportError):
    """A library that imports an adapter if it can takes this as a no."""


def check_version(framework: ModuleType) -> None:
    name, found = framework.__name__, str(framework.__version__)
    if _numbers(found) < _numbers(OLDEST[name]):
        raise _TooOld(
            f"aot-attention needs {name} {OLDEST[name]} or newer, and this is {found}: upgrade it"
        )


def _numbers(version: str) -> list[int]:
    """A build from before a release, such as 2.4.0a0, counts as that release."""
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
