"""Launches of the sparse attention kernel, and the tiles that it shares with the block chooser."""

import math
from typing import NamedTuple

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Argument
from ..core.arguments import paging_arguments, strided
from ..core.builder import PlanBuilder, round_up
from ..core.problem import UNBOUNDED, Lengths, Problem
from ..core.selection import candidates_for
from ..core.staging import excuse_absent_keys
from ..core.tensor_maps import rows_map
from ..core.tiling import count_tiles, length_arguments, plan_table
from ..core.view import View

MAX_GROUP = 64


class Selection(NamedTuple):
    indices: View  # (batch, rows, kv_heads, slots)
    counts: View | None  # (batch, rows, kv_heads)
    block_size: int


class Compression(NamedTuple):
    """Compressed row c of a sequence stands for `length` keys, from key c * stride on."""

    length: int
    stride: int
    key_rows: int  # the most uncompressed keys that a sequence can have
    is_batched: bool  # rather than packed
    offsets: View | None = None  # of packed sequences' compressed rows


class Gating(NamedTuple):
    """The output holds the compressed branch, and becomes the gated sum of all three."""

    gates: View  # (batch, rows, heads, 3)
    window_out: View


def plan_selected(
    builder: PlanBuilder, problem: Problem, selection: Selection, gating: Gating | None = None
) -> None:
    kernel = _choose_kernel(builder, "sparse_attend", problem)
    arguments = {
        **selection_arguments(selection),
        **_key_arguments(problem, None),
        **_attend_arguments(kernel, problem, selection.block_size, gating),
    }
    launch_tiles(builder, kernel, problem, _padded_group(kernel, problem), arguments)


def plan_compressed(builder: PlanBuilder, problem: Problem, compression: Compression) -> None:
    kernel = _choose_kernel(builder, "sparse_attend", problem)
    arguments = {
        **selection_arguments(None),
        **_key_arguments(problem, compression),
        **_attend_arguments(kernel, problem),
    }
    launch_tiles(builder, kernel, problem, problem.group, arguments)


def plan_choice(
    builder: PlanBuilder,
    problem: Problem,
    compression: Compression,
    selection: Selection,
    forced: tuple[int, int],
) -> None:
    """Writes the selection, from the problem's q, k and lse. `forced` is (first, recent)."""
    kernel = _choose_kernel(builder, "sparse_choose", problem)
    overhang = (compression.length - 1) // compression.stride
    if overhang > kernel.size("most_overhang"):
        raise Unsupported(
            f"compress_length is {compression.length}; up to {kernel.size('most_overhang') + 1} "
            f"times compress_stride, which is {compression.stride}, is supported"
        )
    if selection.indices.shape[3] > kernel.size("most_slots"):
        raise Unsupported(
            f"num_blocks is {selection.indices.shape[3]}; up to {kernel.size('most_slots')} are "
            "supported. selected_attention takes any number that you choose yourself."
        )
    arguments = {
        **selection_arguments(selection),
        **_key_arguments(problem, compression),
        "block_shift": (selection.block_size // compression.stride).bit_length() - 1,
        "overhang": overhang,
        "first_blocks": forced[0],
        "recent_blocks": forced[1],
    }
    launch_tiles(builder, kernel, problem, _padded_group(kernel, problem), arguments)


def _padded_group(kernel: Kernel, problem: Problem) -> int:
    """The rows that a token takes in a tile, if its heads are to share a selection."""
    return round_up(problem.group, kernel.size("head_multiple"))


def _choose_kernel(builder: PlanBuilder, family: str, problem: Problem) -> Kernel:
    if problem.group > MAX_GROUP:
        raise Unsupported(
            f"q has {problem.group} heads for each KV head; up to {MAX_GROUP} are supported. "
            "Split q's heads among several calls."
        )
    excuse_absent_keys(builder, problem)
    return candidates_for(builder.device, problem, family)[0]


def selection_arguments(selection: Selection | None) -> dict[str, Argument]:
    indices, counts, block_size = selection or (None, None, 0)
    return {
        **strided("block_indices", indices, "batch", "row", "head", "slot"),
        **strided("block_counts", counts, "batch", "row", "head"),
        "slots": 0 if indices is None else indices.shape[3],
        "block_size": block_size,
    }


def _key_arguments(problem: Problem, compression: Compression | None) -> dict[str, Argument]:
    arguments = {
        **strided("k", problem.k, "batch", "row", "head"),
        **strided("cu_seqlens_compressed", compression and compression.offsets, "batch"),
        "key_batches": problem.k.shape[0],
    }
    if compression is None:
        return arguments | {
            "key_rows": problem.key_capacity,
            "paged": int(problem.page_table is not None),
            "reach": min(problem.mask.right + 1, UNBOUNDED),
            "key_stride": 1,
            "compressed_rows": -1,
        }
    return arguments | {
        "key_rows": compression.key_rows,
        # With a batch entry for each sequence, offsets give only lengths, as for pages.
        "paged": int(compression.is_batched),
        "reach": 1 + compression.stride - compression.length,
        "key_stride": compression.stride,
        "compressed_rows": problem.k.shape[1],
    }


def _attend_arguments(
    kernel: Kernel, problem: Problem, block_size: int = UNBOUNDED, gating: Gating | None = None
) -> dict[str, Argument]:
    gates, window_out = gating or (None, None)
    arguments = {
        **paging_arguments(problem.page_table, problem.k),
        **strided("v", problem.v, "batch", "row", "head"),
        **strided("out", problem.out, "batch", "row", "head"),
        **strided("gates", gates, "batch", "row", "head", "branch"),
        **strided("window_out", window_out, "batch", "row", "head"),
        "out_dim": problem.out.shape[3],
        "gate_bytes": 0 if gates is None else gates.item_bytes,
    }
    if "k_map" in kernel.parameters:
        step_rows = min(kernel.size("step_keys"), block_size)
        rows = step_rows if problem.page_table is None else math.gcd(problem.k.shape[1], step_rows)
        arguments |= {"step_rows": step_rows, "box_rows": rows}
        for name, view in (("k", problem.k), ("v", problem.v)):
            arguments |= rows_map(name, view, rows, kernel.size(f"{name}_span"), problem.q.address)
    return arguments


def launch_tiles(
    builder: PlanBuilder,
    kernel: Kernel,
    problem: Problem,
    pitch: int,
    own: dict[str, Argument],
) -> None:
    """One block for each tile. Packed sequences first get their table."""
    batch, rows, _, head_dim = problem.q.shape
    tile_tokens = kernel.size("tile_rows") // pitch
    records, tiles = count_tiles(batch, rows, tile_tokens, problem.is_packed)
    blocks = tiles * problem.k.shape[2]
    if blocks >= UNBOUNDED:
        raise Unsupported(f"the call has {blocks} tiles; divide it into calls of under 2^30")
    arguments = {
        **own,
        **strided("q", problem.q, "batch", "row", "head"),
        **strided("lse", problem.lse, "batch", "head", "row"),
        **length_arguments(problem.lengths or Lengths()),
        "head_dim": head_dim,
        "scale": problem.scores.scale,
        "sequence_table": 0,
        "records": records,
        "query_rows": rows,
        "tiles": tiles,
        "tile_tokens": tile_tokens,
        "group": problem.group,
        "pitch": pitch,
    }
    if problem.is_packed:
        table = {**arguments, "sequences": batch, "most_tiles": tiles}
        arguments["sequence_table"] = plan_table(builder, records, table)
    builder.launch(kernel, blocks, arguments)
