"""A checked attention call, in the one form that every forward schedule plans from."""

from typing import NamedTuple

from ..._plan import Argument
from .view import View

UNBOUNDED = 2**30  # a window side that masks nothing; every length is below it


class Mask(NamedTuple):
    """The query at position p sees the keys from p - left to p + right. Causal is right = 0.

    Each of the other rules that is given hides further keys.
    """

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = True  # p = i + keys - queries; otherwise p = i
    chunk: int = 0  # Key j is seen if j // chunk == p // chunk. 0 is none, and 2^30 the most.
    key_ranges: View | None = None  # int32 (batch, rows, 2), with rows as in q
    block_mask: View | None = None  # boolean (batch, heads, row blocks, key blocks)
    mask_block: int = 128  # the side of block_mask's blocks

    @property
    def is_bounded(self) -> bool:
        """Whether there is a window, or the mask is causal."""
        return min(self.left, self.right) < UNBOUNDED

    @property
    def is_patterned(self) -> bool:
        """Whether there is a rule beyond the window."""
        return bool(self.chunk) or self.has_arrays

    @property
    def has_arrays(self) -> bool:
        return self.key_ranges is not None or self.block_mask is not None


class Dropout(NamedTuple):
    """The seed is a number or an array, and the other is absent."""

    rate: float  # as the caller gave it: above 0 and below 1
    seed: Argument = 0  # 64 bits
    seed_words: View | None = None  # (2,) of 32 bits, low first


class Factor(NamedTuple):
    """What stored values are multiplied by: a number, times a (batch, kv_heads) array if any."""

    number: Argument = 1.0
    array: View | None = None


class Scores(NamedTuple):
    scale: Argument
    softcap: Argument | None = None
    alibi_slopes: View | None = None  # (batch, heads)
    bias: View | None = None  # (batch, heads, queries, keys)
    sinks: View | None = None  # (heads,)
    q_scale: Factor = Factor()
    k_scale: Factor = Factor()
    v_scale: Factor = Factor()

    @property
    def modified(self) -> bool:
        """Whether a score is more than a scaled product."""
        return not (self.softcap is None and self.alibi_slopes is None and self.bias is None)


class Lengths(NamedTuple):
    """The device-side int32 vectors that say where each sequence lies."""

    cu_seqlens_q: View | None = None
    cu_seqlens_k: View | None = None
    seqused_q: View | None = None
    seqused_k: View | None = None  # also cache_seqlens
    cache_batch_idx: View | None = None
    cache_leftpad: View | None = None


class Problem(NamedTuple):
    """q, k, v and out are (batch, rows, heads, dim) and vectorized.

    A packed array is repeated along the batch axis with stride 0. Paged k and v are
    (pages, page_size, heads, dim). q and out are not empty; k and v may have no rows.
    """

    q: View
    k: View
    v: View
    out: View
    lse: View | None  # (batch, heads, rows)
    mask: Mask
    scores: Scores
    lengths: Lengths | None  # None when every sequence fills its rows
    page_table: View | None  # (batch, max_pages)
    pack_gqa: bool | None
    # Each sequence's keys are split at most this often, by its own lengths alone. With None, the
    # GPU splits them as suits the whole batch.
    most_splits: int | None = 1
    # Keys are taken in one order on a fixed grid of blocks, so that a token's bits depend only on
    # its query and the keys that it sees.
    is_invariant: bool = False
    dropout: Dropout | None = None
    # The sequences with up to this many queries are left to the decode kernel.
    skipped_tokens: int = 0

    @property
    def group(self) -> int:
        """Query heads to one KV head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def is_packed(self) -> bool:
        return self.lengths is not None and self.lengths.cu_seqlens_q is not None

    @property
    def key_capacity(self) -> int:
        """The most keys that one sequence can have."""
        pages = 1 if self.page_table is None else self.page_table.shape[1]
        return pages * self.k.shape[1] if self.k.shape[0] else 0

    @property
    def likely_most_tokens(self) -> int:
        """The most queries of one sequence, unless some packed sequences have none."""
        batch, rows = self.q.shape[:2]
        return max(rows - batch + 1, 1) if self.is_packed else rows

    def equal_tokens(self, most: int) -> int | None:
        """The queries of each packed sequence, if all could have the same number, up to `most`."""
        each, spare = divmod(self.q.shape[1], self.q.shape[0])
        return each if self.is_packed and not spare and 0 < each <= most else None

    def most_keys(self, tokens: int) -> int:
        """The most that this many neighbouring queries can see together."""
        mask = self.mask
        keys = min(self.key_capacity, mask.left + tokens + mask.right)
        return min(keys, tokens + 2 * (mask.chunk - 1)) if mask.chunk else keys

    def without_empty_pages(self) -> "Problem":
        """Unpaged and with no keys, if its pages can hold none.

        An empty table may have a null address, which kernels take to mean that there are no pages.
        """
        if self.page_table is None or self.key_capacity:
            return self
        k, v = (x._replace(shape=(self.q.shape[0], 0, *x.shape[2:])) for x in (self.k, self.v))
        return self._replace(k=k, v=v, page_table=None)
