"""Plans the MLA kernels for a checked call: the variant, its arguments and the division of keys."""

import math
from typing import NamedTuple

from .._catalog import Kernel
from .._errors import Unsupported
from .._plan import Address, Argument, Scalar, TensorMap
from .arguments import strided
from .builder import PlanBuilder, View, ceil_div
from .decode_division import Workload, plan_combine, plan_division

LATENT, ROTARY = 512, 64
_BOX_COLUMNS = 64
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block
# In keys: the time that a piece takes besides its keys, and the shortest that is worth a combine.
_PIECE_COST = 128
_LEAST_STRETCH, _LEAST_STRETCH_PER_ROW = 64, 4


class LatentProblem(NamedTuple):
    """Its queries, caches and output are vectorized, and the output is not empty."""

    q_latent: View
    q_rope: View
    latent_cache: View
    rope_cache: View
    cache_seqlens: View | None
    page_table: View | None
    out: View
    lse: View | None
    causal: bool
    splits: int | None

    @property
    def rows(self) -> int:
        """Of one request."""
        return self.out.shape[1] * self.out.shape[2]

    @property
    def capacity(self) -> int:
        pages, page_size, _ = self.latent_cache.shape
        entries = 1 if self.page_table is None else self.page_table.shape[1]
        return entries * page_size if pages else 0


class _Schedule(NamedTuple):
    kernel: Kernel
    arguments: dict[str, Argument]  # those that only it takes
    resident_blocks: int  # on one multiprocessor
    cluster: int = 1


def plan_kernels(builder: PlanBuilder, problem: LatentProblem) -> None:
    """The variant depends on the rows of a request, never on the batch, for its bits' sake."""
    schedule = (_hopper if builder.device.arch == "sm_90" else _ampere)(builder, problem)
    tile_rows, tile_keys = (schedule.kernel.size(name) for name in ("tile_rows", "tile_keys"))
    row_tiles = ceil_div(problem.rows, tile_rows)
    least_stretch = max(_LEAST_STRETCH, _LEAST_STRETCH_PER_ROW * min(problem.rows, tile_rows))
    work = Workload(
        most_blocks=ceil_div(problem.capacity, tile_keys),
        is_uniform=problem.cache_seqlens is None,
        parts=max(builder.device.multiprocessors * schedule.resident_blocks // row_tiles, 1),
        splits=problem.splits,
        piece_cost=_PIECE_COST // tile_keys,
        least_stretch=ceil_div(least_stretch, tile_keys),
    )
    division = plan_division(builder, work, problem.out)
    pages, page_size, _ = problem.latent_cache.shape
    arguments = {
        **schedule.arguments,
        **division.arguments,
        **strided("cache_seqlens", problem.cache_seqlens, "batch"),
        **strided("page_table", problem.page_table if problem.capacity else None, "batch", "page"),
        **strided("out", problem.out, "batch", "row", "head"),
        **strided("lse", problem.lse, "batch", "head", "row"),
        "page_size": page_size,
        "pages": pages,
        "capacity": problem.capacity,
        "tokens": problem.out.shape[1],
        "heads": problem.out.shape[2],
        "row_tiles": row_tiles,
        "causal": int(problem.causal),
        "scale": Scalar("scale"),
    }
    builder.launch(schedule.kernel, division.parts * row_tiles, arguments, schedule.cluster)
    plan_combine(builder, division, problem.out, problem.lse)


def _ampere(builder: PlanBuilder, problem: LatentProblem) -> _Schedule:
    """The shortest tile that holds a request's rows, or else the tallest."""
    device = builder.device
    kernels = [
        kernel
        for kernel in device.catalog.family("mla_ampere", device.arch)
        if kernel.config["dtype"] == problem.out.dtype
        and kernel.shared_bytes <= device.shared_bytes
    ]
    if not kernels:
        raise Unsupported(
            f"this build has no {problem.out.dtype} mla_ampere kernel that fits {device.name}. "
            "Install the full wheel, or add the variant to the manifest and build again."
        )
    kernel = min(
        kernels, key=lambda k: (ceil_div(problem.rows, k.size("tile_rows")), k.size("tile_rows"))
    )
    arguments = {
        **strided("q_latent", problem.q_latent, "batch", "row", "head"),
        **strided("q_rope", problem.q_rope, "batch", "row", "head"),
        **strided("latent_cache", problem.latent_cache, "page", "row"),
        **strided("rope_cache", problem.rope_cache, "page", "row"),
    }
    room, taken = (n + _RESERVED_SHARED_BYTES for n in (device.shared_bytes, kernel.shared_bytes))
    return _Schedule(kernel, arguments, min(room // taken, kernel.size("min_blocks")))


def _hopper(builder: PlanBuilder, problem: LatentProblem) -> _Schedule:
    """Row tiles go in pairs where they can, which halves what they read from L2."""
    kernel = builder.kernel("mla_hopper", dtype=problem.out.dtype)
    cluster = 1 if ceil_div(problem.rows, kernel.size("tile_rows")) % 2 else 2
    kernel = builder.kernel("mla_hopper", dtype=problem.out.dtype, cluster=cluster)
    query_run = key_run = kernel.size("most_run")
    queries = [problem.q_latent, problem.q_rope]
    if all(map(_has_even_rows, queries)):
        queries = [_as_one_token(view) for view in queries]
    else:
        query_run = math.gcd(query_run, problem.out.shape[2])
    if problem.page_table is not None:
        key_run = math.gcd(key_run, problem.latent_cache.shape[1])
    arguments: dict[str, Argument] = {
        "q_latent_map": _query_map(queries[0], query_run),
        "q_rope_map": _query_map(queries[1], query_run),
        "latent_map": _cache_map(problem, problem.latent_cache, key_run),
        "rope_map": _cache_map(problem, problem.rope_cache, key_run),
        "query_heads": queries[0].shape[2],
        "query_run": query_run,
        "key_run": key_run,
    }
    return _Schedule(kernel, arguments, 1, cluster)


def _has_even_rows(queries: View) -> bool:
    """Whether one stride leads from each row to the next, across tokens too."""
    _, tokens, heads, _ = queries.shape
    return 1 in (tokens, heads) or queries.strides[1] == heads * queries.strides[2]


def _as_one_token(queries: View) -> View:
    batch, tokens, heads, width = queries.shape
    strides = (queries.strides[0], 0, queries.strides[1 if heads == 1 else 2], 1)
    return queries._replace(shape=(batch, 1, tokens * heads, width), strides=strides)


def _query_map(queries: View, box_rows: int) -> TensorMap:
    size = queries.item_bytes
    return TensorMap(
        queries.address,
        size,
        dims=queries.shape[::-1],
        strides=tuple(stride * size for stride in queries.strides[2::-1]),
        box=(_BOX_COLUMNS, box_rows, 1, 1),
        swizzle=_BOX_COLUMNS * size,
    )


def _cache_map(problem: LatentProblem, cache: View, box_rows: int) -> TensorMap:
    """With the two row axes that let a box stop at any row (kernels/common/tma.py)."""
    pages, rows, width = cache.shape
    size = cache.item_bytes
    page_stride, row_stride = (stride * size for stride in cache.strides[:2])
    base = Address(cache.address.buffer, cache.address.offset - box_rows * row_stride)
    if not problem.capacity:  # nothing is read, but a map needs an address
        base, pages, page_stride, row_stride = problem.q_latent.address, 1, 0, 0
    return TensorMap(
        base,
        size,
        dims=(width, box_rows, rows + 1, pages),
        strides=(row_stride, row_stride, page_stride),
        box=(_BOX_COLUMNS, box_rows, 1, 1),
        swizzle=_BOX_COLUMNS * size,
    )
