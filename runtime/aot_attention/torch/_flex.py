"""FlexAttention's `BlockMask`, as arguments of `attention`."""

from collections.abc import Iterator
from typing import Any

import torch

from .._planning.core.builder import ceil_div

_SCORES_AT_ONCE = 2**25


def from_flex_mask(mask: Any) -> dict[str, Any]:
    """The keyword arguments with which `attention` keeps the keys that this `BlockMask` keeps.

    They are `key_ranges`, a `block_mask` or both, where those are enough. Otherwise they include a
    boolean `bias` with an element for each score. It evaluates the whole mask and waits for the
    GPU, so call it once for each mask, as `create_block_mask` is. See docs/flex_attention.md.
    """
    side = 128 if all(size % 128 == 0 for size in mask.BLOCK_SIZE) else 64
    keys = torch.arange(mask.seq_lengths[1], device=mask.kv_indices.device)
    ranges, blocks = [], []
    ranges_suffice = blocks_suffice = both_suffice = True
    for kept in _stripes(mask, side):
        seen = kept.any(1).byte()  # by any head
        start, end = seen.argmax(-1), (len(keys) - seen.flip(-1).argmax(-1)) * seen.amax(-1)
        ranges.append(torch.stack([start, end], -1).int())
        padded = torch.nn.functional.pad(kept, (0, -len(keys) % side, 0, -kept.shape[2] % side))
        blocks.append(padded.unflatten(3, (-1, side)).any(4).unflatten(2, (-1, side)).any(3))
        in_range = ((start[..., None] <= keys) & (keys < end[..., None]))[:, None].expand_as(kept)
        in_block = blocks[-1][:, :, torch.arange(kept.shape[2]) // side][..., keys // side]
        ranges_suffice = ranges_suffice and kept.equal(in_range)
        blocks_suffice = blocks_suffice and kept.equal(in_block)
        both_suffice = both_suffice and kept.equal(in_range & in_block)
    by_range = {"key_ranges": torch.cat(ranges, 1)}
    by_block = {"block_mask": torch.cat(blocks, 2), "mask_block": side}
    if ranges_suffice or blocks_suffice:
        return by_range if ranges_suffice else by_block
    return by_block | (
        by_range if both_suffice else {"bias": torch.cat([*_stripes(mask, side)], 2)}
    )


def _stripes(mask: Any, side: int) -> Iterator[torch.Tensor]:
    """The mask as (batch, heads, rows, keys), a few blocks of rows at a time.

    As in FlexAttention's kernels, `mask_mod` counts only in the blocks that are listed as partial.
    """
    from torch.nn.attention.flex_attention import create_mask

    batch, heads, queries, key_count = mask.shape
    device, (row_side, key_side) = mask.kv_indices.device, mask.BLOCK_SIZE
    columns = torch.arange(key_count, device=device) // key_side
    partial = _listed(mask.kv_num_blocks, mask.kv_indices, ceil_div(key_count, key_side))
    if mask.full_kv_indices is None:
        full = torch.zeros_like(partial)
    else:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices, partial.shape[-1])
    step = side * ceil_div(_SCORES_AT_ONCE, side * batch * heads * key_count)
    for first in range(0, queries, step):
        rows = torch.arange(first, min(first + step, queries), device=device) // row_side
        rule = _from_row(mask.mask_mod, first)
        kept = create_mask(rule, batch, heads, len(rows), key_count, device)
        yield full[:, :, rows][..., columns] | partial[:, :, rows][..., columns] & kept


def _from_row(mask_mod: Any, first: int) -> Any:
    return lambda entry, head, row, key: mask_mod(entry, head, row + first, key)


def _listed(counts: torch.Tensor, indices: torch.Tensor, width: int) -> torch.Tensor:
    """Booleans for each row's `width` blocks, from the first `counts` of its indices."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    listed = is_used.new_zeros(*indices.shape[:-1], width + 1)  # The last takes the unused ones.
    return listed.scatter_(-1, indices.long().where(is_used, width), True)[..., :width]
