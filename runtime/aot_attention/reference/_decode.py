"""Attention against a cache."""

from typing import Any, NamedTuple

import numpy as np

from .._api.types import Align, Array, Stream, Window
from ._arrays import Floats, capacity, clamp, floats, gather_pages, host, integers, lengths
from ._softmax import Scores, Sequence, Softmax


class _Slots(NamedTuple):
    """The arguments that say where each request's keys lie."""

    cache_seqlens: Array | None
    page_table: Array | None
    cache_batch_idx: Array | None = None
    cache_leftpad: Array | None = None


def attention_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    *,
    cache_seqlens: Array | None = None,
    page_table: Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    num_splits: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    align: Align = "bottom_right",
    window: Window = (None, None),
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    q_scale: float | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    pack_gqa: bool | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.attention_with_kvcache` in float64."""
    q, k, v = floats("q", q, 4), floats("k_cache", k_cache, 4), floats("v_cache", v_cache, 4)
    scores = Scores(
        scale, causal, align, window, softcap, alibi_slopes, sinks, q_scale, k_scale, v_scale
    )._replace(chunk=chunk)
    sequences = _read(q, k, v, _Slots(cache_seqlens, page_table, cache_batch_idx, cache_leftpad))
    out_shape = (*q.shape[:3], v.shape[3])
    return Softmax(scores, len(q), q, k).attend_batch(sequences, out_shape, return_lse)


def _read(q: Floats, k: Floats, v: Floats, slots: _Slots) -> list[Sequence]:
    batch = len(q)
    table = None if slots.page_table is None else host(slots.page_table)
    ends = lengths("cache_seqlens", slots.cache_seqlens, [capacity(k, table)] * batch)
    starts = [0] * batch
    if slots.cache_leftpad is not None:
        starts = lengths("cache_leftpad", slots.cache_leftpad, ends)
    if table is None:
        table = np.arange(max(len(k), 1))[:, None]  # a page for each row of the cache
    rows = list(range(batch))
    if slots.cache_batch_idx is not None:
        rows = integers("cache_batch_idx", slots.cache_batch_idx, batch)
    sequences = []
    for queries, row, start, end in zip(q, rows, starts, ends, strict=True):
        pages = table[clamp(row, 0, len(table) - 1)]
        keys, values = (gather_pages(cache, pages, start, end) for cache in (k, v))
        sequences.append(Sequence(queries, keys, values))
    return sequences
