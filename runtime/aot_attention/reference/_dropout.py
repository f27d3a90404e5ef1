"""Which weights dropout keeps."""

from typing import Any

from .._errors import InvalidArgument, Unsupported
from ._arrays import Floats, host


def read_seed(seed: Any) -> int:
    if seed is None:
        raise InvalidArgument("dropout needs a seed")
    given = host(seed)
    if not given.ndim:
        return int(given)
    low, high = (int(word) % 2**32 for word in given)
    return high << 32 | low


def keep_factors(
    rate: float, seed: int, sequence: int, heads: slice, rows: slice, keys: slice
) -> Floats:
    """What each weight is multiplied by, as (heads, rows, keys)."""
    raise Unsupported("no kernel has dropout, so the reference has no generator to follow")
