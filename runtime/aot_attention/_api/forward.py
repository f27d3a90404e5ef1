"""Attention over batched and packed sequences."""

from typing import Any

from .._planning.forward.attention import plan_attention
from .._planning.serving import plan_attention_varlen
from .declaration import planned_by
from .parameters import (
    AlibiSlopes,
    Bias,
    BlockMask,
    CuSeqlens,
    Descale,
    Dropout,
    KeyRanges,
    Keys,
    Lse,
    MaxSeqlen,
    Out,
    PageTable,
    PerSequence,
    Queries,
    Scale,
    Seed,
    Sinks,
    Softcap,
    Values,
    Workspace,
)
from .types import Align, Stream, Window


@planned_by(plan_attention)
def attention(
    q: Queries,
    k: Keys,
    v: Values,
    *,
    bias: Bias | None = None,
    seqused_q: PerSequence | None = None,
    seqused_k: PerSequence | None = None,
    scale: Scale | None = None,
    causal: bool = False,
    align: Align = "bottom_right",
    window: Window = (None, None),
    chunk: int | None = None,
    key_ranges: KeyRanges | None = None,
    block_mask: BlockMask | None = None,
    mask_block: int = 128,
    dropout: Dropout = 0.0,
    seed: Seed | None = None,
    softcap: Softcap | None = None,
    alibi_slopes: AlibiSlopes | None = None,
    sinks: Sinks | None = None,
    q_scale: Descale | None = None,
    k_scale: Descale | None = None,
    v_scale: Descale | None = None,
    pack_gqa: bool | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Out | None = None,
    lse: Lse | None = None,
    workspace: Workspace | None = None,
    stream: Stream | None = None,
) -> Any:
    """softmax(scale * q kᵀ) v over a batch of sequences.

    q is (batch, seqlen_q, heads, dim), k is (batch, seqlen_k, kv_heads, dim) and v is
    (batch, seqlen_k, kv_heads, value_dim), with any strides. Returns the output,
    (batch, seqlen_q, heads, value_dim), and with `return_lse` also the float32 log-sum-exp,
    (batch, heads, seqlen_q). docs/api.md gives the meaning of each option.
    """


@planned_by(plan_attention_varlen)
def attention_varlen(
    q: Queries,
    k: Keys,
    v: Values,
    cu_seqlens_q: CuSeqlens,
    cu_seqlens_k: CuSeqlens | None,
    *,
    max_seqlen_q: MaxSeqlen | None = None,
    max_seqlen_k: MaxSeqlen | None = None,
    seqused_k: PerSequence | None = None,
    page_table: PageTable | None = None,
    num_splits: int | None = None,
    scale: Scale | None = None,
    causal: bool = False,
    align: Align = "bottom_right",
    window: Window = (None, None),
    chunk: int | None = None,
    key_ranges: KeyRanges | None = None,
    dropout: Dropout = 0.0,
    seed: Seed | None = None,
    softcap: Softcap | None = None,
    alibi_slopes: AlibiSlopes | None = None,
    sinks: Sinks | None = None,
    q_scale: Descale | None = None,
    k_scale: Descale | None = None,
    v_scale: Descale | None = None,
    pack_gqa: bool | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Out | None = None,
    lse: Lse | None = None,
    workspace: Workspace | None = None,
    stream: Stream | None = None,
) -> Any:
    """Attention over sequences packed end to end.

    q is (tokens, heads, dim), and sequence i owns its rows cu_seqlens_q[i] to cu_seqlens_q[i + 1].
    k and v are packed likewise or, with `page_table`, are (pages, page_size, kv_heads, dim);
    `cu_seqlens_k` may then be None if `seqused_k` gives the lengths. Returns the output,
    (tokens, heads, value_dim), and with `return_lse` also the float32 log-sum-exp,
    (heads, tokens). docs/api.md gives the meaning of each option.
    """
