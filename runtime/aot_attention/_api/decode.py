"""Attention against a KV cache."""

from typing import Annotated, Any

from .._planning.decode.kvcache import plan_attention_with_kvcache
from .declaration import planned_by
from .kinds import Reads
from .parameters import (
    AlibiSlopes,
    Descale,
    Lse,
    Out,
    PageTable,
    PerSequence,
    Queries,
    Scale,
    Sinks,
    Softcap,
    Workspace,
)
from .types import Align, Array, Stream, Window


@planned_by(plan_attention_with_kvcache)
def attention_with_kvcache(
    q: Queries,
    k_cache: Annotated[Array, Reads("*cache kv_heads dim")],
    v_cache: Annotated[Array, Reads("*cache kv_heads value_dim")],
    *,
    cache_seqlens: PerSequence | None = None,
    page_table: PageTable | None = None,
    cache_batch_idx: PerSequence | None = None,
    cache_leftpad: PerSequence | None = None,
    num_splits: int | None = None,
    scale: Scale | None = None,
    causal: bool = False,
    align: Align = "bottom_right",
    window: Window = (None, None),
    chunk: int | None = None,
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
    """Attention of each request's queries to its keys from `cache_leftpad` to `cache_seqlens`.

    q is (batch, seqlen_q, heads, dim). The caches are (batch, capacity, kv_heads, dim) or, with
    `page_table`, (pages, page_size, kv_heads, dim); they are neither copied nor written. Returns
    the output, (batch, seqlen_q, heads, value_dim), and with `return_lse` also the float32
    log-sum-exp, (batch, heads, seqlen_q). docs/serving.md gives the meaning of each option.
    """
