"""The marks that say, in a parameter's annotation, what kind of argument it takes.

A parameter with no mark is an option: its value goes to the planner, and is part of the plan's key.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reads:
    """An array that the call reads. `axes.py` explains how its axes are written."""

    axes: str
    broadcast: bool = False  # Whether it may lack its leading axes, and any axis may be 1.


@dataclass(frozen=True)
class Writes:
    """A result, which is allocated unless the caller passes an array for it.

    The gradient `grad_x` needs no axes, since it has those of `x`.
    """

    axes: str | None = None
    dtype: str | None = None  # By default it is the output dtype that goes with the first array.
    may_be: tuple[str, ...] = ()  # The inputs that may be the very same elements.


@dataclass(frozen=True)
class Updates:
    """An array of the caller's, such as a KV cache, of which the call writes a part."""

    axes: str


@dataclass(frozen=True)
class Scratch:
    """The workspace, whose contents mean nothing before or after the call."""


@dataclass(frozen=True)
class Real:
    """A float32 that is filled in at each launch, so that a new value needs no new plan."""

    must_be: Literal["finite", "positive", "nonzero"] = "finite"


@dataclass(frozen=True)
class Integer:
    """An integer that is filled in at each launch, so that a new value needs no new plan."""

    dtype: Literal["int32", "uint32", "int64", "uint64"]


@dataclass(frozen=True)
class Hint:
    """A length that is checked to be None or at least 0, and that no planner is shown."""


@dataclass(frozen=True)
class Fixed:
    """A float that is an option, and so is part of the plan's key, because it seldom changes."""


ArrayKind = Reads | Writes | Updates | Scratch
