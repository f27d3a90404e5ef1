"""Autograd."""

from typing import Any

from .._errors import Unsupported
from ._operator import Operator


def register_gradient(operator: Operator) -> None:
    def refuse(*_: Any) -> Any:
        raise Unsupported(f"{operator.name} has no backward pass")

    operator.definition.register_autograd(refuse)
