"""Plans the MLA kernels for a checked call: the variant, its arguments and its split-KV."""

import math
from typing import NamedTuple

from ..._catalog import Kernel
from ..._plan import Argument, Scalar, TensorMap
from ..core.arguments import strided
from ..core.builder import PlanBuilder, ceil_div
from ..core.items import DTYPE_CODES
from ..core.selection import Need, candidates
from ..core.split_kv import SplitKV, Workload, plan_combine, plan_split_kv, resident_blocks
from ..core.view import View

LATENT, ROTARY = 512, 64  # the widths that `mla_decode` takes, and that a variant must declare
# What createpolicy returns for all of a load's lines.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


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
    chosen, heuristics = _choose_kernel(builder, problem), builder.heuristics
    schedule = _PLANNERS[chosen.family](builder, problem, chosen)
    tile_rows, tile_keys = (schedule.kernel.size(name) for name in ("tile_rows", "tile_keys"))
    row_tiles = ceil_div(problem.rows, tile_rows)
    keys_for_rows = heuristics.mla_least_keys_per_row * min(problem.rows, tile_rows)
    least_share = max(heuristics.mla_least_keys, keys_for_rows)
    partitions = max(builder.device.multiprocessors * schedule.resident_blocks // row_tiles, 1)
    work = Workload(
        most_blocks=ceil_div(problem.capacity, tile_keys),
        partitions=partitions,
        splits=problem.splits,
        split_cost=heuristics.split_cost_keys // tile_keys,
        least_share=ceil_div(least_share, tile_keys),
        combine="decode_combine" if problem.splits else "mla_combine",
    )
    split_kv = plan_split_kv(builder, work, problem.out.shape)
    pages, page_size, _ = problem.latent_cache.shape
    if not problem.capacity:
        builder.excuse("latent_cache", "rope_cache", "page_table")  # No request has a key.
    arguments = {
        **schedule.arguments,
        **split_kv.arguments,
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
    if "key_policy" in schedule.kernel.parameters:
        is_streamed = row_tiles == schedule.cluster and split_kv.most_splits > 1
        arguments["key_policy"] = _EVICT_FIRST if is_streamed else _EVICT_NORMAL
    builder.launch(schedule.kernel, split_kv.partitions * row_tiles, arguments, schedule.cluster)
    if split_kv.asked_splits:
        plan_combine(builder, split_kv, problem.out, problem.lse)
    elif split_kv.most_splits > 1:
        _combine_by_partition(builder, problem, split_kv)


def _combine_by_partition(builder: PlanBuilder, problem: LatentProblem, split_kv: SplitKV) -> None:
    kernel = builder.kernel("mla_combine")
    arguments = {
        **split_kv.arguments,
        **strided("out", problem.out, "batch", "row", "head"),
        **strided("lse", problem.lse, "batch", "head", "row"),
        "out_dtype": DTYPE_CODES[problem.out.dtype],
        "heads": problem.out.shape[2],
    }
    grid = (ceil_div(problem.rows, kernel.size("block_rows")), split_kv.partitions - 1, 1)
    builder.launch(kernel, grid, arguments)


def _choose_kernel(builder: PlanBuilder, problem: LatentProblem) -> Kernel:
    """The shortest tile that holds a request's rows, or else the tallest."""
    settings = (("dtype", problem.out.dtype), ("latent_dim", LATENT), ("rotary_dim", ROTARY))
    kernels = candidates(builder.device, Need(tuple(_PLANNERS), settings))
    return min(
        kernels, key=lambda k: (ceil_div(problem.rows, k.size("tile_rows")), k.size("tile_rows"))
    )


def _ampere(builder: PlanBuilder, problem: LatentProblem, kernel: Kernel) -> _Schedule:
    arguments = {
        **strided("q_latent", problem.q_latent, "batch", "row", "head"),
        **strided("q_rope", problem.q_rope, "batch", "row", "head"),
        **strided("latent_cache", problem.latent_cache, "page", "row"),
        **strided("rope_cache", problem.rope_cache, "page", "row"),
    }
    return _Schedule(kernel, arguments, resident_blocks(builder.device, kernel))


def _hopper(builder: PlanBuilder, problem: LatentProblem, kernel: Kernel) -> _Schedule:
    """Row tiles go in pairs where they can, which halves what they read from L2."""
    cluster = 1 if ceil_div(problem.rows, kernel.size("tile_rows")) % 2 else 2
    kernel = builder.kernel(kernel.family, dtype=problem.out.dtype, cluster=cluster)
    query_run = key_run = kernel.size("most_run")
    queries = [problem.q_latent, problem.q_rope]
    if all(map(_has_even_rows, queries)):
        queries = [_as_one_token(view) for view in queries]
        query_run = max(math.gcd(query_run, problem.rows), builder.heuristics.mla_least_box_rows)
    else:
        query_run = math.gcd(query_run, problem.out.shape[2])
    if problem.page_table is not None:
        key_run = math.gcd(key_run, problem.latent_cache.shape[1])
    caches = [problem.latent_cache, problem.rope_cache]
    if not problem.capacity:  # nothing is read, but a map needs an array
        caches = [q._replace(shape=(1, 1, q.shape[3]), strides=(0, 0, 1)) for q in queries]
    span = kernel.size("span")
    arguments: dict[str, Argument] = {
        "q_latent_map": _row_map(queries[0], query_run, span),
        "q_rope_map": _row_map(queries[1], query_run, span),
        "latent_map": _row_map(caches[0], key_run, span),
        "rope_map": _row_map(caches[1], key_run, span),
        "query_heads": queries[0].shape[2],
        "query_run": query_run,
        "key_run": key_run,
    }
    return _Schedule(kernel, arguments, 1, cluster)


_PLANNERS = {"mla_hopper": _hopper, "mla_ampere": _ampere}


def _has_even_rows(queries: View) -> bool:
    """Whether one stride leads from each row to the next, across tokens too."""
    _, tokens, heads, _ = queries.shape
    return 1 in (tokens, heads) or queries.strides[1] == heads * queries.strides[2]


def _as_one_token(queries: View) -> View:
    batch, tokens, heads, width = queries.shape
    strides = (queries.strides[0], 0, queries.strides[1 if heads == 1 else 2], 1)
    return queries._replace(shape=(batch, 1, tokens * heads, width), strides=strides)


def _row_map(view: View, box_rows: int, span: int) -> TensorMap:
    """Its boxes run along the last axis but one."""
    size = view.item_bytes
    return TensorMap(
        view.address,
        size,
        dims=view.shape[::-1],
        strides=tuple(stride * size for stride in view.strides[-2::-1]),
        box=(span // size, box_rows, 1, 1)[: len(view.shape)],
        swizzle=span,
    )
