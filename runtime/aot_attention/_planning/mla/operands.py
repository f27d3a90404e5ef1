"""Reads the queries, the caches and the caches' scales, which both MLA functions take."""

import math

from ..._errors import InvalidArgument, Unsupported
from ..._plan import Scalar
from ..core.builder import PlanBuilder
from ..core.copy import plan_copy
from ..core.problem import Factor
from ..core.staging import four_axes
from ..core.view import View
from ..reading.checks import check_dtype, check_element_alignment, exact, required
from ..reading.options import FP8
from .problem import LATENTS, ROTARY, SCALE_GROUP, UNIT, Cache

_MOST_ROWS = 2**16  # of one request: tokens times heads
_MOST_PACKED_ROWS = 2**30
_WIDTHS = (
    f"the latent must be {' or '.join(map(str, LATENTS))} wide, and the rotary part {ROTARY} or "
    f"None. Pass x[..., :{LATENTS[0]}] and x[..., {LATENTS[0]}:] of a joint array."
)


def check_scale(builder: PlanBuilder) -> None:
    if "scale" not in builder.call.scalars:
        raise InvalidArgument(
            "scale must be a number, not None: it comes from the model's own head dim, such as "
            "(128 + 64) ** -0.5, which the arrays do not show"
        )


def read_queries(builder: PlanBuilder, axes: tuple[str, ...]) -> tuple[View, View | None]:
    latent = _with_width(builder, "q_latent", axes, LATENTS)
    if latent.dtype not in ("float16", "bfloat16"):
        raise Unsupported(f"q_latent is {latent.dtype}: cast it to float16 or bfloat16")
    check_element_alignment("q_latent", latent)
    tokens, heads, _ = latent.shape[-3:]
    most_rows = _MOST_ROWS if len(axes) == 3 else _MOST_PACKED_ROWS
    if tokens * heads > most_rows or heads > _MOST_ROWS:
        raise Unsupported(
            f"q_latent has {tokens} tokens of {heads} heads; their product may be {most_rows} at "
            f"most, and the heads {_MOST_ROWS}. Divide the queries among several calls."
        )
    if not builder.call.arrays.keys() & {"q_rope", "rope_cache"}:
        return latent, None
    rope = _with_width(builder, "q_rope", axes, (ROTARY,))
    check_dtype("q_rope", rope, latent.dtype)
    _check_same_rows(latent, rope)
    return latent, rope


def read_cache(builder: PlanBuilder, q_latent: View, is_paged: bool) -> Cache:
    axes = ("pages", "page_size") if is_paged else ("batch", "capacity")
    latent, rope = _with_width(builder, "latent_cache", axes, LATENTS), None
    if latent.shape[2] != q_latent.shape[-1]:
        raise InvalidArgument(
            f"q_latent is {q_latent.shape[-1]} wide, but latent_cache is {latent.shape[2]}"
        )
    if "q_rope" in builder.call.arrays:
        rope = _with_width(builder, "rope_cache", axes, (ROTARY,))
        _check_same_rows(latent, rope)
    for view in filter(None, (latent, rope)):
        name = view.address.buffer
        check_dtype(name, view, q_latent.dtype, FP8)
        if not view.is_vectorized and 0 not in view.shape:
            raise Unsupported(
                f"{name} (shape {view.shape}, strides {view.strides}) is a cache, which is never "
                "copied. Its last stride must be 1, and its address and its other strides "
                "non-negative multiples of 16 bytes."
            )
    rope_scale = _read_factor(builder, "rope_scale")
    if rope is None and rope_scale != UNIT:
        raise InvalidArgument("rope_scale is given, but rope_cache is None")
    given = builder.array("latent_scale")
    if given is None or math.prod(given.shape) == 1:
        return Cache(latent, rope, _read_factor(builder, "latent_scale"), rope_scale)
    return Cache(latent, rope, UNIT, rope_scale, _read_group_scales(builder, given, latent))


def stage_queries(builder: PlanBuilder, queries: View) -> View:
    if queries.is_vectorized:
        return queries
    staged = builder.scratch(queries.shape, queries.dtype)
    plan_copy(builder, four_axes(queries), four_axes(staged))
    return staged


def _read_factor(builder: PlanBuilder, name: str) -> Factor:
    array = builder.array(name)
    if array is None:
        return Factor(Scalar(name), None) if name in builder.call.scalars else UNIT
    check_dtype(name, array, "float32")
    if math.prod(array.shape) != 1:
        raise InvalidArgument(
            f"{name} must be a number or an array of one element, but has shape {array.shape}"
        )
    return Factor(1.0, array)


def _read_group_scales(builder: PlanBuilder, given: View, latent: View) -> View | None:
    shape = (*latent.shape[:2], latent.shape[2] // SCALE_GROUP)
    if given.shape != shape:
        raise InvalidArgument(
            f"latent_scale has shape {given.shape}. It must have one element, or the shape "
            f"{shape}: one for each {SCALE_GROUP} values of each row of latent_cache."
        )
    if latent.dtype != FP8:
        raise Unsupported(
            f"latent_scale has scales for each row, which need a {FP8} latent_cache, not a "
            f"{latent.dtype} one"
        )
    return exact(builder, "latent_scale", shape, "float32")


def _with_width(
    builder: PlanBuilder, name: str, axes: tuple[str, ...], widths: tuple[int, ...]
) -> View:
    view = required(builder, name, (*axes, str(widths[0])))
    if view.shape[-1] not in widths:
        raise Unsupported(f"{name} is {view.shape[-1]} wide, but {_WIDTHS}")
    return view


def _check_same_rows(latent: View, rope: View) -> None:
    if latent.shape[:-1] != rope.shape[:-1]:
        raise InvalidArgument(
            f"{latent.address.buffer} {latent.shape} and {rope.address.buffer} {rope.shape} may "
            "differ only in their last axis"
        )
