"""What `return_attn_probs` gives with dropout: each weight, negated if it was dropped.

As in FlashAttention, this is for tests, takes memory that grows with seqlen², and is empty without
dropout.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._errors import Unsupported
from ...torch import _functions

_ROUNDING = 128  # FlashAttention rounds both lengths up to a multiple of this.
_PROBE_DIM = 64


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys' weights are relative to the same maximum. Here it is all of a row's."""
    return 2**31 - 1


def of_batch(q: Tensor, k: Tensor, options: dict[str, Any], lengths: Any = None) -> Tensor:
    """exp(score - the row's largest), of shape (batch, heads, seqlen_q, seqlen_k), rounded up."""
    if "dropout" not in options:
        return q.new_empty(0)
    scores = _scores(q.detach(), k.detach(), options, *(lengths or (q.shape[1], k.shape[1])))
    weights = (scores - scores.amax(-1, keepdim=True)).exp() if k.shape[1] else scores
    # A weight that became zero would lose its sign.
    weights = weights.clamp(min=torch.finfo(q.dtype).tiny).to(q.dtype)
    signed = torch.where(_kept(q, k, options), weights, -weights).masked_fill(scores.isneginf(), 0)
    return pad(signed, (0, -k.shape[1] % _ROUNDING, 0, -q.shape[1] % _ROUNDING))


def of_packed(q: Tensor, k: Tensor, offsets: Any, longest: Any, options: dict[str, Any]) -> Tensor:
    """`offsets` and `longest` are pairs, for the queries and the keys."""
    if "dropout" not in options:
        return q.new_empty(0)
    if options["page_table"] is not None:
        raise Unsupported("with dropout, the probabilities of paged keys cannot be returned")
    lengths = [each.diff() for each in offsets]
    padded = []
    for x, starts, counts, limit in zip((q, k), offsets, lengths, longest, strict=True):
        rows = torch.arange(int(counts.max() if limit is None else limit), device=x.device)
        padded.append(x[(starts[:-1, None] + rows).clamp(max=len(x) - 1)])
    if options["seqused_k"] is not None:
        lengths[1] = options["seqused_k"]
    return of_batch(padded[0], padded[1], options, [each.view(-1, 1, 1, 1) for each in lengths])


def _scores(q: Tensor, k: Tensor, options: dict[str, Any], queries: Any, keys: Any) -> Tensor:
    """-inf where a key is hidden."""
    scale, softcap, slopes = options["scale"], options["softcap"], options["alibi_slopes"]
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    with torch.autocast(q.device.type, enabled=False):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float())
    scores *= q.shape[3] ** -0.5 if scale is None else scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    row = torch.arange(q.shape[1], device=q.device)[:, None]
    column = torch.arange(k.shape[1], device=q.device)
    behind = row + keys - queries - column
    if slopes is not None:
        scores -= slopes[..., None, None] * behind.abs()
    is_seen = (row < queries) & (column < keys)
    left, right = options["window"]
    if left is not None:
        is_seen = is_seen & (behind <= left)
    if options["causal"] or right is not None:
        is_seen = is_seen & (-behind <= (0 if options["causal"] else right))
    return scores.masked_fill(~is_seen, -torch.inf)


def _kept(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """Asks the kernels, whose choice depends only on the seed and on a weight's place.

    With equal scores, and values that are columns of the identity, the output is the weights.
    """
    (batch, queries, heads), keys = q.shape[:3], k.shape[1]
    zero = q.new_zeros(_PROBE_DIM, dtype=torch.bfloat16)
    blank = zero.expand(batch, queries, heads, -1), zero.expand(batch, keys, 1, -1)
    kept = q.new_empty((batch, heads, queries, keys), dtype=torch.bool)
    for first in range(0, keys, _PROBE_DIM):
        v = zero.new_zeros(keys, _PROBE_DIM)
        v.diagonal(-first).fill_(1)
        weights = _functions.attention(
            *blank, v[:, None].expand(batch, -1, -1, -1), dropout=options["dropout"],
            seed=options["seed"],
        )  # fmt: skip
        kept[..., first : first + _PROBE_DIM] = weights.transpose(1, 2)[..., : keys - first] > 0
    return kept
