"""Writing new keys and values into a cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.types import Array, Stream
from ._arrays import Floats, capacity, floats, host, integers, segments, stretched

_SCALE_GROUP = 128
_FP8_MAX = 448.0
_FP8_SIGNIFICANT_BITS = 4
_FP8_LEAST_STEP_EXPONENT = -9


def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    *,
    cache_seqlens: Array,
    cu_seqlens: Array | None = None,
    page_table: Array | None = None,
    cache_batch_idx: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    stream: Stream | None = None,
) -> tuple[Floats, Floats]:
    """What `aot_attention.append_kv` leaves in the caches, as float64 copies."""
    table = None if page_table is None else host(page_table)
    results = []
    for name, new, given, scale in (("k", k, k_cache, k_scale), ("v", v, v_cache, v_scale)):
        cache = floats(f"{name}_cache", given, 4)
        tokens = floats(name, new, 4 if cu_seqlens is None else 3)
        if cu_seqlens is None:
            sequences = list(tokens)
        else:
            sequences = [tokens[rows] for rows in segments(cu_seqlens, len(tokens))]
        batch = len(sequences)
        starts = integers("cache_seqlens", cache_seqlens, batch)
        rows = list(range(batch))
        if cache_batch_idx is not None:
            rows = integers("cache_batch_idx", cache_batch_idx, batch)
        scales = stretched(f"{name}_scale", 1 if scale is None else scale, (batch, cache.shape[2]))
        for sequence, start, row, divisor in zip(sequences, starts, rows, scales, strict=True):
            if not 0 <= row < len(cache if table is None else table):
                continue
            for position, token in enumerate(_stored(sequence, divisor, given), start):
                if 0 <= position < capacity(cache, table):
                    entry, slot = divmod(position, cache.shape[1])
                    page = row if table is None else table[row, entry]
                    if 0 <= page < len(cache):
                        cache[page, slot] = token
        results.append(cache)
    return results[0], results[1]


def store_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    k_scale_cache: Array | None = None,
    stream: Stream | None = None,
) -> tuple[Floats, ...]:
    """What `aot_attention.store_kv` leaves in the caches, as float64 copies."""
    places = host(slots).tolist()
    keys, values = (floats(name, new, 3)[: len(places)] for name, new in (("k", k), ("v", v)))
    writes = [("k", keys, k_cache, k_scale), ("v", values, v_cache, v_scale)]
    if k_scale_cache is not None:
        scales = _group_scales(keys)
        writes[0] = ("k", keys / scales.repeat(_SCALE_GROUP, axis=-1), k_cache, None)
        writes.append(("k_scale", scales, k_scale_cache, None))
    results = []
    for name, tokens, given, scale in writes:
        cache = floats(f"{name}_cache", given, 4)
        divisor = stretched(f"{name}_scale", 1 if scale is None else scale, (cache.shape[2],))
        for slot, token in zip(places, _stored(tokens, divisor, given), strict=True):
            if 0 <= slot < cache.shape[0] * cache.shape[1]:
                cache[divmod(slot, cache.shape[1])] = token
        results.append(cache)
    return tuple(results)


def _group_scales(keys: Floats) -> Floats:
    """For each group, the least power of two that brings its numbers within FP8's range."""
    groups = keys.reshape(*keys.shape[:-1], keys.shape[-1] // _SCALE_GROUP, _SCALE_GROUP)
    largest = np.fmax.reduce(np.abs(groups), axis=-1, initial=0)
    scales: Floats = np.exp2(np.ceil(np.log2(np.clip(largest / _FP8_MAX, 2.0**-126, 2.0**120))))
    return scales


def _stored(tokens: Floats, divisor: NDArray[Any], cache: Array) -> Floats:
    # In float32, as the kernel divides: that decides which way a near tie rounds.
    quotient = (tokens.astype(np.float32) / divisor.astype(np.float32)[:, None]).astype(np.float64)
    return _to_fp8(quotient) if "float8_e4m3fn" in str(cache.dtype) else quotient


def _to_fp8(values: Floats) -> Floats:
    """The nearest e4m3 numbers, ties to even, saturating."""
    values = np.clip(values, -_FP8_MAX, _FP8_MAX)
    exponent = np.maximum(np.frexp(values)[1] - _FP8_SIGNIFICANT_BITS, _FP8_LEAST_STEP_EXPONENT)
    rounded: Floats = np.ldexp(np.rint(np.ldexp(values, -exponent)), exponent)
    return rounded
