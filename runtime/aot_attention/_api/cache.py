"""Writing to a KV cache."""

from typing import Annotated, Any, TypeAlias

from .._planning.support.append import plan_append_kv, plan_store_kv
from .declaration import planned_by
from .kinds import Reads, Real, Updates
from .parameters import PER_KV_HEAD, CuSeqlens, PageTable, PerSequence
from .types import Array, Stream

_Divisor: TypeAlias = Annotated[float | Array, PER_KV_HEAD, Real("nonzero")]
_HeadDivisor: TypeAlias = Annotated[
    float | Array, Reads("kv_heads", broadcast=True), Real("nonzero")
]


@planned_by(plan_append_kv)
def append_kv(
    k: Annotated[Array, Reads("*rows kv_heads dim")],
    v: Annotated[Array, Reads("*rows kv_heads value_dim")],
    k_cache: Annotated[Array, Updates("*cache kv_heads dim")],
    v_cache: Annotated[Array, Updates("*cache kv_heads value_dim")],
    *,
    cache_seqlens: PerSequence,
    cu_seqlens: CuSeqlens | None = None,
    page_table: PageTable | None = None,
    cache_batch_idx: PerSequence | None = None,
    k_scale: _Divisor | None = None,
    v_scale: _Divisor | None = None,
    stream: Stream | None = None,
) -> Any:
    """Writes token i of each sequence to slot cache_seqlens + i, and returns (k_cache, v_cache).

    k and v are (batch, seqlen, kv_heads, dim), or (tokens, kv_heads, dim) with `cu_seqlens`. The
    caches are (batch, capacity, kv_heads, dim), or (pages, page_size, kv_heads, dim) with
    `page_table`. They receive value / scale, saturated if they are FP8. `cache_seqlens` is not
    advanced, and a write that has no valid slot is dropped. See docs/cache.md.
    """


@planned_by(plan_store_kv)
def store_kv(
    k: Annotated[Array, Reads("tokens kv_heads dim")],
    v: Annotated[Array, Reads("tokens kv_heads value_dim")],
    k_cache: Annotated[Array, Updates("pages page_size kv_heads dim")],
    v_cache: Annotated[Array, Updates("pages page_size kv_heads value_dim")],
    slots: Annotated[Array, Reads("stored_tokens")],
    *,
    k_scale: _HeadDivisor | None = None,
    v_scale: _HeadDivisor | None = None,
    k_scale_cache: Annotated[Array, Updates("pages page_size kv_heads groups")] | None = None,
    stream: Stream | None = None,
) -> Any:
    """Writes token i to slot slots[i] of the paged caches, and returns (k_cache, v_cache).

    k and v are (tokens, kv_heads, dim), and the caches are (pages, page_size, kv_heads, dim).
    `slots` is int32 or int64, (tokens,) or shorter, and holds page * page_size + offset. A slot
    that is negative or out of range is skipped. The caches receive value / scale, saturated if
    they are FP8. With `k_scale_cache`, float32 (pages, page_size, kv_heads, dim / 128), the call
    chooses a scale for each 128 values of each key, stores it there, and returns that array too.
    See docs/cache.md.
    """
