"""Dropout's seeds. They stay on the device, so that a captured graph draws anew at each replay."""

from collections.abc import Mapping
from typing import Any

import torch

from .._errors import InvalidArgument


def draw_seed(beside: torch.Tensor) -> torch.Tensor:
    """Two words from torch's generator for this tensor's device."""
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=beside.device)


def with_seed(q: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a forward call that has dropout, with a new seed if they have none."""
    if options.get("seed") is not None or not isinstance(q, torch.Tensor):
        return dict(options)
    if options.get("stream") is not None:
        raise InvalidArgument(
            "dropout's seed would be drawn on torch's current stream, not on stream=: "
            "pass a seed, or use torch.cuda.stream"
        )
    return {**options, "seed": draw_seed(q)}


def add_to_seed(seed: Any, offset: int) -> Any:
    """Modulo 2^64, as an int or as two words, whichever the seed is."""
    if not isinstance(seed, torch.Tensor):
        return (seed + offset) % 2**64 if 0 <= seed < 2**64 else seed  # The call refuses that.
    if seed.shape != (2,) or seed.dtype not in (torch.int32, torch.uint32):
        return seed
    whole = seed.clone(memory_format=torch.contiguous_format).view(torch.int64)
    return (whole + ((offset + 2**63) % 2**64 - 2**63)).view(torch.int32)
