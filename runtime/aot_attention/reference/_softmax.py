"""Attention within one sequence. Every layout reduces to it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._api.types import Align, Window
from .._errors import InvalidArgument
from .._planning.reading.checks import probability
from ._arrays import Floats, stretched
from ._dropout import keep_factors, read_seed
from ._patterns import Pattern

_SCORES_AT_ONCE = 2**22  # bounds the memory of a long sequence


class Scores(NamedTuple):
    """The options that define a score, as the caller gave them."""

    scale: float | None = None
    causal: bool = False
    align: Align = "bottom_right"
    window: Window = (None, None)
    softcap: float | None = None
    alibi_slopes: Any = None
    sinks: Any = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    chunk: int | None = None
    dropout: float = 0.0
    seed: Any = None


class Sequence(NamedTuple):
    """Only the rows that are in use."""

    q: Floats  # (queries, heads, dim)
    k: Floats  # (keys, kv_heads, dim)
    v: Floats  # (keys, kv_heads, value_dim)
    bias: NDArray[Any] | None = None  # (heads, queries, keys)
    pattern: Pattern = Pattern()


def dot_products(q: Floats, k: Floats) -> Floats:
    return q @ k.swapaxes(-1, -2)


def weighted_sum(weights: Floats, v: Floats) -> Floats:
    return weights @ v


def normalize(logits: Floats, sink: Floats | float = -np.inf) -> tuple[Floats, Floats]:
    """Softmax weights along the last axis, and the LSE. All -inf gives zeros and -inf."""
    top = np.maximum(logits.max(axis=-1, keepdims=True, initial=-np.inf), sink)
    top = np.where(np.isneginf(top), 0.0, top)
    weights = np.exp(logits - top)
    total = weights.sum(axis=-1, keepdims=True) + np.exp(sink - top)
    with np.errstate(divide="ignore"):
        return weights / np.where(total == 0, 1.0, total), (top + np.log(total))[..., 0]


class Softmax:
    """Attention under one call's options, for each entry of its batch."""

    def __init__(self, scores: Scores, batch: int, q: Floats, k: Floats) -> None:
        (heads, dim), kv_heads = q.shape[-2:], k.shape[-2]
        if heads % kv_heads if kv_heads else heads:
            raise InvalidArgument(f"q's {heads} heads are no multiple of k's {kv_heads}")
        if scores.align not in ("bottom_right", "top_left"):
            raise InvalidArgument(
                f"align must be 'bottom_right' or 'top_left', not {scores.align!r}"
            )

        def read(name: str, default: float, *shape: int) -> Floats:
            value = getattr(scores, name)
            return stretched(name, default if value is None else value, shape).astype(np.float64)

        self._scores = scores
        self._scale = dim**-0.5 if scores.scale is None else scores.scale
        self._slopes = read("alibi_slopes", 0.0, batch, heads)
        self._factors = [read(f"{name}_scale", 1.0, batch, kv_heads) for name in "qkv"]
        self._sinks = read("sinks", -np.inf, heads)
        self._seed = read_seed(scores.seed) if probability("dropout", scores.dropout) else None

    def empty_lse(self, *shape: int) -> Floats:
        """The LSE of rows that see no key, of shape (..., heads, rows)."""
        return np.broadcast_to(self._sinks[:, None], shape).copy()

    def attend(self, entry: int, sequence: Sequence, out: Floats, lse: Floats) -> None:
        """Fills the first rows of out (rows, heads, value_dim) and lse (heads, rows)."""
        (queries, heads, _), (keys, kv_heads, _) = sequence.q.shape, sequence.k.shape
        if not heads or not keys:
            return
        # From here on, arrays are (kv_heads, group or 1, rows, columns).
        grouped = (kv_heads, heads // kv_heads)
        q_scale, k_scale, v_scale = (factor[entry].reshape(-1, 1, 1, 1) for factor in self._factors)
        q = sequence.q.swapaxes(0, 1).reshape(*grouped, queries, sequence.q.shape[2]) * q_scale
        k = sequence.k.swapaxes(0, 1)[:, None] * k_scale
        v = sequence.v.swapaxes(0, 1)[:, None] * v_scale
        step, every_head = max(1, _SCORES_AT_ONCE // (heads * keys)), slice(0, heads)
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            with np.errstate(invalid="ignore"):  # keys that no row sees may hold anything
                products = dot_products(q[:, :, rows], k).reshape(heads, -1, keys)
                logits = self._logits(products, entry, sequence, every_head, rows)
            weights, lse[:, rows] = normalize(logits, self._sinks[:, None, None])
            weights = self._dropped_out(weights, entry, every_head, rows)
            unseen = np.isneginf(logits.reshape(kv_heads, 1, -1, keys, 1).max(axis=2))
            mixed = weighted_sum(weights.reshape(*grouped, -1, keys), np.where(unseen, 0.0, v))
            out[rows] = mixed.reshape(heads, -1, v.shape[-1]).swapaxes(0, 1)

    def _logits(
        self, products: Floats, entry: int, sequence: Sequence, heads: slice, rows: slice
    ) -> Floats:
        """Of these heads and rows of a sequence, as (heads, rows, keys)."""
        scores, keys = self._scores, np.arange(len(sequence.k))
        first = len(keys) - len(sequence.q) if scores.align == "bottom_right" else 0
        positions = first + np.arange(rows.start, rows.stop)[:, None]
        offsets = keys - positions
        logits = self._scale * products
        if scores.softcap is not None:
            logits = scores.softcap * np.tanh(logits / scores.softcap)
        if scores.alibi_slopes is not None:
            logits = logits - self._slopes[entry, heads, None, None] * np.abs(offsets)
        left, right = (np.inf if side is None else side for side in scores.window)
        kept = (offsets >= -left) & (offsets <= (0 if scores.causal else right))
        if scores.chunk is not None:
            kept = kept & (keys // scores.chunk == positions // scores.chunk)
        kept = kept & sequence.pattern.keeps(heads, rows, keys)
        bias = None if sequence.bias is None else sequence.bias[heads, rows]
        if bias is not None and bias.dtype == np.bool_:
            kept = kept & bias
        elif bias is not None:
            logits = logits + bias.astype(np.float64)
        return np.where(kept, logits, -np.inf)

    def _dropped_out(self, weights: Floats, entry: int, heads: slice, rows: slice) -> Floats:
        """`weights` is (heads, rows, keys)."""
        if self._seed is None:
            return weights
        keys = slice(0, weights.shape[2])
        return weights * keep_factors(self._scores.dropout, self._seed, entry, heads, rows, keys)

    def attend_batch(
        self, sequences: list[Sequence], out_shape: tuple[int, ...], return_lse: bool
    ) -> Any:
        """The results for a (batch, seqlen, heads, value_dim) output."""
        batch, queries, heads, _ = out_shape
        out, lse = np.zeros(out_shape), self.empty_lse(batch, heads, queries)
        for entry, sequence in enumerate(sequences):
            self.attend(entry, sequence, out[entry], lse[entry])
        return (out, lse) if return_lse else out
