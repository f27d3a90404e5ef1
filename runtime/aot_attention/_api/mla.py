"""Multi-head latent attention against a cache: to all its rows, or to chosen ones."""

from typing import Annotated, Any, TypeAlias

from .._planning.mla.decode import plan_mla_decode
from .._planning.mla.sparse import plan_sparse_mla
from .declaration import planned_by
from .kinds import Reads, Real, Writes
from .parameters import CuSeqlens, Lse, Out, PageTable, PerSequence, Scale, Sinks, Workspace
from .types import Array, Stream

_RopeScale: TypeAlias = Annotated[float | Array, Reads("_ _ _", broadcast=True), Real()]
_LatentScale: TypeAlias = Annotated[float | Array, Reads("*cache groups", broadcast=True), Real()]
_PagedLatentScale: TypeAlias = Annotated[
    float | Array, Reads("pages page_size groups", broadcast=True), Real()
]


@planned_by(plan_mla_decode)
def mla_decode(
    q_latent: Annotated[Array, Reads("*rows heads value_dim")],
    q_rope: Annotated[Array, Reads("*rows heads rope_dim")] | None,
    latent_cache: Annotated[Array, Reads("*cache value_dim")],
    rope_cache: Annotated[Array, Reads("*cache rope_dim")] | None,
    *,
    scale: Scale,
    cache_seqlens: PerSequence | None = None,
    page_table: PageTable | None = None,
    cu_seqlens_q: CuSeqlens | None = None,
    causal: bool = False,
    sinks: Sinks | None = None,
    latent_scale: _LatentScale | None = None,
    rope_scale: _RopeScale | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Out | None = None,
    lse: Lse | None = None,
    workspace: Workspace | None = None,
    stream: Stream | None = None,
) -> Any:
    """softmax(scale * (q_latent latentᵀ + q_rope ropeᵀ)) latent, with one cache for all heads.

    The queries are (batch, seqlen_q, heads, width), or (tokens, heads, width) with `cu_seqlens_q`.
    The caches are (batch, capacity, width) or, with `page_table`, (pages, page_size, width), and
    may be FP8. The latent is 512 or 256 wide, and the rotary part 64 or None. Returns the output,
    shaped like q_latent, and with `return_lse` also the float32 log-sum-exp, (batch, heads,
    seqlen_q) or (heads, tokens). docs/mla.md gives the meaning of each option.
    """


@planned_by(plan_sparse_mla)
def sparse_mla(
    q_latent: Annotated[Array, Reads("tokens heads value_dim")],
    q_rope: Annotated[Array, Reads("tokens heads rope_dim")] | None,
    latent_cache: Annotated[Array, Reads("pages page_size value_dim")],
    rope_cache: Annotated[Array, Reads("pages page_size rope_dim")] | None,
    indices: Annotated[Array, Reads("tokens slots")],
    counts: Annotated[Array, Reads("tokens")] | None = None,
    *,
    scale: Scale,
    sinks: Sinks | None = None,
    latent_scale: _PagedLatentScale | None = None,
    rope_scale: _RopeScale | None = None,
    return_lse: bool = False,
    sm_margin: int = 0,
    out: Annotated[Array, Writes("tokens heads value_dim")] | None = None,
    lse: Annotated[Array, Writes("heads tokens", "float32")] | None = None,
    workspace: Workspace | None = None,
    stream: Stream | None = None,
) -> Any:
    """Latent attention of each token to the rows of a paged cache that its `indices` name.

    The queries are (tokens, heads, width) and the caches (pages, page_size, width), as in
    `mla_decode`. `indices` is int32 (tokens, slots), and holds page * page_size + offset. Only the
    first `counts` (tokens,) are read, and a negative or out-of-range one is skipped. Returns the
    output, shaped like q_latent, and with `return_lse` also the float32 log-sum-exp, (heads,
    tokens). See docs/mla.md.
    """
