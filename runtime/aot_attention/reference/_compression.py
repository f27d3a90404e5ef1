"""Compressed keys within one sequence: pooling, attention, and the choice of blocks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import Floats
from ._softmax import Scores, Sequence
from ._sparse import attend


class Compression(NamedTuple):
    length: int
    stride: int

    def rows(self, keys: int) -> int:
        """The blocks that are complete in this many keys."""
        return max((keys - self.length) // self.stride + 1, 0)

    def pool(self, keys: Floats) -> Floats:
        pooled = np.zeros((self.rows(len(keys)), *keys.shape[1:]))
        for row in range(len(pooled)):
            pooled[row] = keys[row * self.stride :][: self.length].mean(axis=0)
        return pooled

    def visible(self, sequence: Sequence, keys: int) -> NDArray[np.bool_]:
        """(queries, compressed rows), for a sequence of `keys` uncompressed keys."""
        positions = np.arange(keys - len(sequence.q), keys)
        return np.arange(len(sequence.k)) * self.stride + self.length - 1 <= positions[:, None]

    def attend(self, sequence: Sequence, keys: int, scale: float | None) -> tuple[Floats, Floats]:
        visible = self.visible(sequence, keys)
        mask = np.broadcast_to(visible, (sequence.q.shape[1], *visible.shape))
        return attend(sequence._replace(bias=mask), Scores(scale))


class Choice(NamedTuple):
    compression: Compression
    block_size: int
    num_blocks: int
    first_blocks: int
    recent_blocks: int

    def scores(self, sequence: Sequence, keys: int, lse: Floats, scale: float | None) -> Floats:
        """(queries, kv_heads, blocks), from an LSE of (queries, heads).

        A forced block scores inf, and one that begins after the query -inf.
        """
        (queries, heads, dim), (rows, kv_heads, _) = sequence.q.shape, sequence.k.shape
        blocks = np.arange(-(-keys // self.block_size))
        starts = np.arange(rows)[:, None] * self.compression.stride
        overlaps = (starts < (blocks + 1) * self.block_size) & (
            starts + self.compression.length > blocks * self.block_size
        )
        visible = self.compression.visible(sequence, keys)
        scores = np.zeros((queries, kv_heads, len(blocks)))
        for head in range(heads):
            kv_head = head * kv_heads // heads
            with np.errstate(invalid="ignore"):  # rows that no query sees may hold anything
                logits = sequence.q[:, head] @ sequence.k[:, kv_head].T
                logits = logits * (dim**-0.5 if scale is None else scale) - lse[:, head, None]
            scores[:, kv_head] += np.exp(np.where(visible, logits, -np.inf)) @ overlaps
        own = np.arange(keys - queries, keys)[:, None, None] // self.block_size
        is_forced = (blocks < self.first_blocks) | (blocks > own - self.recent_blocks)
        return np.where(blocks > own, -np.inf, np.where(is_forced, np.inf, scores))

    def best(self, scores: Floats) -> NDArray[Any]:
        """In ascending order, then -1. Of equal scores the earlier block wins."""
        indices = np.full((*scores.shape[:2], self.num_blocks), -1, np.int32)
        for place in np.ndindex(*scores.shape[:2]):
            ranked = np.argsort(-scores[place], kind="stable")[: self.num_blocks]
            chosen = np.sort(ranked[scores[place][ranked] > -np.inf])
            indices[place][: len(chosen)] = chosen
        return indices
