"""Gradients of attention over selected blocks."""

import numpy as np

from .._api.gradients import Gradients
from .._api.types import Array, Stream
from .._errors import Unsupported
from ._arrays import Floats, floats, host, lengths
from ._backward import Derivative, Flows, lse_gradient
from ._forward import packed_keys
from ._softmax import Scores, Sequence
from ._sparse import Layout


def selected_attention_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    block_indices: Array,
    block_counts: Array | None = None,
    *,
    grad_lse: Array | None = None,
    deterministic: bool = False,
    block_size: int = 64,
    causal: bool = True,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_k: Array | None = None,
    page_table: Array | None = None,
    scale: float | None = None,
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Gradients:
    """`aot_attention.selected_attention_backward` in float64, as attention under a boolean bias."""
    if page_table is not None:
        raise Unsupported("page_table has no backward pass: gather k and v into packed arrays")
    layout = Layout(cu_seqlens_q, cu_seqlens_k, seqused_k)
    q, indices = layout.read_queries(q), host(block_indices)
    if block_counts is not None:
        is_counted = np.arange(indices.shape[-1]) < host(block_counts)[..., None]
        indices = np.where(is_counted, indices, -1)
    grad_out = floats("grad_out", grad_out, q.ndim)
    grad_lse = lse_gradient(grad_lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]))
    derivative = Derivative(Scores(scale, causal), 1, q, k, grad_lse)
    dq, dk, dv = (np.zeros(array.shape) for array in (q, k, v))

    by_query = (layout.queries(x) for x in (q, indices, grad_out, grad_lse.swapaxes(-1, -2), dq))
    by_key = layout.keys("k", k), layout.keys("v", v), _views(layout, dk), _views(layout, dv)
    for own_q, chosen, flow, lse_flow, own_dq, keys, values, *sums in zip(
        *by_query, *by_key, strict=True
    ):
        kept = (chosen[..., None] == np.arange(len(keys)) // block_size).any(axis=2)
        bias = kept.swapaxes(0, 1).repeat(q.shape[-2] // max(k.shape[-2], 1), axis=0)
        derivative.add(
            0, Sequence(own_q, keys, values, bias), Flows(flow, lse_flow.T, own_dq, *sums)
        )
    return Gradients(dq, dk, dv)


def _views(layout: Layout, array: Floats) -> list[Floats]:
    """Each sequence's rows of an array that is laid out like k."""
    if layout.has_packed_keys:
        return packed_keys(array, layout.cu_seqlens_k, layout.seqused_k)
    used = lengths("seqused_k", layout.seqused_k, [array.shape[1]] * len(array))
    return [keys[:count] for keys, count in zip(array, used, strict=True)]
