"""Random batches of requests against a cache, with NaN in every slot that they do not use."""

from typing import NamedTuple

import numpy as np

import checking
from checking import ints, paged
from device_views import poisoned
from model_like import GAUSSIAN, ModelLike

FUNCTION = "attention_with_kvcache"


class Batch(NamedTuple):
    lengths: tuple[int, ...]
    tokens: int = 1
    heads: int = 4
    kv_heads: int = 1
    dim: int = 64
    value_dim: int | None = None
    dtype: str = "bfloat16"
    kv_dtype: str | None = None
    page_size: int | None = None
    spare: int = 1  # slots after the longest request, or entries of the page table
    leftpad: tuple[int, ...] | None = None
    data: ModelLike = GAUSSIAN

    def draw(self, rng):
        """(q, k_cache, v_cache), and the keywords that say where the keys lie."""
        shape = (len(self.lengths), self.tokens, self.heads, self.dim)
        q = self.data.queries(rng, shape, self.dtype)
        keys = self._rows(rng, self.data.keys, self.dim)
        values = self._rows(rng, self.data.values, self.value_dim or self.dim)
        where = {"cache_seqlens": ints(*self.lengths)}
        if self.leftpad:
            where["cache_leftpad"] = ints(*self.leftpad)
        if self.page_size:
            k, v, table = paged(rng, [keys, values], self.page_size, spare_entries=self.spare)
            return (q, k, v), {**where, "page_table": table}
        return (q, self._stacked(keys), self._stacked(values)), where

    def check(self, rng, **options):
        operands, where = self.draw(rng)
        return checking.check(FUNCTION, *operands, **where, **options)

    def _rows(self, rng, draw, width):
        dtype = self.kv_dtype or self.dtype
        requests = [draw(rng, (length, self.kv_heads, width), dtype) for length in self.lengths]
        for rows, padding in zip(requests, self.leftpad or (), strict=False):
            rows[:padding] = np.nan
        return requests

    def _stacked(self, requests):
        shape = (len(requests), max(self.lengths) + self.spare, *requests[0].shape[1:])
        cache = poisoned(shape, requests[0].dtype)
        for slots, rows in zip(cache, requests, strict=True):
            slots[: len(rows)] = rows
        return cache


def families(result):
    return [kernel.family for kernel in result.kernels]


def keys_by_piece(call):
    """Zero queries make a piece's LSE the log of its number of keys."""
    start = call.plan._steps[0].arguments["partial_lses"].offset
    lses = call.kwargs["workspace"].numpy()[start:].view(np.float32)
    return np.rint(np.exp(lses[~np.isnan(lses)]))


def floats(rng, low, high, *shape):
    return rng.uniform(low, high, shape).astype(np.float32)
