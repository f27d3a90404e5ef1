"""Segment ids, as the kernels' `key_ranges`."""

from typing import Any

import jax
import jax.numpy as jnp

from .._errors import InvalidArgument


def segment_ranges(segment_ids: Any) -> Any:
    """The `key_ranges` that keep each token to its own run of equal ids, along the last axis."""
    ids = jnp.asarray(segment_ids)
    if not ids.ndim or jnp.issubdtype(ids.dtype, jnp.inexact):
        raise InvalidArgument(
            f"segment_ids must be integers of shape (batch, seqlen), not {jax.typeof(ids)}"
        )
    axis, length = ids.ndim - 1, ids.shape[-1]
    tokens = jnp.arange(length, dtype=jnp.int32)
    starts = jnp.where(ids != jnp.roll(ids, 1, axis), tokens, 0)
    ends = jnp.where(ids != jnp.roll(ids, -1, axis), tokens + 1, length)
    return jnp.stack([jax.lax.cummax(starts, axis), jax.lax.cummin(ends, axis, reverse=True)], -1)
