"""Plans the decode kernel: its variant, its tiles of query rows and the way it reads the cache."""

import math
from functools import partial
from typing import NamedTuple

from ..._catalog import Kernel
from ..._plan import Argument, Load, TensorMap
from ..core.arguments import (
    mask_arguments,
    modifier_arguments,
    paging_arguments,
    scale_arguments,
    strided,
)
from ..core.builder import PlanBuilder, ceil_div
from ..core.problem import Problem
from ..core.selection import candidates_for
from ..core.split_kv import (
    Workload,
    can_cut_freely,
    plan_combine,
    plan_split_kv,
    resident_blocks,
)
from ..core.staging import stage_inputs, writable
from ..core.tensor_maps import LEAST_BOX_ROWS
from ..core.tiling import GAPS, entry_arguments
from ..core.view import View
from ..core.warmup import warmup_arguments


class _RowTiling(NamedTuple):
    tile_heads: int  # query heads that share a tile
    row_bits: int  # log2 of the warps that share a tile's rows
    row_tiles: int  # of one set of packed heads
    tiles: int  # of one request


def plan_decode(builder: PlanBuilder, problem: Problem, splits: int | None) -> None:
    """For a 16-bit query. The arrays still have the caller's layouts."""
    problem = stage_inputs(builder, problem, is_cache=True)
    with writable(builder, problem.out) as out:
        problem, tokens = problem._replace(out=out), problem.q.shape[1]
        load = partial(_count_load, builder, problem)
        kernels = candidates_for(builder.device, problem, "decode")
        # With num_splits, a request's bits depend on neither the batch nor the capacity.
        kernel = builder.choose(kernels, load, None if splits else load)
        work = _workload(builder, problem, kernel, tokens, tokens)._replace(splits=splits)
        _launch(builder, problem, kernel, work, tokens, tokens)


def plan_packed_decode(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tile_tokens: int, most_tokens: int
) -> bool:
    """Plans the requests of up to `most_tokens`, unless the workspace or the batch forbids it."""
    work = _workload(builder, problem, kernel, tile_tokens, most_tokens)
    work = work._replace(most_tiles=ceil_div(most_tokens, tile_tokens))
    shape = _tile_shape(problem, tile_tokens)
    # If the forward kernel follows, it needs at least a table of 32 bytes a request.
    table = [32 * (1 + shape[0])] if most_tokens < problem.q.shape[1] else []
    if not can_cut_freely(builder, work, shape, *table):
        return False
    _launch(builder, problem, kernel, work, tile_tokens, most_tokens)
    return True


def _tile_shape(problem: Problem, tile_tokens: int) -> tuple[int, ...]:
    requests = problem.q.shape[0] + GAPS * problem.is_packed
    return (requests, tile_tokens, *problem.out.shape[2:])


def _workload(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tile_tokens: int, most_tokens: int
) -> Workload:
    keys = problem.most_keys(most_tokens) + _key_alignment(kernel, problem) - 1
    return Workload(
        most_blocks=ceil_div(min(problem.key_capacity, keys), kernel.size("block_keys")),
        partitions=_count_partitions(
            builder, kernel, _tile_rows(problem, kernel, tile_tokens).tiles
        ),
        splits=None,
        split_cost=builder.heuristics.split_cost_keys // kernel.size("block_keys"),
        least_share=_least_share(builder, kernel),
        least_split=ceil_div(builder.heuristics.least_fixed_split_keys, kernel.size("block_keys")),
    )


def _least_share(builder: PlanBuilder, kernel: Kernel) -> int:
    """The blocks that a partition can have in flight at once take hardly longer than one."""
    heuristics = builder.heuristics
    in_flight = min(
        kernel.size("stages"), heuristics.decode_share_keys // kernel.size("block_keys")
    )
    return max(in_flight, heuristics.decode_least_share)


def _launch(
    builder: PlanBuilder,
    problem: Problem,
    kernel: Kernel,
    work: Workload,
    tile_tokens: int,
    most_tokens: int,
) -> None:
    heads, head_dim = problem.q.shape[2:]
    tile_heads, row_bits, row_tiles, tiles = _tile_rows(problem, kernel, tile_tokens)
    split_kv = plan_split_kv(builder, work, _tile_shape(problem, tile_tokens))
    grid = split_kv.partitions * tiles
    arguments = {
        **split_kv.arguments,
        **strided("q", problem.q, "batch", "row", "head"),
        "tile_tokens": tile_tokens,
        "most_tokens": most_tokens,
        "heads": heads,
        "head_dim": head_dim,
        "group": problem.group,
        "tile_heads": tile_heads,
        "row_bits": row_bits,
        "row_tiles": row_tiles,
        "tiles": tiles,
        **entry_arguments(problem),
        "key_alignment": _key_alignment(kernel, problem),
        **strided("k", problem.k, "batch", "row", "head"),
        **strided("v", problem.v, "batch", "row", "head"),
        **_tma_arguments(kernel, problem, _box_rows(kernel, problem)),
        "read_once": int(tiles == problem.k.shape[2]),
        **mask_arguments(problem),
        **paging_arguments(problem.page_table, problem.k),
        **warmup_arguments(builder, problem, grid * kernel.size("consumer_threads")),
        **scale_arguments(problem.scores),
        **modifier_arguments(problem.scores),
        **strided("out", problem.out, "batch", "row", "head"),
        **strided("lse", problem.lse, "batch", "head", "row"),
    }
    builder.launch(kernel, grid, arguments)
    plan_combine(
        builder, split_kv, problem.out, problem.lse, min(problem.likely_most_tokens, tile_tokens)
    )


def _tile_rows(problem: Problem, kernel: Kernel, tokens: int) -> _RowTiling:
    heads = problem.q.shape[2]
    tile_heads = 1 if problem.pack_gqa is False else problem.group
    warp_rows = kernel.size("warp_rows")
    row_warps = min(ceil_div(tokens * tile_heads, warp_rows), kernel.size("consumers"))
    row_bits = (row_warps - 1).bit_length()
    row_tiles = ceil_div(tokens * tile_heads, warp_rows << row_bits)
    return _RowTiling(tile_heads, row_bits, row_tiles, heads // tile_heads * row_tiles)


def _count_load(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> Load:
    """With every request as long as its room. A tile here is one split of a request."""
    requests, tokens, _, _ = problem.q.shape
    tiles, keys = _tile_rows(problem, kernel, tokens).tiles, problem.most_keys(tokens)
    multiprocessors = builder.device.multiprocessors
    partitions = _count_partitions(builder, kernel, tiles)
    blocks = requests * ceil_div(keys, kernel.size("block_keys"))
    stacked = ceil_div(partitions * tiles, multiprocessors)
    return Load(1, stacked * ceil_div(requests, partitions), blocks * tiles / multiprocessors)


def _count_partitions(builder: PlanBuilder, kernel: Kernel, tiles: int) -> int:
    """A partition has one block for each tile. They fill one wave, or else a few, nearly."""
    wave = builder.device.multiprocessors * resident_blocks(builder.device, kernel)
    for waves in range(1, builder.heuristics.decode_most_waves + 1):
        partitions = waves * wave // tiles
        if partitions * tiles >= (waves - 1 + builder.heuristics.decode_full_wave) * wave:
            return partitions
    return max(partitions, 1)


def _key_alignment(kernel: Kernel, problem: Problem) -> int:
    return (problem.page_table and _box_rows(kernel, problem)) or 1


def _box_rows(kernel: Kernel, problem: Problem) -> int:
    """The keys in one TMA box, which never straddles pages. 0 where cp.async must serve."""
    if "k_map" not in kernel.parameters or not problem.key_capacity:
        return 0
    if problem.page_table is None:
        return kernel.size("block_keys")
    rows = math.gcd(problem.k.shape[1], kernel.size("block_keys"))
    return rows if rows >= LEAST_BOX_ROWS else 0


def _tma_arguments(kernel: Kernel, problem: Problem, box_rows: int) -> dict[str, Argument]:
    def tensor_map(cache: View) -> TensorMap:
        batch, rows, heads, columns = cache.shape
        size, span = cache.item_bytes, kernel.size("span")
        batch_stride, row_stride, head_stride = (stride * size for stride in cache.strides[:3])
        dims, strides = (columns, rows, heads, batch), (row_stride, head_stride, batch_stride)
        return TensorMap(cache.address, size, dims, strides, (span // size, box_rows, 1, 1), span)

    return {
        "k_map": box_rows and tensor_map(problem.k),
        "v_map": box_rows and tensor_map(problem.v),
        "box_rows": box_rows,
    }
