"""Plans the MLA kernels for a checked call: the variant, its requests and its split-KV."""

from typing import NamedTuple

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Address, Scalar
from ..core.arguments import any_float, paging_arguments, strided
from ..core.builder import PlanBuilder, ceil_div
from ..core.problem import UNBOUNDED
from ..core.selection import Need, candidates
from ..core.split_kv import (
    SplitKV,
    Workload,
    plan_combine,
    plan_large_combine,
    plan_split_kv,
    resident_blocks,
)
from ..core.view import View
from .loads import gather_arguments, key_run, map_arguments
from .problem import ROTARY, LatentProblem

_FAMILIES = ("mla_hopper", "mla_ampere")
_COMBINE = "mla_combine"


class _Requests(NamedTuple):
    number: int
    tokens: int  # the most that one has
    lengths: View | None
    table: Address | int = 0


def plan_kernels(builder: PlanBuilder, problem: LatentProblem) -> None:
    kernel = _choose_tile(builder, problem)
    tile_rows, heads = kernel.size("tile_rows"), problem.out.shape[2]
    requests = _plan_requests(builder, problem, tile_rows)
    rows = requests.tokens * heads
    row_tiles = ceil_div(rows, tile_rows)
    if kernel.family == "mla_hopper":
        kernel = _choose_loads(builder, problem, kernel, row_tiles)
    cluster = int(kernel.config.get("cluster", 1))
    split_kv, cut_cost = _plan_splits(builder, problem, kernel, requests)

    cache = problem.cache
    if not problem.capacity:  # No request has a key.
        builder.excuse("latent_cache", "rope_cache", "page_table", "indices")
    arguments = {
        **split_kv.arguments,
        **strided("out", problem.out, "batch", "row", "head"),
        **strided("lse", problem.lse, "batch", "head", "row"),
        "heads": heads,
        **strided("cache_seqlens", requests.lengths, "batch"),
        **paging_arguments(problem.page_table if problem.capacity else None, cache.latent),
        **any_float("sinks", problem.sinks, "head"),
        "request_table": requests.table,
        "capacity": problem.capacity,
        "tokens": requests.tokens,
        "row_tiles": row_tiles,
        "cut_cost": cut_cost,
        "rope_bytes": cache.rope.item_bytes if cache.rope else 0,
        "causal": int(problem.causal),
        "scale": Scalar("scale"),
    }
    if kernel.family == "mla_hopper":
        arguments["table_rows"] = problem.page_table.shape[0] if problem.page_table else 0
    if kernel.config.get("gathers"):
        arguments |= gather_arguments(problem)
    else:
        arguments |= map_arguments(builder, problem, kernel, rows)
        arguments["read_once"] = int(row_tiles == cluster and split_kv.most_splits > 1)
    builder.launch(kernel, split_kv.partitions * row_tiles, arguments, cluster)
    if problem.splits:
        plan_combine(builder, split_kv, problem.out, problem.lse, requests.tokens)
    else:
        plan_large_combine(builder, _COMBINE, split_kv, problem.out, problem.lse, requests.tokens)


def _choose_tile(builder: PlanBuilder, problem: LatentProblem) -> Kernel:
    """The shortest tile that holds a request's rows, or else the tallest.

    With a fixed number of splits that does not depend on the batch, for the bits' sake.
    """
    batch, tokens, heads, width = problem.out.shape
    if problem.cu_seqlens_q is not None:
        tokens = 1 if problem.splits else max(tokens // batch, 1)
    settings = (("dtype", problem.out.dtype), ("latent_dim", width), ("rotary_dim", ROTARY))
    is_fp8 = problem.cache.latent.item_bytes == 1
    is_thin = is_fp8 and tokens * heads <= builder.heuristics.mla_most_thin_rows
    kernels = candidates(builder.device, Need(_FAMILIES + ("mla_thin_fp8",) * is_thin, settings))
    return min(
        [kernel for kernel in kernels if kernel.family == "mla_thin_fp8"] or kernels,
        key=lambda k: (ceil_div(tokens * heads, k.size("tile_rows")), k.size("tile_rows")),
    )


def _choose_loads(
    builder: PlanBuilder, problem: LatentProblem, like: Kernel, row_tiles: int
) -> Kernel:
    """TMA where it is able and faster. Row tiles go in pairs, which share loads and widening."""
    cache, heuristics = problem.cache, builder.heuristics
    is_fp8 = cache.latent.item_bytes == 1
    settings = {name: like.config[name] for name in ("dtype", "latent_dim")}
    if problem.is_sparse or not cache.is_plain:
        settings["gathers"] = True
    built = candidates(builder.device, Need((like.family,), tuple(settings.items())))
    gathers = "gathers" in settings or key_run(problem, like) < heuristics.mla_least_key_run
    # On an H100, pairs that gather 16-bit rows were 3 to 9% slower than lone thread blocks.
    pairs = row_tiles % 2 == 0 and (is_fp8 or not gathers)
    halves = is_fp8 and cache.group_scales is None
    able = [
        kernel
        for kernel in built
        if (halves or not kernel.config.get("half_latents"))
        and (row_tiles % kernel.size("cluster") == 0)
    ]
    if not able:
        return builder.kernel(like.family, **settings, half_latents=False, cluster=1)
    return min(
        able,
        key=lambda kernel: (
            kernel.config["gathers"] != gathers,
            bool(kernel.config.get("half_latents")) != halves,
            kernel.size("cluster") != 1 + pairs,
        ),
    )


def _plan_requests(builder: PlanBuilder, problem: LatentProblem, tile_rows: int) -> _Requests:
    """Packed sequences are cut into requests of as many tokens as a tile holds, or of one."""
    batch, packed_tokens, heads, _ = problem.out.shape
    if problem.cu_seqlens_q is None:
        return _Requests(batch, packed_tokens, problem.lengths)
    kernel, tokens = builder.kernel("mla_requests"), max(tile_rows // heads, 1)
    sequences = problem.cu_seqlens_q.shape[0] - 1
    room = packed_tokens + (tokens - 1) * (sequences + 2)
    if room >= UNBOUNDED:
        raise Unsupported(f"cu_seqlens_q has {sequences} sequences: divide them among calls")
    number, words = room // tokens, kernel.size("record_bytes") // 4
    table = builder.scratch((number, words), "int32")
    arguments = {
        **strided("cu_seqlens", problem.cu_seqlens_q, "batch"),
        **strided("cache_seqlens", problem.lengths, "batch"),
        "sequences": sequences,
        "request_table": table.address,
        "requests": number,
        "packed_tokens": packed_tokens,
        "tokens": tokens,
        "capacity": problem.capacity if sequences else 0,
        "causal": int(problem.causal),
    }
    builder.launch(kernel, ceil_div(number, kernel.threads), arguments, feeds=table.address)
    last_words = table.address._replace(offset=table.address.offset + 4 * (words - 1))
    return _Requests(number, tokens, View(last_words, (number,), (words,), "int32"), table.address)


def _plan_splits(
    builder: PlanBuilder, problem: LatentProblem, kernel: Kernel, requests: _Requests
) -> tuple[SplitKV, int]:
    """Also returns the blocks by which cuts must shorten the longest partition to be made."""
    heuristics, (_, _, heads, width) = builder.heuristics, problem.out.shape
    tile_rows, tile_keys = kernel.size("tile_rows"), kernel.size("tile_keys")
    rows = requests.tokens * heads
    resident = 1 if kernel.family == "mla_hopper" else resident_blocks(builder.device, kernel)
    partitions = max(builder.device.multiprocessors * resident // ceil_div(rows, tile_rows), 1)
    combine, row_words = "decode_combine", width
    if not problem.splits:
        merger = builder.kernel(_COMBINE)
        combine, row_words = merger.family, (2 * width + merger.size("scale_bytes")) // 4
        partitions = min(partitions, merger.size("most_partitions"))
    own_rows = min(rows, tile_rows)
    least_keys = max(heuristics.mla_least_keys, heuristics.mla_least_keys_per_row * own_rows)
    if kernel.family == "mla_thin_fp8":
        least_keys = heuristics.mla_least_thin_keys
    split_keys = heuristics.mla_split_keys + heuristics.mla_split_keys_per_row * own_rows
    cut_keys = heuristics.mla_cut_keys + heuristics.mla_cut_keys_per_row * min(rows, 2 * tile_rows)
    takes_turns = problem.is_sparse and requests.number >= heuristics.mla_sparse_rounds * partitions
    work = Workload(
        most_blocks=ceil_div(problem.capacity, tile_keys),
        partitions=partitions,
        splits=1 if takes_turns else problem.splits,
        split_cost=split_keys // tile_keys,
        least_share=ceil_div(least_keys, tile_keys),
        least_split=ceil_div(heuristics.least_fixed_split_keys, tile_keys),
        combine=combine,
    )
    split_kv = plan_split_kv(builder, work, (requests.number, requests.tokens, heads, row_words))
    split_kv.arguments["out_dim"] = width
    if takes_turns:
        return split_kv, UNBOUNDED
    return split_kv, cut_keys // tile_keys if split_kv.most_splits > 1 else 0
