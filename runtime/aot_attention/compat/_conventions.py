"""What FlashAttention 2, FlashAttention 3 and FlashMLA have in common."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import InvalidArgument, Unsupported
from ..torch._functions import call_deterministically
from ..torch._numbers import as_number
from ..torch._seeds import draw_seed


def scores(
    softmax_scale: float | None, causal: bool, window_size: Any, softcap: float
) -> dict[str, Any]:
    """A negative side of the window means none, and so does a softcap of 0."""
    if window_size is None:
        window_size = (-1, -1)
    if len(window_size) != 2:
        raise InvalidArgument(f"window_size must be a pair (left, right), not {window_size!r}")
    left, right = as_number("window_size", window_size[0]), as_number("window_size", window_size[1])
    return {
        "scale": as_number("softmax_scale", softmax_scale),
        "causal": causal,
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": as_number("softcap", softcap) or None,
    }


def dropout(dropout_p: float, q: torch.Tensor) -> dict[str, Any]:
    """The seed is drawn here, since it may be needed again for the probabilities."""
    rate = as_number("dropout_p", dropout_p)
    return {"dropout": rate, "seed": draw_seed(q)} if rate else {}


def refuse(name: str, value: Any, supported: Any, lack: str) -> None:
    if value is not None if supported is None else value != supported:
        raise Unsupported(f"{name} must be {supported}: there is no {lack}")


def call(function: Callable[..., Any], deterministic: bool, *args: Any, **kwargs: Any) -> Any:
    """The forward pass is always deterministic: the flag is for the backward pass."""
    if deterministic and torch.is_grad_enabled():
        return call_deterministically(function.__name__, args, kwargs)
    return function(*args, **kwargs)


def hint(max_seqlen: Any) -> int | None:
    """A tensor's value cannot be read without waiting for the GPU, and changes no result."""
    return None if isinstance(max_seqlen, torch.Tensor) else max_seqlen


def with_positive_infinity(lse: torch.Tensor) -> torch.Tensor:
    """FlashAttention 2 and FlashMLA give a row that sees no key an LSE of +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def unstack(name: str, stacked: torch.Tensor, parts: int, rank: int) -> Any:
    if stacked.ndim != rank or stacked.shape[-3] != parts:
        rows = "batch, seqlen" if rank == 5 else "tokens"
        raise InvalidArgument(
            f"{name} must have shape ({rows}, {parts}, heads, dim), not {tuple(stacked.shape)}"
        )
    return stacked.unbind(-3)
