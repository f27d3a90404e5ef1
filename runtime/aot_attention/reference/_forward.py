"""Attention over batched and packed sequences."""

from typing import Any

import numpy as np

from .._api.types import Align, Array, Stream, Window
from .._errors import InvalidArgument
from ._arrays import (
    Floats,
    capacity,
    clamp,
    floats,
    gather_pages,
    host,
    lengths,
    segments,
    stretched,
)
from ._patterns import batched_patterns, packed_pattern
from ._softmax import Scores, Sequence, Softmax


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    bias: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    align: Align = "bottom_right",
    window: Window = (None, None),
    chunk: int | None = None,
    key_ranges: Array | None = None,
    block_mask: Array | None = None,
    mask_block: int = 128,
    dropout: float = 0.0,
    seed: int | Array | None = None,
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
    """`aot_attention.attention` in float64."""
    q, k, v = floats("q", q, 4), floats("k", k, 4), floats("v", v, 4)
    batch, queries, heads, _ = q.shape
    if bias is not None:
        bias = stretched("bias", bias, (batch, heads, queries, k.shape[1]))
    patterns = batched_patterns(q, k, key_ranges, block_mask, mask_block)
    used_q = lengths("seqused_q", seqused_q, [queries] * batch)
    used_k = lengths("seqused_k", seqused_k, [k.shape[1]] * batch)
    sequences = [
        Sequence(
            q[i, :m], k[i, :n], v[i, :n], None if bias is None else bias[i, :, :m, :n], patterns[i]
        )
        for i, (m, n) in enumerate(zip(used_q, used_k, strict=True))
    ]
    scores = Scores(
        scale, causal, align, window, softcap, alibi_slopes, sinks, q_scale, k_scale, v_scale
    )._replace(chunk=chunk, dropout=dropout, seed=seed)
    out_shape = (batch, queries, heads, v.shape[3])
    return Softmax(scores, batch, q, k).attend_batch(sequences, out_shape, return_lse)


def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array | None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_k: Array | None = None,
    page_table: Array | None = None,
    num_splits: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    align: Align = "bottom_right",
    window: Window = (None, None),
    chunk: int | None = None,
    key_ranges: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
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
    """`aot_attention.attention_varlen` in float64."""
    if cu_seqlens_k is None and (page_table is None or seqused_k is None):
        raise InvalidArgument("cu_seqlens_k may be None only with both page_table and seqused_k")
    rank = 3 if page_table is None else 4
    q, k, v = floats("q", q, 3), floats("k", k, rank), floats("v", v, rank)
    keys, values = (
        packed_keys(array, cu_seqlens_k, seqused_k)
        if page_table is None
        else paged_keys(array, cu_seqlens_k, seqused_k, page_table)
        for array in (k, v)
    )
    scores = Scores(
        scale, causal, align, window, softcap, alibi_slopes, sinks, q_scale, k_scale, v_scale
    )._replace(chunk=chunk, dropout=dropout, seed=seed)
    softmax = Softmax(scores, len(keys), q, k)
    tokens, heads, _ = q.shape
    outputs, lses = np.zeros((tokens, heads, v.shape[-1])), softmax.empty_lse(heads, tokens)
    for i, rows in enumerate(segments(cu_seqlens_q, tokens)):
        sequence = Sequence(q[rows], keys[i], values[i], None, packed_pattern(q, key_ranges, rows))
        softmax.attend(i, sequence, outputs[rows], lses[:, rows])
    return (outputs, lses) if return_lse else outputs


def packed_keys(array: Floats, offsets: Array, seqused_k: Array | None) -> list[Floats]:
    owned = [array[rows] for rows in segments(offsets, len(array))]
    used = lengths("seqused_k", seqused_k, [len(keys) for keys in owned])
    return [keys[:count] for keys, count in zip(owned, used, strict=True)]


def paged_keys(
    cache: Floats, offsets: Array | None, seqused_k: Array | None, page_table: Array
) -> list[Floats]:
    table = host(page_table)
    limits = [capacity(cache, table)] * len(table)
    if offsets is not None:
        spans = np.diff(np.maximum(host(offsets), 0))
        limits = [clamp(int(span), 0, limit) for span, limit in zip(spans, limits, strict=True)]
    used = lengths("seqused_k", seqused_k, limits)
    return [gather_pages(cache, pages, 0, count) for pages, count in zip(table, used, strict=True)]
