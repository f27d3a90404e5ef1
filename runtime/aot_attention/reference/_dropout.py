"""Which weights dropout keeps.

Each patch of 64 queries by 64 keys hashes its place and the head's seed into one odd word. A weight
draws that word times a power for its row and a power for its column, so that kernels spend one
multiplication on it, whichever way their tiles lie. All words are 32 bits wide, and wrap.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidArgument
from .._planning.core.dropout import LEVELS, drop_threshold, seed_offset
from ._arrays import Floats, host

_Words: TypeAlias = NDArray[np.uint32]
_PATCH = 64
_SEED_SALT, _ROW_SALT, _KEY_SALT = map(np.uint32, (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))
_ROW_POWERS, _KEY_POWERS = (
    np.array([pow(base, n, 2**32) for n in range(_PATCH)], np.uint32)
    for base in (0x915F77F5, 0x2C9277B5)
)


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
    seeds = [(seed + seed_offset(sequence, h)) % 2**64 for h in range(heads.start, heads.stop)]
    low, high = (np.array([s >> shift & 2**32 - 1 for s in seeds], np.uint32) for shift in (0, 32))
    streams = _mix(_mix(low + _SEED_SALT) ^ high)[:, None, None]
    i = np.arange(rows.start, rows.stop, dtype=np.uint32)[:, None]
    j = np.arange(keys.start, keys.stop, dtype=np.uint32)
    patches = _mix(streams ^ i // _PATCH * _ROW_SALT ^ j // _PATCH * _KEY_SALT) | 1
    words = patches * _ROW_POWERS[i % _PATCH] * _KEY_POWERS[j % _PATCH]
    threshold = drop_threshold(rate)
    return np.where(words >> 8 < threshold, 0.0, LEVELS / (LEVELS - threshold))


def _mix(x: Any) -> _Words:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    mixed: _Words = x ^ x >> 16
    return mixed
