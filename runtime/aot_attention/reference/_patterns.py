"""The masks that are arrays: key ranges and block masks."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._arrays import Floats, stretched


class Pattern(NamedTuple):
    """One sequence's part of them."""

    key_ranges: NDArray[Any] | None = None  # (queries, 2)
    block_mask: NDArray[Any] | None = None  # (heads, row blocks, key blocks)
    mask_block: int = 128

    def keeps(self, heads: slice, rows: slice, keys: NDArray[Any]) -> Any:
        """Booleans that broadcast to (heads, rows, keys)."""
        kept: Any = True
        if self.key_ranges is not None:
            kept = (self.key_ranges[rows, :1] <= keys) & (keys < self.key_ranges[rows, 1:])
        if self.block_mask is not None:
            row_blocks = np.arange(rows.start, rows.stop)[:, None] // self.mask_block
            kept = kept & self.block_mask[heads][:, row_blocks, keys // self.mask_block]
        return kept


def batched_patterns(
    q: Floats, k: Floats, key_ranges: Any, block_mask: Any, mask_block: int
) -> list[Pattern]:
    batch, queries, heads, _ = q.shape
    blocks = (batch, heads, -(-queries // mask_block), -(-k.shape[1] // mask_block))
    ranges, masks = (
        [None] * batch if array is None else stretched(name, array, shape)
        for name, array, shape in (
            ("key_ranges", key_ranges, (batch, queries, 2)),
            ("block_mask", block_mask, blocks),
        )
    )
    return [Pattern(ranges[i], masks[i], mask_block) for i in range(batch)]


def packed_pattern(q: Floats, key_ranges: Any, rows: slice) -> Pattern:
    if key_ranges is None:
        return Pattern()
    return Pattern(stretched("key_ranges", key_ranges, (len(q), 2))[rows])
