"""Plans the Hopper forward kernel: its tensor maps and the order of its tiles."""

import math

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Argument
from ..core.arguments import (
    dropout_arguments,
    mask_arguments,
    modifier_arguments,
    output_arguments,
    paging_arguments,
    pattern_arguments,
    scale_arguments,
    strided,
)
from ..core.builder import PlanBuilder, ceil_div, round_up
from ..core.copy import plan_copy
from ..core.problem import UNBOUNDED, Problem
from ..core.tensor_maps import LEAST_BOX_ROWS, rows_map, tile_map
from ..core.tiling import Tiling, entry_arguments
from ..core.view import VECTOR_BYTES, View
from ..core.warmup import warmup_arguments
from .order import plan_order
from .splits import count_resident, planned_tiles

_DROPOUT_PATCH = 64  # keys that share a hash (kernels/common/dropout.py)
_SKEW = 8  # columns: half a sector (skew_of in kernels/forward/hopper/tile.py)


def plan_hopper(builder: PlanBuilder, problem: Problem, kernel: Kernel) -> None:
    bias = _stage_bias(builder, problem.scores.bias, kernel.size("tile_keys"))
    with planned_tiles(builder, problem, kernel) as tiling:
        _launch(builder, problem, kernel, tiling, bias)


def _launch(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, tiling: Tiling, bias: View | None
) -> None:
    items = tiling.most_tiles * tiling.head_sets
    if items >= UNBOUNDED:
        raise Unsupported(f"the call has {items} tiles; divide it into calls of under 2^30")
    grid = min(items, count_resident(builder, kernel))
    arguments = {
        "q_map": tile_map(problem.q, tiling, kernel.size("q_span")),
        **_key_arguments(builder, problem, kernel, bias),
        "streams_keys": int(_streams_keys(problem, tiling)),
        **tiling.arguments,
        **_order(builder, problem, tiling, grid),
        **mask_arguments(problem),
        **scale_arguments(problem.scores),
        **paging_arguments(problem.page_table, problem.k),
        **output_arguments(problem),
    }
    if "warm_keys" in kernel.parameters:
        # Where the decode kernel has gone first, most requests are done.
        is_wanted = problem.page_table is not None and not problem.skipped_tokens
        threads = grid * 2 * kernel.size("tile_rows") * is_wanted  # A consumer warp has 16 rows.
        arguments |= entry_arguments(problem) | warmup_arguments(builder, problem, threads)
    if kernel.config["modifiers"]:
        arguments |= modifier_arguments(problem.scores._replace(bias=bias))
        arguments |= {"bias_map": arguments["q_map"], "bias_key_mask": 0}
        if bias is not None:
            arguments["bias_map"] = tile_map(bias, tiling, kernel.size("bias_span"))
            if problem.scores.bias and problem.scores.bias.strides[3]:
                arguments["bias_key_mask"] = -VECTOR_BYTES // bias.item_bytes
    if kernel.config.get("patterns"):
        arguments |= pattern_arguments(problem.mask) | plan_order(builder, problem, kernel, tiling)
    if kernel.config.get("dropout"):
        arguments |= dropout_arguments(problem.dropout)
    builder.launch(kernel, grid, arguments)


def _key_arguments(
    builder: PlanBuilder, problem: Problem, kernel: Kernel, bias: View | None
) -> dict[str, Argument]:
    """How K and V are loaded: by TMA, or row by row if the pages are small."""
    tile_keys, is_paged = kernel.size("tile_keys"), problem.page_table is not None
    box_rows = _box_rows(problem, tile_keys)
    heuristics, is_fp8 = builder.heuristics, problem.k.item_bytes == 1
    least_rows = heuristics.least_fp8_box_rows if is_fp8 else heuristics.least_box_rows
    # With the least box, a warp still has a lane for each box of a block.
    if is_paged and box_rows < max(least_rows, LEAST_BOX_ROWS):
        box_rows = 0
    alignment = max(box_rows, 1) if is_paged else 1
    if bias is not None:
        alignment = VECTOR_BYTES // bias.item_bytes
    if problem.dropout is not None:
        alignment = max(alignment, _DROPOUT_PATCH)
    if problem.is_invariant or problem.mask.block_mask is not None:
        alignment = tile_keys
    arguments: dict[str, Argument] = {
        "box_rows": box_rows,
        "key_alignment": alignment,
        "odd_head_skew": _SKEW if box_rows and _gains_by_skew(problem, kernel) else 0,
        "key_width": problem.k.shape[3],
        "value_width": problem.v.shape[3],
        "is_near": int(not box_rows and _is_near(problem.k) and _is_near(problem.v)),
    }
    for name, view in (("k", problem.k), ("v", problem.v)):
        arguments |= strided(name, view, "batch", "row", "head")
        if box_rows:
            span = kernel.size(f"{name}_span")
            arguments |= rows_map(name, view, box_rows, span, problem.q.address)
        else:
            arguments |= dict.fromkeys((f"{name}_map", f"{name}_row_step", f"{name}_head_step"), 0)
    return arguments


def _is_near(cache: View) -> bool:
    """Whether 32 bits can count the vectors from a head's first row to its last."""
    last = sum((cache.shape[axis] - 1) * cache.strides[axis] for axis in (0, 1))
    return last * cache.item_bytes < 2**32 * VECTOR_BYTES


def _streams_keys(problem: Problem, tiling: Tiling) -> bool:
    """Whether a sequence of one tile reads each of many keys once, so L2 should evict them first.

    On an H100 that gained decodes 6%, and up to 10% beside prompts, whose keys then stay in L2.
    """
    is_cache = problem.page_table is not None or tiling.arguments["partitions"] != 0
    return is_cache and tiling.head_sets == problem.k.shape[2]


def _gains_by_skew(problem: Problem, kernel: Kernel) -> bool:
    """Whether dense odd heads start inside a sector, and the kernel has columns for the skew.

    It regroups the terms of a score. So the strides have no say, and a call whose bits must ignore
    the page size has none.
    """
    widths = (problem.k.shape[3], "head_dim"), (problem.v.shape[3], "value_dim")
    return not problem.is_invariant and all(
        width % (2 * _SKEW) == _SKEW and width + _SKEW <= kernel.size(name)
        for width, name in widths
    )


def _box_rows(problem: Problem, tile_keys: int) -> int:
    """The keys in one TMA box: a whole block, or a power of two that never straddles pages."""
    if problem.page_table is None:
        return tile_keys
    if problem.lengths is not None and problem.lengths.cache_leftpad is not None:
        return 1
    return math.gcd(problem.k.shape[1], tile_keys & -tile_keys)


def _stage_bias(builder: PlanBuilder, bias: View | None, tile_keys: int) -> View | None:
    """The bias as (batch, rows, heads, keys), copied if TMA cannot read it where it lies.

    Broadcast axes stay broadcast. One that is the same for all keys is spread over one block.
    """
    if bias is None or not bias.shape[3]:
        return None
    batch, heads, rows, keys = bias.shape
    if bias.strides[3] != 1 or not bias.has_aligned_rows:
        outer = zip(bias.shape[:3], bias.strides, strict=False)
        distinct = tuple(size if stride else 1 for size, stride in outer)
        keys = keys if bias.strides[3] else tile_keys
        width = round_up(keys, VECTOR_BYTES // bias.item_bytes)
        staged = builder.scratch((*distinct, width), bias.dtype)
        plan_copy(builder, bias._replace(shape=(*distinct, keys)), staged)
        bias = staged
    batch_stride, head_stride, row_stride, _ = bias.strides
    shape, strides = (batch, rows, heads, keys), (batch_stride, row_stride, head_stride, 1)
    return View(bias.address, shape, strides, bias.dtype)


def _order(
    builder: PlanBuilder, problem: Problem, tiling: Tiling, grid: int
) -> dict[str, Argument]:
    """kernels/common/tile_scheduler.py explains the pairs and the tail."""
    heuristics = builder.heuristics
    tiles = ceil_div(problem.q.shape[1], tiling.tile_tokens)
    sets = problem.q.shape[0] * tiling.head_sets
    key_bytes = (problem.k.shape[3] + problem.v.shape[3]) * problem.k.item_bytes
    cached_keys = int(builder.device.l2_bytes * heuristics.forward_l2_share) // key_bytes
    rounds = paired = tail = 0
    if problem.lengths is None and problem.mask.is_bounded:
        rounds, spare_pairs = divmod(sets // 2 * tiles, grid)
        # In rounds, with a step's time for each tile's start: how far the longest tile sticks out.
        idle = (tiles + 1) / (tiles + 3) - spare_pairs / grid
        tail_heads = 2 * (spare_pairs + grid) / tiles * problem.k.shape[2] / tiling.head_sets
        if idle > heuristics.uncached_tail_cost or tail_heads * problem.k.shape[1] <= cached_keys:
            rounds = max(rounds - 1, 0)
        paired = rounds * grid // tiles * 2
        tail = sets - paired
    return {
        "sequence_tiles": tiles,
        "paired_rounds": rounds,
        "paired_sets": paired,
        "tail_sets": tail,
        "cached_keys": cached_keys,
    }
