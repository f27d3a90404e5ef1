"""What the backward functions return."""

from typing import NamedTuple

from .types import Array


class Gradients(NamedTuple):
    """Each has the shape and dtype of the argument that it is named after."""

    q: Array
    k: Array
    v: Array
    bias: Array | None = None  # None unless there is an additive bias and its gradient is wanted
    sinks: Array | None = None
