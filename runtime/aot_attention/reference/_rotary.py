"""Rotary position embedding."""

from collections.abc import Sequence

import numpy as np

from .._api.types import Array, Stream
from ._arrays import Floats, floats, integers, segments


def apply_rotary(
    x: Array,
    cos: Array,
    sin: Array,
    *,
    offsets: int | Array = 0,
    cu_seqlens: Array | None = None,
    interleaved: bool = False,
    out: Array | None = None,
    stream: Stream | None = None,
) -> Floats:
    """`aot_attention.apply_rotary` in float64.

    Positions are clamped to the tables. Packed rows outside every sequence are not rotated.
    """
    source = floats("x", x, 4 if cu_seqlens is None else 3)
    cos, sin = floats("cos", cos, 2), floats("sin", sin, 2)
    pairs = cos.shape[1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    places: Sequence[int | slice] = range(len(source))
    if cu_seqlens is not None:
        places = segments(cu_seqlens, len(source))
    result = source.copy()
    for place, offset in zip(places, integers("offsets", offsets, len(places)), strict=True):
        tokens, rotated = source[place], result[place]
        positions = np.clip(offset + np.arange(len(tokens)), 0, len(cos) - 1)
        cosine, sine = cos[positions, None], sin[positions, None]
        rotated[..., first] = tokens[..., first] * cosine - tokens[..., second] * sine
        rotated[..., second] = tokens[..., first] * sine + tokens[..., second] * cosine
    return result
