"""Plans `append_kv` and `store_kv`, which differ only in how a token finds its slot."""

from collections.abc import Mapping

from ..._errors import InvalidArgument, Unsupported
from ..._plan import Argument, Call, Plan, Scalar
from ..core.arguments import strided
from ..core.builder import PlanBuilder, ceil_div, round_up
from ..core.items import DTYPE_CODES, launch_items
from ..core.problem import UNBOUNDED
from ..core.view import View
from ..reading.checks import broadcast, check_dtype, check_element_alignment, exact, required
from ..reading.options import FP8
from ..reading.tokens import read_sequences, read_tokens

_WARP = 32
# The parameters that take a token to its slot. Each function gives only its own.
_NO_PLACES = {
    **strided("slots", None, "row"),
    **strided("cu_seqlens", None, "batch"),
    **strided("cache_seqlens", None, "batch"),
    **strided("cache_batch_idx", None, "batch"),
    **strided("page_table", None, "batch", "page"),
    **dict.fromkeys(("slot_bytes", "sequences", "cache_batches", "pages"), 0),
}


def plan_append_kv(call: Call) -> Plan:
    builder = PlanBuilder(call)
    k, v = read_tokens(builder, "k"), read_tokens(builder, "v")
    sequences, packing = read_sequences(builder, k)
    k_cache, v_cache = _read_caches(builder, k, v, paged="page_table" in call.arrays)
    required(builder, "cache_seqlens", ("batch",))
    places = {**_NO_PLACES, **packing, **_slot_arguments(builder, k_cache, sequences)}
    _launch(builder, (k, v), (k_cache, v_cache), (sequences, k.shape[2]), places)
    return builder.finish()


def plan_store_kv(call: Call) -> Plan:
    builder = PlanBuilder(call)
    k, v = (required(builder, name, ("tokens", "kv_heads", "dim")) for name in "kv")
    k_cache, v_cache = _read_caches(builder, k, v, paged=True)
    slots = required(builder, "slots", ("tokens",))
    check_dtype("slots", slots, "int32", "int64")
    if slots.shape[0] > k.shape[0]:
        raise InvalidArgument(
            f"slots has {slots.shape[0]} entries, but k has only {k.shape[0]} tokens"
        )
    pages, page_size = k_cache.shape[:2]
    if pages * page_size >= 2**31:
        raise Unsupported(
            f"k_cache has {pages * page_size} slots; it must have under 2^31: pass fewer pages"
        )
    places = {
        **_NO_PLACES,
        **strided("slots", slots, "row"),
        "slot_bytes": slots.item_bytes,
        "capacity": pages * page_size,
        "page_size": max(page_size, 1),
    }
    k, v = (x._replace(shape=(*slots.shape, *x.shape[1:])).with_axis(0, 1) for x in (k, v))
    _launch(builder, (k, v), (k_cache, v_cache), (k.shape[2],), places)
    return builder.finish()


def _launch(
    builder: PlanBuilder,
    new: tuple[View, View],
    caches: tuple[View, View],
    scales_shape: tuple[int, ...],
    places: Mapping[str, Argument],
) -> None:
    """The new keys and values are (batch, rows, kv_heads, dim). `places` finds their slots."""
    (k, v), (k_cache, v_cache), call = new, caches, builder.call
    if k.dtype == FP8 and any(_is_scaled(call, name) for name in "kv"):
        raise Unsupported(
            f"k and v are {FP8} already, and are stored as they are: "
            "leave out k_scale and v_scale, or pass float16 or bfloat16 values"
        )
    kernel = builder.kernel("append")
    scale_cache = _read_scale_cache(builder, k_cache, kernel.size("group_columns"))
    arguments = {
        **places,
        **_operand_arguments(builder, k, k_cache, scales_shape),
        **_operand_arguments(builder, v, v_cache, scales_shape),
        "dtype": DTYPE_CODES[k.dtype],
        **strided("k_scale_cache", scale_cache, "page", "row", "head", "group"),
    }
    columns = kernel.size("item_columns")
    vectors = ceil_div(k.shape[3], columns) + ceil_div(v.shape[3], columns)
    if scale_cache is not None:
        vectors = round_up(vectors, _WARP)
    launch_items(builder, kernel, (*k.shape[:3], vectors), arguments)


def _is_scaled(call: Call, name: str) -> bool:
    return any(
        key in call.arrays or key in call.scalars
        for key in (f"{name}_scale", f"{name}_scale_cache")
    )


def _read_scale_cache(builder: PlanBuilder, k_cache: View, group: int) -> View | None:
    call = builder.call
    if "k_scale_cache" not in call.arrays:
        return None
    if "k_scale" in call.arrays or "k_scale" in call.scalars:
        raise InvalidArgument("with k_scale_cache the call chooses the scales: leave out k_scale")
    *rows, dim = k_cache.shape
    if k_cache.dtype != FP8 or dim % group:
        raise InvalidArgument(
            f"k_scale_cache needs a {FP8} k_cache whose dim is a multiple of {group}, not a "
            f"{k_cache.dtype} one of {dim}"
        )
    shape = (*rows, dim // group)
    exact(builder, "k_scale_cache", shape, "float32")
    return builder.result("k_scale_cache", shape, "float32")


def _read_caches(builder: PlanBuilder, k: View, v: View, paged: bool) -> list[View]:
    if k.dtype not in ("float16", "bfloat16", FP8):
        raise Unsupported(f"k is {k.dtype}: cast it to float16, bfloat16 or {FP8}")
    check_element_alignment("k", k)
    check_dtype("v", v, k.dtype)
    axes = (*(("pages", "page_size") if paged else ("batch", "capacity")), "kv_heads", "dim")
    caches = [required(builder, name, axes) for name in ("k_cache", "v_cache")]
    for cache in caches:
        check_dtype(cache.address.buffer, cache, *dict.fromkeys((k.dtype, FP8)))
    shapes = {name: spec.shape for name, spec in builder.call.arrays.items()}
    for first, second in (("k", "v"), ("k_cache", "v_cache")):
        if shapes[first][:-1] != shapes[second][:-1]:
            raise InvalidArgument(
                f"{first} {shapes[first]} and {second} {shapes[second]} "
                "may differ only in their last axis"
            )
    for name, cache in zip("kv", caches, strict=True):
        if shapes[name][-2:] != cache.shape[-2:]:
            raise InvalidArgument(
                f"{name} {shapes[name]} and {name}_cache {cache.shape} must agree in their last "
                "two axes, kv_heads and dim"
            )
        builder.result(f"{name}_cache", cache.shape, cache.dtype)
    return caches


def _operand_arguments(
    builder: PlanBuilder, new: View, cache: View, scales_shape: tuple[int, ...]
) -> dict[str, Argument]:
    name = new.address.buffer
    scale = f"{name}_scale"
    scales = broadcast(builder, scale, scales_shape, "float32")
    if scales is not None and len(scales_shape) == 1:
        scales = scales.with_axis(0, 1)
    return {
        **strided(name, new, "batch", "row", "head", "column"),
        **strided(f"{name}_cache", cache, "page", "row", "head", "column"),
        **strided(f"{name}_scales", scales, "batch", "head"),
        scale: Scalar(scale) if scale in builder.call.scalars else 1.0,
        f"{name}_dim": new.shape[3],
        f"{name}_cache_dtype": DTYPE_CODES[cache.dtype],
        f"{name}_converts": int(_is_scaled(builder.call, name) or new.dtype != cache.dtype),
    }


def _slot_arguments(builder: PlanBuilder, cache: View, sequences: int) -> dict[str, Argument]:
    """What takes a token to its page and row."""
    pages, page_size = cache.shape[:2]
    lengths = exact(builder, "cache_seqlens", (sequences,), "int32")
    indices = exact(builder, "cache_batch_idx", (sequences,), "int32")
    table, indexed, capacity = None, cache, page_size
    if "page_table" in builder.call.arrays:
        table = indexed = required(builder, "page_table", ("batch", "max_pages"))
        check_dtype("page_table", table, "int32")
        capacity = table.shape[1] * page_size
        if capacity >= UNBOUNDED:
            raise Unsupported(
                f"page_table addresses {capacity} slots for each sequence; "
                "it must be under 2^30: pass fewer of its columns"
            )
    if indices is None and indexed.shape[0] < sequences:
        raise InvalidArgument(
            f"{indexed.address.buffer} has a batch of {indexed.shape[0]}, but there are "
            f"{sequences} sequences: each needs its own row, or one that cache_batch_idx names"
        )
    return {
        **strided("cache_seqlens", lengths, "batch"),
        **strided("cache_batch_idx", indices, "batch"),
        **strided("page_table", table, "batch", "page"),
        "cache_batches": indexed.shape[0],
        "capacity": capacity,
        "pages": pages,
        "page_size": page_size,
    }
