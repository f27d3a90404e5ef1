"""Dropout's seed, as two int32 words on the device, so that a new one compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._api.axes import BATCH, HEADS
from .._planning.core.dropout import seed_offset


def words_of(seed: Any) -> Any:
    """Of a checked int, a key, or an integer array with no axes. Any other array is the words."""
    if isinstance(seed, int):
        return _split([seed])[0].view(np.int32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.vmap(_bits)(seed.ravel()).reshape(*seed.shape, 2)
    elif not seed.ndim and jnp.issubdtype(seed.dtype, jnp.integer):
        high = seed >> 32 if seed.dtype.itemsize == 8 else 0
        seed = jnp.stack([seed, high]).astype(jnp.uint32)
    return seed.view(np.int32) if seed.dtype == np.uint32 else seed


def shard_seed(words: Any, label: str, axes: tuple[str, ...], size: int) -> Any:
    """The seed with which a shard drops what the whole call would.

    These axes of the mesh divide the batch or the heads, of which each shard has `size`.
    """
    starts = range(0, size * jax.lax.axis_size(axes), size)
    offsets = [seed_offset(at * (label == BATCH), at * (label == HEADS)) for at in starts]
    offset = jnp.asarray(_split(offsets))[jax.lax.axis_index(axes)]
    low, high = words.view(np.uint32) + offset
    return jnp.stack([low, high + (low < offset[0])]).view(np.int32)


def _bits(key: Any) -> Any:
    return jax.random.bits(key, (2,), jnp.uint32)


def _split(numbers: list[int]) -> Any:
    return np.array([[number % 2**32, number >> 32] for number in numbers], np.uint32)
