"""An `attention_fn` for flax's layers."""

import math
import warnings
from typing import Any

import jax.numpy as jnp

from .._api.forward import attention
from .._errors import InvalidArgument, Unsupported
from ._dot_product import combined_bias, ranges_of_segments, refuse_einsums


def flax_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    segment_ids: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Any:
    """flax's `dot_product_attention`, for linen and nnx. Arrays are (..., seqlen, heads, dim).

    Linen passes only the keywords that a function names, so each of its settings is named here.
    The softmax is always in float32, and products have all of their dtype's precision, so any
    `force_fp32_for_softmax` and `precision` are met.
    """
    refuse_einsums(qk_attn_weights_einsum, attn_weights_value_einsum)
    if module is not None:
        raise Unsupported("the attention weights are never stored: leave out sow_weights")
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    query, key, value = (jnp.asarray(array, dtype) for array in (query, key, value))
    batch = query.shape[:-3]
    if min(query.ndim, key.ndim, value.ndim) < 3 or {key.shape[:-3], value.shape[:-3]} != {batch}:
        raise InvalidArgument(
            f"query {query.shape}, key {key.shape} and value {value.shape} must be "
            "(..., seqlen, heads, dim), with the same leading axes"
        )
    dropout = 0.0 if deterministic else dropout_rate
    if dropout:
        _check_dropout(dropout_rng, broadcast_dropout)
    q, k, v = (x.reshape(math.prod(batch), *x.shape[-3:]) for x in (query, key, value))
    keep = None if mask is None else jnp.asarray(mask).astype(bool)
    out = attention(
        q,
        k,
        v,
        bias=_with_one_batch_axis(combined_bias(bias, keep, q.dtype), batch, 3),
        causal=is_causal,
        align="top_left",
        key_ranges=_with_one_batch_axis(ranges_of_segments(segment_ids, q, k), batch, 2),
        dropout=dropout,
        seed=dropout_rng if dropout else None,
    )
    return out.reshape(*query.shape[:-1], v.shape[-1])


def _check_dropout(rng: Any, is_broadcast: bool) -> None:
    if rng is None:
        raise InvalidArgument("dropout needs a dropout_rng, unless deterministic=True")
    if is_broadcast:
        warnings.warn(
            "broadcast_dropout=True asks for one dropout mask for all heads and sequences, but "
            "aot_attention draws one for each. Pass broadcast_dropout=False to accept that.",
            stacklevel=3,
        )


def _with_one_batch_axis(array: Any, batch: tuple[int, ...], rank: int) -> Any:
    """`rank` axes follow the batch's. An array that the whole batch shares is not repeated."""
    if array is None or array.ndim <= rank:
        return array
    outer, inner = array.shape[:-rank], array.shape[-rank:]
    if math.prod(outer) == 1:
        return array.reshape(inner)
    return jnp.broadcast_to(array, batch + inner).reshape(math.prod(batch), *inner)
