"""Gradients of attention over batched and packed sequences."""

from typing import Any, NamedTuple

import numpy as np

from .._api.gradients import Gradients
from .._api.types import Align, Array, Stream, Window
from .._errors import Unsupported
from . import _softmax
from ._arrays import Floats, floats, host, lengths, segments, stretched
from ._patterns import batched_patterns, packed_pattern
from ._softmax import Scores, Sequence, Softmax


class Flows(NamedTuple):
    """One sequence's gradients: two that are read, and views to add to."""

    out: Floats  # (queries, heads, value_dim)
    lse: Floats  # (heads, queries)
    q: Floats
    k: Floats
    v: Floats
    bias: Floats | None = None  # (heads, queries, keys)


def attention_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    grad_lse: Array | None = None,
    deterministic: bool = False,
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
    return_grad_bias: bool = True,
    sm_margin: int = 0,
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
    grad_bias: Array | None = None,
    grad_sinks: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Gradients:
    """`aot_attention.attention_backward` in float64. It computes `out` and `lse` again."""
    q, k, v = floats("q", q, 4), floats("k", k, 4), floats("v", v, 4)
    batch, queries, heads, _ = q.shape
    grad_out = floats("grad_out", grad_out, 4)
    grad_lse = lse_gradient(grad_lse, (batch, heads, queries))
    scores = Scores(
        scale, causal, align, window, softcap, alibi_slopes, sinks, q_scale, k_scale, v_scale
    )._replace(chunk=chunk, dropout=dropout, seed=seed)
    derivative = Derivative(scores, batch, q, k, grad_lse)
    dq, dk, dv = (np.zeros(array.shape) for array in (q, k, v))
    full = None if bias is None else stretched("bias", bias, (batch, heads, queries, k.shape[1]))
    wanted = full is not None and full.dtype != np.bool_ and return_grad_bias
    dbias = np.zeros((batch, heads, queries, k.shape[1])) if wanted else None
    patterns = batched_patterns(q, k, key_ranges, block_mask, mask_block)
    used_q = lengths("seqused_q", seqused_q, [queries] * batch)
    used_k = lengths("seqused_k", seqused_k, [k.shape[1]] * batch)
    for i, (m, n) in enumerate(zip(used_q, used_k, strict=True)):
        own_bias, own_dbias = (x if x is None else x[i, :, :m, :n] for x in (full, dbias))
        flows = Flows(
            grad_out[i, :m], grad_lse[i, :, :m], dq[i, :m], dk[i, :n], dv[i, :n], own_dbias
        )
        derivative.add(i, Sequence(q[i, :m], k[i, :n], v[i, :n], own_bias, patterns[i]), flows)
    if dbias is not None:
        shape = host(bias).shape
        summed = [axis for axis, size in enumerate((1,) * (4 - len(shape)) + shape) if size == 1]
        dbias = dbias.sum(axis=tuple(summed), keepdims=True).reshape(shape)
    return Gradients(dq, dk, dv, dbias, derivative.grad_sinks())


def attention_varlen_backward(
    grad_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    grad_lse: Array | None = None,
    deterministic: bool = False,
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
    sm_margin: int = 0,
    grad_q: Array | None = None,
    grad_k: Array | None = None,
    grad_v: Array | None = None,
    grad_sinks: Array | None = None,
    workspace: Array | None = None,
    stream: Stream | None = None,
) -> Gradients:
    """`aot_attention.attention_varlen_backward` in float64. It computes `out` and `lse` again."""
    if page_table is not None:
        raise Unsupported("page_table has no backward pass: gather k and v into packed arrays")
    q, k, v = floats("q", q, 3), floats("k", k, 3), floats("v", v, 3)
    grad_out = floats("grad_out", grad_out, 3)
    grad_lse = lse_gradient(grad_lse, (q.shape[1], len(q)))
    scores = Scores(
        scale, causal, align, window, softcap, alibi_slopes, sinks, q_scale, k_scale, v_scale
    )._replace(chunk=chunk, dropout=dropout, seed=seed)
    owned = segments(cu_seqlens_k, len(k))
    derivative = Derivative(scores, len(owned), q, k, grad_lse)
    dq, dk, dv = (np.zeros(array.shape) for array in (q, k, v))
    used = lengths("seqused_k", seqused_k, [keys.stop - keys.start for keys in owned])
    for i, rows in enumerate(segments(cu_seqlens_q, len(q))):
        keys = slice(owned[i].start, owned[i].start + used[i])
        flows = Flows(grad_out[rows], grad_lse[:, rows], dq[rows], dk[keys], dv[keys])
        pattern = packed_pattern(q, key_ranges, rows)
        derivative.add(i, Sequence(q[rows], k[keys], v[keys], None, pattern), flows)
    return Gradients(dq, dk, dv, None, derivative.grad_sinks())


def lse_gradient(array: Any, shape: tuple[int, ...]) -> Floats:
    return stretched("grad_lse", 0.0 if array is None else array, shape).astype(np.float64)


class Derivative(Softmax):
    def __init__(self, scores: Scores, batch: int, q: Floats, k: Floats, grad_lse: Floats) -> None:
        super().__init__(scores, batch, q, k)
        # It starts as if no row saw a key, so that each one's LSE were its sink.
        self._grad_sinks = np.moveaxis(grad_lse, -2, 0).sum(axis=tuple(range(1, grad_lse.ndim)))

    def grad_sinks(self) -> Floats | None:
        if self._scores.sinks is None:
            return None
        return np.where(np.isneginf(self._sinks), 0.0, self._grad_sinks)

    def add(self, entry: int, sequence: Sequence, flows: Flows) -> None:
        (queries, heads, _), (keys, kv_heads, _) = sequence.q.shape, sequence.k.shape
        if not queries or not keys:
            return
        rows = slice(0, queries)
        for head in range(heads):
            kv_head, own = head // (heads // kv_heads), slice(head, head + 1)
            q_scale, k_scale, v_scale = (factor[entry, kv_head] for factor in self._factors)
            q, grad_out = sequence.q[:, head] * q_scale, flows.out[:, head]
            k, v = sequence.k[:, kv_head] * k_scale, sequence.v[:, kv_head] * v_scale
            products = _softmax.dot_products(q, k)
            logits = self._logits(products[None], entry, sequence, own, rows)[0]
            weights, lse = _softmax.normalize(logits, self._sinks[head])
            grad_lse = np.where(np.isneginf(lse), 0.0, flows.lse[head])
            kept = self._dropped_out(weights[None], entry, own, rows)[0]
            delta = (grad_out * _softmax.weighted_sum(kept, v)).sum(axis=1) - grad_lse
            grad_weights = _softmax.dot_products(grad_out, v)[None]
            grad_weights = self._dropped_out(grad_weights, entry, own, rows)[0]
            grad_logits = weights * (grad_weights - delta[:, None])
            self._grad_sinks[head] -= ((1 - weights.sum(axis=1)) * delta + grad_lse).sum()
            if flows.bias is not None:
                flows.bias[head] = grad_logits
            grad_products = grad_logits * self._scale
            if (softcap := self._scores.softcap) is not None:
                grad_products *= 1 - np.tanh(products * self._scale / softcap) ** 2
            flows.q[:, head] = _softmax.weighted_sum(grad_products, k) * q_scale
            flows.k[:, kv_head] += _softmax.weighted_sum(grad_products.T, q) * k_scale
            flows.v[:, kv_head] += _softmax.weighted_sum(kept.T, grad_out) * v_scale
