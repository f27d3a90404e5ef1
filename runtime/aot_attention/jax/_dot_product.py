"""`jax.nn.dot_product_attention`."""

from typing import Any

import jax
import jax.numpy as jnp

from .._api.forward import attention
from .._errors import InvalidArgument, Unsupported
from ._segments import segment_ranges


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: None = None,
    return_residual: bool = False,
    segment_ids: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, with its layouts and its top-left causal mask and window.

    A row whose keys are all masked gives zeros. `segment_ids` keeps each token to its own run of
    equal ids. The last four parameters are flax's. Linen passes only the keywords that a function
    names, so it would drop them silently if they were not here.
    """
    if dropout_rate and not deterministic:
        raise Unsupported(
            f"dropout_rate is {dropout_rate}, and this function has no dropout: "
            "use aot_attention.jax.flax_attention"
        )
    refuse_einsums(qk_attn_weights_einsum, attn_weights_value_einsum)
    if implementation is not None:
        raise Unsupported(f"implementation={implementation!r} names one of JAX's own: leave it out")
    query, key, value = (jnp.asarray(array) for array in (query, key, value))
    rows = query.shape[:-1]
    q, k, v = (array[None] if array.ndim == 3 else array for array in (query, key, value))
    window: Any = local_window_size
    results = attention(
        q,
        k,
        v,
        bias=combined_bias(bias, mask, q.dtype),
        seqused_q=None if query_seq_lengths is None else jnp.asarray(query_seq_lengths),
        seqused_k=None if key_value_seq_lengths is None else jnp.asarray(key_value_seq_lengths),
        scale=scale,
        causal=is_causal,
        align="top_left",
        window=window if isinstance(window, tuple | list) else (window, window),  # type: ignore[arg-type]
        key_ranges=ranges_of_segments(segment_ids, q, k),
        return_lse=return_residual,
    )
    if not return_residual:
        return results.reshape(*rows, v.shape[-1])
    out, lse = results
    residual = jax.lax.stop_gradient(lse).swapaxes(1, 2).reshape(rows).astype(out.dtype)
    return out.reshape(*rows, v.shape[-1]), residual


def refuse_einsums(*einsums: Any) -> None:
    if any(einsum is not None for einsum in einsums):
        raise Unsupported(
            "the kernels compute both products themselves: "
            "leave out qk_attn_weights_einsum and attn_weights_value_einsum"
        )


def ranges_of_segments(segment_ids: Any, q: Any, k: Any) -> Any:
    if segment_ids is None:
        return None
    ranges = segment_ranges(segment_ids)
    if not ranges.shape[-2:-1] == q.shape[1:2] == k.shape[1:2]:
        raise InvalidArgument(
            f"segment_ids has {ranges.shape[-2]} tokens, and must have as many as query {q.shape} "
            f"and key {k.shape} both do. For other keys than the queries' own, use key_ranges."
        )
    return ranges


def combined_bias(bias: Any, mask: Any, dtype: Any) -> Any:
    if mask is not None and (mask := jnp.asarray(mask)).dtype != bool:
        raise InvalidArgument(
            f"mask must be boolean, not {mask.dtype}. If it holds ones for the keys to keep and "
            "zeros for the rest, as flax's masks do, pass mask != 0. Only a mask of 0 and -inf, "
            "which is added to the scores, belongs in bias."
        )
    if bias is None:
        return mask
    bias = jnp.asarray(bias)
    bias = bias if bias.dtype == dtype else bias.astype(jnp.float32)
    return bias if mask is None else jnp.where(mask, bias, -jnp.inf)
