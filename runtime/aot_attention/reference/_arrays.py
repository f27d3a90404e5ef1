"""Brings arguments to the host, and reads device-side lengths the way kernels do: clamped."""

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidArgument

Floats: TypeAlias = NDArray[np.float64]


def host(array: Any) -> NDArray[Any]:
    return np.asarray(array.numpy() if hasattr(array, "numpy") else array)


def floats(name: str, array: Any, *ranks: int) -> Floats:
    with np.errstate(invalid="ignore"):  # unused slots may hold signalling NaNs
        values = host(array).astype(np.float64)
    if values.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise InvalidArgument(f"{name} must have {wanted} axes, but has shape {values.shape}")
    return values


def stretched(name: str, array: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    values = host(array)
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise InvalidArgument(
            f"{name} has shape {values.shape}, which does not broadcast to {shape}"
        ) from None


def integers(name: str, array: Any, count: int) -> list[int]:
    return [int(value) for value in stretched(name, array, (count,))]


def clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def lengths(name: str, array: Any, limits: list[int]) -> list[int]:
    """An optional vector of lengths, each clamped to its limit. None means the limits."""
    if array is None:
        return limits
    given = integers(name, array, len(limits))
    return [clamp(length, 0, limit) for length, limit in zip(given, limits, strict=True)]


def segments(offsets: Any, rows: int) -> list[slice]:
    """The rows of each packed sequence."""
    bounds = [clamp(int(offset), 0, rows) for offset in host(offsets)]
    return [slice(start, max(start, end)) for start, end in pairwise(bounds)]


def gather_pages(cache: Floats, pages: NDArray[Any], start: int, end: int) -> Floats:
    """Keys start to end of the sequence that `pages` lists. Page numbers are clamped."""
    if start >= end:
        return np.zeros((0, *cache.shape[2:]))
    entry, row = np.divmod(np.arange(start, end), cache.shape[1])
    keys: Floats = cache[np.clip(pages[entry], 0, len(cache) - 1), row]
    return keys


def capacity(cache: Floats, page_table: NDArray[Any] | None) -> int:
    """The most keys that one sequence can have."""
    pages = 1 if page_table is None else page_table.shape[1]
    return int(pages * cache.shape[1]) if len(cache) else 0
