"""What both schedules do with a thread's two query rows: scale, mask, normalise and store them.

A request's rows are its tokens times its heads, heads innermost. `row` is a thread's first; its
other row is 8 further on.
"""

from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute, select_

from aot_build.declaration import Parameters

from ..common.arrays import address_in, load_any_float
from ..common.compact_partials import store_compact
from ..common.mask import Mask, Span, keep_columns
from ..common.merge import add_sink
from ..common.parameters import Group
from ..common.scales import positive_scale, sign_of
from ..common.softmax import Softmax
from ..common.split_kv import partial_addresses
from ..hardware import memory, ptx
from ..hardware.formats import pack_result
from ..hardware.fragments import THREAD_ROWS, column_offset, first_column, row_length
from ..hardware.ptx import as_float, select
from .work import Split

# A cache's values are multiplied by its number, and by the float32 at its address if it has one.
CACHE_SCALES: Group = {
    "latent_scale": "f32",
    "latent_scales": "address",
    "rope_scale": "f32",
    "rope_scales": "address",
}
_ONE = 0x3F800000  # the bits of 1.0
_LEAST_ROPE_SHARE = 2.0**-40


class Scales(NamedTuple):
    """A score is `score` * (`ratio` * the latents' product + the rotary one)."""

    score: Float32
    ratio: Float32
    output: Float32

    @staticmethod
    def plain(p: Parameters) -> "Scales":
        return Scales(p.scale, Float32(1.0), Float32(1.0))

    @staticmethod
    def of_caches(p: Parameters) -> "Scales":
        """A rotary scale of zero is raised to one that is lost beside the latent scale."""
        latent, rope = _cache_scale(p, "latent"), _cache_scale(p, "rope")
        least = ptx.absolute(latent) * _LEAST_ROPE_SHARE
        rope = select(p.rope_bytes == 0, latent, select(ptx.absolute(rope) < least, least, rope))
        ratio = select(rope == latent, Float32(1.0), ptx.exact_quotient(latent, rope))
        return Scales(p.scale * rope, ratio, latent)


def _cache_scale(p: Parameters, name: str) -> Float32:
    address = getattr(p, f"{name}_scales")
    (word,) = memory.load_bytes(address, 4, address != 0, _ONE)
    return getattr(p, f"{name}_scale") * as_float(word)


def end_of_plain_keys(p: Parameters, split: Split, scale: Float32) -> Int32:
    """A block that ends here or earlier does not need `adjust_scores`."""
    return select(scale > 0, _keys_of(p, split, Int32(0)).end, 0)


def _keys_of(p: Parameters, split: Split, token: Int32) -> Span:
    """The tokens are the request's last, so a right side of their number hides nothing."""
    mask = Mask(right=select(p.causal == 0, split.tokens, 0))
    return mask.keys_of(split.length - split.tokens + token, split.length)


def adjust_scores(
    p: Parameters, split: Split, scale: Float32, row: Int32, key: Int32, scores: cute.Tensor
) -> None:
    """Gives the block from `key` the scale's sign, and masks it."""
    sign = Float32(sign_of(scale))
    for r in THREAD_ROWS:
        scores[r, None].store(scores[r, None].load() * sign)
        token, _ = ptx.divide(row + 8 * r, p.heads)
        keep_columns(scores, r, Span(Int32(0), _keys_of(p, split, token).end - key))


def skip_keys(scores: cute.Tensor, found: list[Int32]) -> None:
    """Hides the keys whose bits are clear in `found`, which has a word for every 32 keys."""
    own = [word >> first_column() for word in found]
    for i in range(row_length(scores)):
        word, bit = divmod(column_offset(i), 32)
        is_found = (own[word] & (1 << bit)) != 0
        for r in THREAD_ROWS:
            scores[r, i] = select(is_found, scores[r, i], -Float32.inf)


def finish_rows(
    p: Parameters,
    split: Split,
    scales: Scales,
    row: Int32,
    softmax: Softmax,
    stores_lse: Boolean | bool = True,
) -> list[Float32]:
    """Stores the rows' LSEs, and returns the factors that normalise their outputs."""
    factors = []
    for r in THREAD_ROWS:
        total, lse = softmax.finish(r, positive_scale(scales.score))
        token, head = ptx.divide(row + 8 * r, p.heads)
        is_blank = total == 0.0
        factor = select(is_blank, Float32(0.0), ptx.reciprocal(total) * scales.output)
        factor, lse = _with_sink(p, split, head, factor, select(~is_blank, lse, -Float32.inf))
        factors.append(factor)
        final = address_in(p, "lse", 4, batch=split.batch, head=head, row=split.first_token + token)
        _, partial = partial_addresses(p, split.slot, row + 8 * r)
        is_wanted = (token < split.tokens) & ((split.slot >= 0) | (p.lse != 0))
        memory.store(
            Int64(select_(split.slot >= 0, partial, final)),
            lse,
            where=is_wanted & (first_column() == 0) & stores_lse,
        )
    return factors


@cute.jit
def _with_sink(
    p: Parameters, split: Split, head: Int32, factor: Float32, lse: Float32
) -> tuple[Float32, Float32]:
    """A request's first split carries its sinks."""
    if (p.sinks != 0) & (split.first_key == 0):
        share, lse = add_sink(lse, load_any_float(p, "sinks", head=head))
        factor *= share
    return factor, lse


class Results(NamedTuple):
    """A warp's sums from `column` on, and the factors that normalise a thread's two rows."""

    column: Int32
    sums: cute.Tensor
    factors: list[Float32]


@cute.jit
def store_rows(dtype: Constexpr, p: Parameters, split: Split, row: Int32, results: Results) -> None:
    """Stores them as the output, or as a partial result. Fixed splits keep float32."""
    if split.slot < 0:
        _store_rounded(dtype, p, split, row, results)
    elif p.splits == 0:
        _store_compact(p, split, row, results)
    else:
        _store_partial(p, split, row, results)


def _store_rounded(dtype: str, p: Parameters, split: Split, row: Int32, results: Results) -> None:
    """Neighbouring lanes trade pairs, so that a row's four lanes fill a 32-byte sector."""
    column, sums, factors = results
    lane = cute.arch.lane_idx()
    is_odd = (lane & 1) == 1
    column = column + (lane & 1) * 8 + (lane & 2) * 2
    for r in THREAD_ROWS:
        token, head = ptx.divide(row + 8 * r, p.heads)
        address = address_in(
            p, "out", 2, batch=split.batch, row=split.first_token + token, head=head
        )
        address += Int64(column) * 2
        for i in range(0, row_length(sums), 4):
            values = [sums[r, i + j] * factors[r] for j in range(4)]
            left, right = pack_result(dtype, *values[:2]), pack_result(dtype, *values[2:])
            traded = Int32(cute.arch.shuffle_sync_bfly(Int32(select_(is_odd, left, right)), 1))
            words = Int32(select_(is_odd, traded, left)), Int32(select_(is_odd, right, traded))
            memory.store(address + column_offset(i) * 2, *words, where=token < split.tokens)


def _store_compact(p: Parameters, split: Split, row: Int32, results: Results) -> None:
    column, sums, factors = results
    for r in THREAD_ROWS:
        exists = row + 8 * r < split.tokens * p.heads
        store_compact(p, split.slot, row + 8 * r, column, sums[r, None], factors[r], exists)


def _store_partial(p: Parameters, split: Split, row: Int32, results: Results) -> None:
    column, sums, factors = results
    for r in THREAD_ROWS:
        address, _ = partial_addresses(p, split.slot, row + 8 * r)
        address += Int64(column + first_column()) * 4
        exists = row + 8 * r < split.tokens * p.heads
        for i in range(0, row_length(sums), 2):
            values = [sums[r, j] * factors[r] for j in (i, i + 1)]
            memory.store(address + column_offset(i) * 4, *values, where=exists)
