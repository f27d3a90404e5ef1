"""Gradients of attention over batched and packed sequences."""

from .._planning.backward.attention import plan_attention_backward, plan_attention_varlen_backward
from .declaration import planned_by
from .gradients import Gradients, name_gradients
from .parameters import (
    AlibiSlopes,
    Bias,
    BlockMask,
    CuSeqlens,
    Descale,
    Dropout,
    Gradient,
    KeyRanges,
    Keys,
    LikeLse,
    LikeOut,
    MaxSeqlen,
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


@planned_by(plan_attention_backward, first="q", finish=name_gradients)
def attention_backward(
    grad_out: LikeOut,
    q: Queries,
    k: Keys,
    v: Values,
    out: LikeOut,
    lse: LikeLse,
    *,
    grad_lse: LikeLse | None = None,
    deterministic: bool = False,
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
    return_grad_bias: bool = True,
    sm_margin: int = 0,
    grad_q: Gradient | None = None,
    grad_k: Gradient | None = None,
    grad_v: Gradient | None = None,
    grad_bias: Gradient | None = None,
    grad_sinks: Gradient | None = None,
    workspace: Workspace | None = None,
    stream: Stream | None = None,
) -> Gradients:
    """The gradients of a loss, given those of `attention`'s output and LSE.

    `out` and `lse` are what `attention` returned for these arrays and options. `grad_q` to
    `grad_sinks` are arrays to write instead of new ones. See docs/backward.md.
    """


@planned_by(plan_attention_varlen_backward, first="q", finish=name_gradients)
def attention_varlen_backward(
    grad_out: LikeOut,
    q: Queries,
    k: Keys,
    v: Values,
    out: LikeOut,
    lse: LikeLse,
    cu_seqlens_q: CuSeqlens,
    cu_seqlens_k: CuSeqlens,
    *,
    grad_lse: LikeLse | None = None,
    deterministic: bool = False,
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
    sm_margin: int = 0,
    grad_q: Gradient | None = None,
    grad_k: Gradient | None = None,
    grad_v: Gradient | None = None,
    grad_sinks: Gradient | None = None,
    workspace: Workspace | None = None,
    stream: Stream | None = None,
) -> Gradients:
    """`attention_backward` for `attention_varlen`. Paged keys have no gradient."""
