"""Random host operands."""

from typing import NamedTuple

import numpy as np

from checking import offsets, paged
from model_like import GAUSSIAN, ModelLike


class Heads(NamedTuple):
    """All that describes q, k and v but their lengths."""

    heads: int = 1
    kv_heads: int = 1
    dim: int = 64
    value_dim: int | None = None
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    data: ModelLike = GAUSSIAN

    def _draw(self, rng, query_rows, key_rows, starts=(0,)):
        kv_dtype, data = self.kv_dtype or self.dtype, self.data
        return (
            data.queries(rng, (*query_rows, self.heads, self.dim), self.dtype),
            data.keys(rng, (*key_rows, self.kv_heads, self.dim), kv_dtype, starts),
            data.values(rng, (*key_rows, self.kv_heads, self.value_dim or self.dim), kv_dtype),
        )

    def batched(self, rng, queries, keys, batch=1):
        """q, k, v"""
        return self._draw(rng, (batch, queries), (batch, keys))

    def packed(self, rng, queries, keys):
        """q, k, v, cu_seqlens_q, cu_seqlens_k"""
        starts = offsets(*keys)
        return (*self._draw(rng, (sum(queries),), (sum(keys),), starts), offsets(*queries), starts)

    def paged(self, rng, queries, keys, page_size, spare_entries=1):
        """The same five, and the page table."""
        q, k, v, cu_seqlens_q, cu_seqlens_k = self.packed(rng, queries, keys)
        sequences = [np.split(array, cu_seqlens_k[1:-1]) for array in (k, v)]
        k, v, table = paged(rng, sequences, page_size, spare_entries=spare_entries)
        return (q, k, v, cu_seqlens_q, cu_seqlens_k), table


def factors(rng, *shape):
    """FP8 scales: none near 1, so that a forgotten or misplaced one shows."""
    return rng.choice([0.4, 0.6, 1.4], shape).astype(np.float32)


def slopes(rng, *shape):
    return rng.uniform(0.005, 0.1, shape).astype(np.float32)


def random_ranges(rng, *shape, keys):
    """Some are empty, and some reach outside the keys."""
    starts = rng.integers(-20, keys, shape)
    return np.stack([starts, starts + rng.integers(-5, keys // 2, shape)], -1).astype(np.int32)
