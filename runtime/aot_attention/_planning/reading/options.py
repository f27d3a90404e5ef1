"""Reads the options that the attention functions share: masks, scores and results."""

from numbers import Integral
from typing import Any

from ..._errors import InvalidArgument
from ..._plan import Scalar
from ..core.builder import PlanBuilder, ceil_div
from ..core.problem import UNBOUNDED, Dropout, Factor, Mask, Scores
from ..core.view import View
from .checks import broadcast, check_element_alignment, exact, flag, integer, probability

FP8 = "float8_e4m3fn"
FLOATS = ("float32", "float16", "bfloat16")
MASK_BLOCKS = (64, 128)


def output_dtype(query_dtype: str) -> str:
    return "bfloat16" if query_dtype == FP8 else query_dtype


def read_mask(builder: PlanBuilder, q: View, k: View) -> Mask:
    """q and k are (batch, rows, heads, dim)."""
    align, window = builder.option("align"), builder.option("window")
    if not isinstance(align, str) or align not in ("bottom_right", "top_left"):
        raise InvalidArgument(f"align must be 'bottom_right' or 'top_left', not {align!r}")
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InvalidArgument(f"window must be a pair (left, right), not {window!r}")
    left, right = _window_side("window[0]", window[0]), _window_side("window[1]", window[1])
    is_causal = flag("causal", builder.option("causal"))
    chunk = min(integer("chunk", builder.option("chunk"), least=1) or 0, UNBOUNDED)
    mask = Mask(left, 0 if is_causal else right, align == "bottom_right", chunk)
    if "key_ranges" in builder.call.arrays:
        mask = mask._replace(key_ranges=_read_key_ranges(builder, q))
    if "mask_block" in builder.call.options:
        mask = _with_block_mask(builder, mask, q, k)
    return mask


def _read_key_ranges(builder: PlanBuilder, q: View) -> View | None:
    given = builder.call.arrays["key_ranges"].shape
    if given[-1:] != (2,):
        raise InvalidArgument(
            f"key_ranges has shape {given}, but its last axis must be 2 long: a start and an end"
        )
    if "cu_seqlens_q" not in builder.call.arrays:
        return broadcast(builder, "key_ranges", (*q.shape[:2], 2), "int32")
    packed = broadcast(builder, "key_ranges", (q.shape[1], 2), "int32")
    return packed and packed.with_axis(0, q.shape[0])


def _with_block_mask(builder: PlanBuilder, mask: Mask, q: View, k: View) -> Mask:
    side = builder.option("mask_block")
    if not isinstance(side, Integral) or side not in MASK_BLOCKS:
        raise InvalidArgument(f"mask_block must be 64 or 128, not {side!r}")
    if "block_mask" not in builder.call.arrays:
        builder.excuse("mask_block")  # There are no blocks for it to measure.
        return mask
    (batch, queries, heads, _), side = q.shape, int(side)
    shape = (batch, heads, ceil_div(queries, side), ceil_div(k.shape[1], side))
    try:
        blocks = broadcast(builder, "block_mask", shape, "bool")
    except InvalidArgument as error:
        raise InvalidArgument(
            f"{error}. It has one boolean for each {side} queries by {side} keys (mask_block)."
        ) from None
    return mask._replace(block_mask=blocks, mask_block=side)


def read_dropout(builder: PlanBuilder) -> Dropout | None:
    rate = probability("dropout", builder.option("dropout"))
    words = exact(builder, "seed", (2,), "uint32", "int32")
    if not rate:
        builder.excuse("seed")  # Nothing is drawn.
        return None
    if words is None and "seed" not in builder.call.scalars:
        raise InvalidArgument(
            f"dropout is {rate}, which needs a seed: an integer under 2^64, or an array of two "
            "32-bit words. Pass a new one at each step, and the same one to the backward pass."
        )
    return Dropout(rate, Scalar("seed") if words is None else 0, words)


def _window_side(name: str, value: Any) -> int:
    side = integer(name, value, least=0)
    return UNBOUNDED if side is None else min(side, UNBOUNDED)


def read_pack_gqa(builder: PlanBuilder) -> bool | None:
    value = builder.option("pack_gqa")
    return None if value is None else flag("pack_gqa", value)


def read_scores(builder: PlanBuilder, q: View, k: View) -> Scores:
    """q and k are (batch, rows, heads, dim), at the caller's own head dim."""
    batch, queries, heads, dim = q.shape
    scalars = builder.call.scalars

    def factor(name: str) -> Factor:
        array = broadcast(builder, name, (batch, k.shape[2]), "float32")
        return Factor(Scalar(name) if name in scalars else 1.0, array)

    bias_dtypes = dict.fromkeys((output_dtype(q.dtype), "float32", "bool"))
    return Scores(
        scale=Scalar("scale") if "scale" in scalars else dim**-0.5,
        softcap=Scalar("softcap") if "softcap" in scalars else None,
        alibi_slopes=broadcast(builder, "alibi_slopes", (batch, heads), *FLOATS),
        bias=broadcast(builder, "bias", (batch, heads, queries, k.shape[1]), *bias_dtypes),
        sinks=exact(builder, "sinks", (heads,), *FLOATS),
        q_scale=factor("q_scale"),
        k_scale=factor("k_scale"),
        v_scale=factor("v_scale"),
    )


def read_results(
    builder: PlanBuilder, out_shape: tuple[int, ...], dtype: str, lse_shape: tuple[int, ...]
) -> tuple[View, View | None]:
    """The output, and the LSE if it is wanted. A given `lse` is written even if not returned."""
    out = builder.result("out", out_shape, dtype)
    check_element_alignment("out", out)
    lse = exact(builder, "lse", lse_shape, "float32")
    if flag("return_lse", builder.option("return_lse")):
        lse = builder.result("lse", lse_shape, "float32")
    return out, lse
