"""Inputs for the nsa group, and the rows that its functions should return."""

from typing import NamedTuple

import torch
from torch import Tensor

from .suite import Case

BLOCK, SLOTS, LENGTH, STRIDE, WINDOW = 64, 16, 32, 16, 512
_FIRST_BLOCKS, _RECENT_BLOCKS = 1, 2


class Selection(NamedTuple):
    block_indices: Tensor  # for selected_attention
    gates: Tensor  # for the whole operator


def draw_selection(case: Case, device: str) -> Selection:
    """Each token's own block, the first, and distinct random earlier ones.

    Runs of `shared_by` tokens have the same `shared_blocks` of those, and draw the others alone.
    """
    batch, tokens = len(case.requests), case.longest.sq
    own = (torch.arange(tokens, device=device) // BLOCK)[:, None, None]
    blocks = torch.arange(max(-(-tokens // BLOCK), SLOTS), device=device)

    def priorities(rows: int) -> Tensor:
        return torch.rand(batch, rows, case.hk, len(blocks), device=device)

    ranks = priorities(tokens)
    if case.shared_blocks:
        run = case.shared_by
        common = priorities(-(-tokens // run)).masked_fill_(
            (blocks == 0) | (blocks >= own[::run]), 0
        )
        picked = common.topk(case.shared_blocks).indices.repeat_interleave(run, 1)[:, :tokens]
        ranks.scatter_(-1, picked, 2.0)
    ranks.masked_fill_((blocks == 0) | (blocks == own), 3.0)
    best = ranks.masked_fill_(blocks > own, -1.0).topk(SLOTS)
    indices = best.indices.masked_fill_(best.values < 0, -1).int()
    return Selection(indices, torch.rand(batch, tokens, case.h, 3, device=device))


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The output and weights, for q (rows, hk, group, d) and `visible` (hk or 1, rows, keys)."""
    scores = torch.einsum("ihgd,jhd->hgij", q, k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill_(~visible[:, None], -torch.inf).softmax(-1).nan_to_num_(0.0)
    return torch.einsum("hgij,jhd->ihgd", weights, v).flatten(1, 2), weights


def attend_selected(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    """`indices` is (rows, hk, slots)."""
    keys = torch.arange(len(k), device=k.device)
    is_chosen = (indices.transpose(0, 1)[..., None] == keys // BLOCK).any(2)
    return attend(q, k, v, is_chosen & (keys <= rows[:, None]))[0]


def attend_whole(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, gates: Tensor) -> Tensor:
    """NSA with mean-pooled keys, which are rounded as the operator's are."""
    pooled_k, pooled_v = (x.unfold(0, LENGTH, STRIDE).mean(-1).to(x.dtype).float() for x in (k, v))
    k, v = k.float(), v.float()
    starts = torch.arange(len(pooled_k), device=k.device) * STRIDE
    compressed, weights = attend(
        q, pooled_k, pooled_v, (starts + LENGTH - 1 <= rows[:, None])[None]
    )

    blocks = torch.arange(max(-(-len(k) // BLOCK), SLOTS), device=k.device)
    overlaps = (starts[:, None] < (blocks + 1) * BLOCK) & (
        starts[:, None] + LENGTH > blocks * BLOCK
    )
    scores, own = weights.sum(1) @ overlaps.float(), rows[:, None] // BLOCK
    scores.masked_fill_((blocks < _FIRST_BLOCKS) | (blocks > own - _RECENT_BLOCKS), torch.inf)
    indices = scores.masked_fill_(blocks > own, -1.0).topk(SLOTS).indices.transpose(0, 1)

    behind = rows[:, None] - torch.arange(len(k), device=k.device)
    window = attend(q, k, v, ((behind >= 0) & (behind < WINDOW))[None])[0]
    branches = torch.stack([compressed, attend_selected(q, k, v, rows, indices), window], -1)
    return (branches * gates[:, :, None]).sum(-1)
