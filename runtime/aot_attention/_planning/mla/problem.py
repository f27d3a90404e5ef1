"""A checked call of `mla_decode` or `sparse_mla`."""

from typing import NamedTuple

from ..core.problem import Factor
from ..core.view import View

LATENTS, ROTARY = (512, 256), 64  # the widths that the kernels take
SCALE_GROUP = 128  # latent values that share one of a row's scales
UNIT = Factor(1.0, None)


class Cache(NamedTuple):
    """Its arrays start with (pages, page_size), and are vectorized."""

    latent: View
    rope: View | None
    latent_scale: Factor = UNIT  # Its array has one element.
    rope_scale: Factor = UNIT
    group_scales: View | None = None

    @property
    def is_plain(self) -> bool:
        """Whether its values are used as they lie."""
        is_narrow = any(view and view.item_bytes == 1 for view in (self.latent, self.rope))
        return not is_narrow and self.latent_scale == self.rope_scale == UNIT


class LatentProblem(NamedTuple):
    """Its queries and output are (batch, tokens, heads, width), vectorized and not empty.

    Packed sequences all have the same tokens, with a batch stride of 0. In a sparse problem each
    token is an entry of the batch, `page_table` has its indices, and `lengths` their count.
    """

    q_latent: View
    q_rope: View | None
    cache: Cache
    out: View
    lse: View | None  # (batch, heads, tokens)
    sinks: View | None
    lengths: View | None
    page_table: View | None
    cu_seqlens_q: View | None = None
    causal: bool = False
    splits: int | None = None
    is_sparse: bool = False

    @property
    def capacity(self) -> int:
        """The most keys that a request can have."""
        pages, page_size, _ = self.cache.latent.shape
        if not pages or not page_size:
            return 0
        entries = 1 if self.page_table is None else self.page_table.shape[1]
        return entries if self.is_sparse else entries * page_size
