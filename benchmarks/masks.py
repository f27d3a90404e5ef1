"""The masks group's patterns, as our arguments and as FlexAttention's."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .suite import MASK_BLOCK, Case


class Pattern(NamedTuple):
    """One of the two is given. The batch shares it."""

    key_ranges: Tensor | None = None  # (queries, 2)
    block_mask: Tensor | None = None  # (heads, row blocks, key blocks)

    def keeps(self, rows: Tensor, keys: int, heads: slice = slice(None)) -> Tensor:
        """Booleans that broadcast to (heads, rows, keys)."""
        columns = torch.arange(keys, device=rows.device)
        if self.block_mask is not None:
            return self.block_mask[heads][:, rows // MASK_BLOCK][..., columns // MASK_BLOCK]
        assert self.key_ranges is not None
        return (self.key_ranges[rows, :1] <= columns) & (columns < self.key_ranges[rows, 1:])


def draw_pattern(case: Case, device: str) -> Pattern:
    sq, sk = case.longest
    if case.kept_blocks:
        ranks = torch.rand(case.h, sq // MASK_BLOCK, sk // MASK_BLOCK, device=device)
        kept = ranks.topk(case.kept_blocks).indices
        return Pattern(block_mask=torch.zeros_like(ranks, dtype=torch.bool).scatter_(2, kept, True))
    if case.prefix:
        ranges = [(0, max(row + 1, case.prefix)) for row in range(sq)]
    else:
        ends = zip(accumulate(case.documents), case.documents, strict=True)
        ranges = [(end - length, end) for end, length in ends for _ in range(length)]
    return Pattern(key_ranges=torch.tensor(ranges, dtype=torch.int32, device=device))


def flex_block_mask(case: Case, pattern: Pattern) -> Any:
    """Each is made in the way that costs FlexAttention's kernels least."""
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    if pattern.block_mask is not None:
        blocks = pattern.block_mask[None].int()
        counts, indices = blocks.sum(-1).int(), blocks.argsort(descending=True, stable=True).int()
        # All are given as full blocks, which it does not mask.
        return BlockMask.from_kv_blocks(counts * 0, indices * 0, counts, indices, MASK_BLOCK)
    assert pattern.key_ranges is not None
    starts, prefix, causal = pattern.key_ranges[:, 0].contiguous(), case.prefix, case.causal

    def prefix_lm(_: Any, __: Any, row: Tensor, key: Tensor) -> Tensor:
        return (key <= row) | (key < prefix)

    def documents(_: Any, __: Any, row: Tensor, key: Tensor) -> Tensor:
        return (key >= starts[row]) & (key <= row) if causal else starts[row] == starts[key]

    rule = prefix_lm if prefix else documents
    return create_block_mask(rule, None, None, *case.longest, device=starts.device)
