"""`aot_attention.nsa` in NumPy and float64."""

from typing import Any

import numpy as np

from .._api.types import Array, Stream
from ._arrays import Floats, floats, lengths, segments
from ._compression import Choice, Compression
from ._softmax import Scores, Sequence
from ._sparse import Layout, attend, attend_selected, gather

__all__ = ["attention", "compressed_attention", "mean_pool", "select_blocks"]


def attention(
    q: Array,
    k: Array,
    v: Array,
    gates: Array,
    *,
    k_compressed: Array | None = None,
    v_compressed: Array | None = None,
    k_window: Array | None = None,
    v_window: Array | None = None,
    compress_length: int = 32,
    compress_stride: int = 16,
    block_size: int = 64,
    num_blocks: int = 16,
    first_blocks: int = 1,
    recent_blocks: int = 2,
    window_size: int = 512,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    cu_seqlens_compressed: Array | None = None,
    seqused_k: Array | None = None,
    page_table: Array | None = None,
    scale: float | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.nsa.attention` in float64."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, seqused_k, page_table)
    compression = Compression(compress_length, compress_stride)
    choice = Choice(compression, block_size, num_blocks, first_blocks, recent_blocks)
    q = layout.read_queries(q)
    keys, values = layout.keys("k", k), layout.keys("v", v)
    window_keys = keys if k_window is None else layout.keys("k_window", k_window)
    window_values = values if v_window is None else layout.keys("v_window", v_window)

    def compressed(name: str, given: Array | None, plain: list[Floats]) -> list[Floats]:
        if given is None:
            return [compression.pool(rows) for rows in plain]
        total = k.shape[0]
        return _compressed_rows(layout, name, given, cu_seqlens_compressed, compression, total)

    coarse_keys = compressed("k_compressed", k_compressed, keys)
    coarse_values = compressed("v_compressed", v_compressed, values)
    result = np.zeros((*q.shape[:-1], v.shape[-1]))
    weights, outputs = layout.queries(floats("gates", gates, q.ndim)), layout.queries(result)
    for i, queries in enumerate(layout.queries(q)):
        coarse = Sequence(queries, coarse_keys[i], coarse_values[i])
        coarse_out, lse = compression.attend(coarse, len(keys[i]), scale)
        indices = choice.best(choice.scores(coarse, len(keys[i]), lse, scale))
        causal = Scores(scale, causal=True)
        fine = Sequence(queries, keys[i], values[i])
        local = Sequence(queries, window_keys[i], window_values[i])
        branches = (
            coarse_out,
            attend_selected(fine, indices, block_size, causal)[0],
            attend(local, causal._replace(window=(window_size - 1, 0)))[0],
        )
        for branch, output in enumerate(branches):
            outputs[i] += weights[i][..., branch, None] * output
    return result


def mean_pool(
    x: Array,
    *,
    compress_length: int = 32,
    compress_stride: int = 16,
    cu_seqlens: Array | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.nsa.mean_pool` in float64."""
    compression = Compression(compress_length, compress_stride)
    if cu_seqlens is None:
        return compression.pool(floats("x", x, 4).swapaxes(0, 1)).swapaxes(0, 1).copy()
    x = floats("x", x, 3)
    result = np.zeros((len(x) // compress_stride, *x.shape[1:]))
    for rows in segments(cu_seqlens, len(x)):
        pooled = compression.pool(x[rows])
        result[rows.start // compress_stride :][: len(pooled)] = pooled
    return result


def compressed_attention(
    q: Array,
    k_compressed: Array,
    v_compressed: Array,
    *,
    compress_length: int = 32,
    compress_stride: int = 16,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    cu_seqlens_compressed: Array | None = None,
    seqused_k: Array | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.nsa.compressed_attention` in float64."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, seqused_k)
    compression = Compression(compress_length, compress_stride)
    q = layout.read_queries(q)
    sequences = _sequences(
        layout, q, (k_compressed, v_compressed), cu_seqlens_compressed, compression
    )
    parts = [compression.attend(sequence, keys, scale) for sequence, keys in sequences]
    return gather(layout, q, v_compressed.shape[-1], parts, return_lse)


def select_blocks(
    q: Array,
    k_compressed: Array,
    lse: Array,
    *,
    compress_length: int = 32,
    compress_stride: int = 16,
    block_size: int = 64,
    num_blocks: int = 16,
    first_blocks: int = 1,
    recent_blocks: int = 2,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    cu_seqlens_compressed: Array | None = None,
    seqused_k: Array | None = None,
    scale: float | None = None,
    out: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.nsa.select_blocks`, with scores in float64."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, seqused_k)
    compression = Compression(compress_length, compress_stride)
    choice = Choice(compression, block_size, num_blocks, first_blocks, recent_blocks)
    q = layout.read_queries(q)
    sequences = _sequences(layout, q, (k_compressed,) * 2, cu_seqlens_compressed, compression)
    lses = layout.queries(floats("lse", lse, q.ndim - 1).swapaxes(-1, -2))
    result = np.full((*q.shape[:-2], k_compressed.shape[-2], num_blocks), -1, np.int32)
    for (sequence, keys), own_lse, own in zip(sequences, lses, layout.queries(result), strict=True):
        own[...] = choice.best(choice.scores(sequence, keys, own_lse, scale))
    return result


def _sequences(
    layout: Layout,
    q: Floats,
    compressed: tuple[Array, ...],
    offsets: Array | None,
    compression: Compression,
) -> list[tuple[Sequence, int]]:
    """With their numbers of uncompressed keys, clamped to what the compressed rows stand for."""
    queries, rows = layout.queries(q), compressed[0].shape[-3]
    tails = len(queries) if layout.has_packed_keys else 1
    total = rows * compression.stride + tails * (compression.length - 1)
    if layout.has_packed_keys:
        limits = [keys.stop - keys.start for keys in segments(layout.cu_seqlens_k, total)]
    else:
        limits = [q.shape[1] if layout.seqused_k is None else total] * len(queries)
    k, v = (
        _compressed_rows(layout, name, array, offsets, compression, total)
        for name, array in zip(("k_compressed", "v_compressed"), compressed, strict=True)
    )
    used = lengths("seqused_k", layout.seqused_k, limits)
    return list(zip(map(Sequence, queries, k, v), used, strict=True))


def _compressed_rows(
    layout: Layout,
    name: str,
    array: Array,
    offsets: Array | None,
    compression: Compression,
    total_keys: int,
) -> list[Floats]:
    """Each sequence's rows, which may run on past the last that it sees."""
    values = floats(name, array, 3 if layout.has_packed_keys else 4)
    if not layout.has_packed_keys:
        return list(values)
    if offsets is not None:
        return [values[rows] for rows in segments(offsets, len(values))]
    return [
        values[keys.start // compression.stride :][: compression.rows(keys.stop - keys.start)]
        for keys in segments(layout.cu_seqlens_k, total_keys)
    ]
