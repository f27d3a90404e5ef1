"""Attention over selected blocks, and the layouts that the sparse functions share."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._api.types import Array, Stream
from .._errors import InvalidArgument
from ._arrays import Floats, floats, host, lengths, segments
from ._forward import packed_keys, paged_keys
from ._softmax import Scores, Sequence, Softmax


class Layout(NamedTuple):
    """The arguments that say where each sequence lies."""

    cu_seqlens_q: Array | None
    cu_seqlens_k: Array | None
    seqused_k: Array | None
    page_table: Array | None = None

    @property
    def has_packed_keys(self) -> bool:
        return self.cu_seqlens_k is not None and self.page_table is None

    def read_queries(self, q: Array) -> Floats:
        return floats("q", q, 4 if self.cu_seqlens_q is None else 3)

    def queries(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Each sequence's rows of an array that is laid out like q, as views."""
        if self.cu_seqlens_q is None:
            return list(array)
        return [array[rows] for rows in segments(self.cu_seqlens_q, len(array))]

    def keys(self, name: str, array: Array) -> list[Floats]:
        values = floats(name, array, 3 if self.has_packed_keys else 4)
        if self.page_table is not None:
            return paged_keys(values, self.cu_seqlens_k, self.seqused_k, self.page_table)
        if self.has_packed_keys:
            return packed_keys(values, self.cu_seqlens_k, self.seqused_k)
        used = lengths("seqused_k", self.seqused_k, [values.shape[1]] * len(values))
        return [keys[:count] for keys, count in zip(values, used, strict=True)]


def attend(sequence: Sequence, scores: Scores) -> tuple[Floats, Floats]:
    """The output (queries, heads, value_dim) and the LSE (queries, heads)."""
    queries, heads, _ = sequence.q.shape
    softmax = Softmax(scores, 1, sequence.q, sequence.k)
    out, lse = np.zeros((queries, heads, sequence.v.shape[2])), softmax.empty_lse(heads, queries)
    softmax.attend(0, sequence, out, lse)
    return out, lse.T


def gather(
    layout: Layout, q: Floats, value_dim: int, parts: list[tuple[Floats, Floats]], return_lse: bool
) -> Any:
    """A call's results, from what `attend` gave for each sequence."""
    out, lse = np.zeros((*q.shape[:-1], value_dim)), np.full(q.shape[:-1], -np.inf)
    for own_out, own_lse, part in zip(layout.queries(out), layout.queries(lse), parts, strict=True):
        own_out[...], own_lse[...] = part
    return (out, lse.swapaxes(-1, -2).copy()) if return_lse else out


def attend_selected(
    sequence: Sequence, indices: NDArray[Any], block_size: int, scores: Scores
) -> tuple[Floats, Floats]:
    """`indices` is (queries, kv_heads, slots). Only the chosen keys are touched."""
    (queries, heads, _), (keys, kv_heads, _) = sequence.q.shape, sequence.k.shape
    out, lse = np.zeros((queries, heads, sequence.v.shape[2])), np.zeros((queries, heads))
    for query, kv_head in np.ndindex(queries, kv_heads):
        end = keys - queries + query + 1 if scores.causal else keys
        blocks = np.unique(indices[query, kv_head]).astype(np.int64)
        rows = (blocks[:, None] * block_size + np.arange(block_size)).ravel()
        rows = rows[(rows >= 0) & (rows < end)]
        group = slice(kv_head * heads // kv_heads, (kv_head + 1) * heads // kv_heads)
        k, v = sequence.k[rows, kv_head, None], sequence.v[rows, kv_head, None]
        own = Sequence(sequence.q[query, group, None], k, v)  # the group's heads, as rows
        own_out, own_lse = attend(own, Scores(scores.scale))
        out[query, group], lse[query, group] = own_out[:, 0], own_lse[:, 0]
    return out, lse


def selected_attention(
    q: Array,
    k: Array,
    v: Array,
    block_indices: Array,
    block_counts: Array | None = None,
    *,
    block_size: int = 64,
    causal: bool = True,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_k: Array | None = None,
    page_table: Array | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    lse: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Any:
    """`aot_attention.selected_attention` in float64."""
    layout = Layout(cu_seqlens_q, cu_seqlens_k, seqused_k, page_table)
    q, indices = layout.read_queries(q), host(block_indices).astype(np.int64)
    if indices.shape[:-1] != (*q.shape[:-2], k.shape[-2]):
        raise InvalidArgument(
            f"block_indices {indices.shape} must have a row for each query and KV head"
        )
    if block_counts is not None:
        is_counted = np.arange(indices.shape[-1]) < host(block_counts)[..., None]
        indices = np.where(is_counted, indices, -1)
    sequences = map(Sequence, layout.queries(q), layout.keys("k", k), layout.keys("v", v))
    parts = [
        attend_selected(sequence, own, block_size, Scores(scale, causal))
        for sequence, own in zip(sequences, layout.queries(indices), strict=True)
    ]
    return gather(layout, q, v.shape[-1], parts, return_lse)
