"""Multi-head latent attention."""

from typing import Any

import numpy as np

from .._api.types import Array, Stream
from ._arrays import Floats, capacity, floats, gather_pages, host, lengths, segments
from ._softmax import Scores, Sequence, Softmax


def mla_decode(
    q_latent: Array,
    q_rope: Array | None,
    latent_cache: Array,
    rope_cache: Array | None,
    *,
    scale: float,
    cache_seqlens: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    causal: bool = False,
    sinks: Array | None = None,
    latent_scale: float | Array | None = None,
    rope_scale: float | Array | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.mla_decode` in float64."""
    q, width = _read_queries(q_latent, q_rope, 4 if cu_seqlens_q is None else 3)
    cache = _read_cache(latent_cache, rope_cache, latent_scale, rope_scale)
    owners: list[Any] = (
        list(range(len(q))) if cu_seqlens_q is None else segments(cu_seqlens_q, len(q))
    )
    table = None if page_table is None else host(page_table)
    ends = lengths("cache_seqlens", cache_seqlens, [capacity(cache, table)] * len(owners))
    pages = np.arange(len(owners))[:, None] if table is None else table
    sequences = [
        _sequence(q[rows], gather_pages(cache, pages[entry], 0, ends[entry]), width)
        for entry, rows in enumerate(owners)
    ]
    softmax = Softmax(Scores(scale, causal, sinks=sinks), len(owners), q, cache)
    if cu_seqlens_q is None:
        return softmax.attend_batch(sequences, (*q.shape[:-1], width), return_lse)
    results = np.zeros((*q.shape[:-1], width)), softmax.empty_lse(q.shape[1], len(q))
    for entry, rows in enumerate(owners):
        softmax.attend(entry, sequences[entry], results[0][rows], results[1][:, rows])
    return results if return_lse else results[0]


def sparse_mla(
    q_latent: Array,
    q_rope: Array | None,
    latent_cache: Array,
    rope_cache: Array | None,
    indices: Array,
    counts: Array | None = None,
    *,
    scale: float,
    sinks: Array | None = None,
    latent_scale: float | Array | None = None,
    rope_scale: float | Array | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.sparse_mla` in float64."""
    q, width = _read_queries(q_latent, q_rope, 3)
    cache = _read_cache(latent_cache, rope_cache, latent_scale, rope_scale)
    slots, chosen = cache.reshape(-1, *cache.shape[2:]), host(indices)
    softmax = Softmax(Scores(scale, sinks=sinks), len(q), q, cache)
    results = np.zeros((*q.shape[:-1], width)), softmax.empty_lse(q.shape[1], len(q))
    for token, count in enumerate(lengths("counts", counts, [chosen.shape[1]] * len(q))):
        own, rows = chosen[token, :count], slice(token, token + 1)
        sequence = _sequence(q[rows], slots[own[(own >= 0) & (own < len(slots))]], width)
        softmax.attend(token, sequence, results[0][rows], results[1][:, rows])
    return results if return_lse else results[0]


def _read_queries(latent: Array, rope: Array | None, rank: int) -> tuple[Floats, int]:
    """Both parts side by side, and the latent's width."""
    parts = [floats("q_latent", latent, rank)]
    if rope is not None:
        parts.append(floats("q_rope", rope, rank))
    return np.concatenate(parts, axis=-1), parts[0].shape[-1]


def _read_cache(latent: Array, rope: Array | None, latent_scale: Any, rope_scale: Any) -> Floats:
    """Both parts side by side and scaled, with an axis for the one KV head."""
    parts = [_scaled(floats("latent_cache", latent, 3), latent_scale)]
    if rope is not None:
        parts.append(_scaled(floats("rope_cache", rope, 3), rope_scale))
    return np.concatenate(parts, axis=-1)[:, :, None]


def _scaled(values: Floats, scale: Any) -> Floats:
    if scale is None:
        return values
    factors = np.atleast_1d(host(scale))
    with np.errstate(invalid="ignore", over="ignore"):  # Unused rows may hold anything.
        scaled: Floats = values * factors.repeat(values.shape[-1] // factors.shape[-1], axis=-1)
    return scaled


def _sequence(q: Floats, keys: Floats, width: int) -> Sequence:
    return Sequence(q, keys, keys[..., :width])
