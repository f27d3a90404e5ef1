"""How queries are cut into tiles: GQA packing, and the table of ragged sequences."""

from typing import NamedTuple

from ..._plan import Address, Argument
from .arguments import strided
from .builder import PlanBuilder, ceil_div
from .problem import Lengths, Problem

GAPS = 2  # the packed rows before the first sequence and after the last
_MOST_MASKED_HEADS = 8  # in a tile, if each has a block_mask of its own


class Tiling(NamedTuple):
    """Row r of a tile is its token r // tile_heads, and head r % tile_heads of its head set."""

    tile_heads: int
    tile_tokens: int
    head_sets: int  # for one batch entry: kv_heads * ceil(group / tile_heads)
    records: int  # in the table of sequences
    most_tiles: int  # token tiles of all sequences; exact unless the queries are packed
    arguments: dict[str, Argument]


def choose_tile_heads(problem: Problem, tile_rows: int) -> int:
    """Query heads in one tile. It ignores the batch, so that results do too."""
    group, tokens = problem.group, problem.q.shape[1]
    if group == 1 or problem.pack_gqa is False:
        return 1

    def tiles(tile_heads: int) -> float:
        per_tile = tile_rows // tile_heads
        token_tiles = 1 / per_tile if problem.is_packed else ceil_div(tokens, per_tile)
        return ceil_div(group, tile_heads) * token_tiles

    blocks = problem.mask.block_mask
    differs_by_head = blocks is not None and blocks.strides[1] != 0
    fewest_sets = ceil_div(group, _MOST_MASKED_HEADS if differs_by_head else tile_rows)
    choices = [ceil_div(group, sets) for sets in range(fewest_sets, fewest_sets + 4)]
    best = min((tile_heads for tile_heads in choices if tile_heads > 1), key=tiles)
    # A tile takes every block that any of its rows keeps, so it should lie in one row of the mask.
    is_mixed = differs_by_head or problem.mask.mask_block % (tile_rows // best)
    if blocks is not None and is_mixed and tokens > tile_rows // 2 and not problem.pack_gqa:
        return 1
    return best if problem.pack_gqa or problem.is_packed or tiles(best) <= tiles(1) else 1


def plan_tiling(problem: Problem, tile_rows: int) -> Tiling:
    """Its arguments are those of a call that needs no table of sequences."""
    batch, tokens, heads, _ = problem.q.shape
    tile_heads = choose_tile_heads(problem, tile_rows)
    tile_tokens = tile_rows // tile_heads
    head_sets = heads // problem.group * ceil_div(problem.group, tile_heads)
    records, most_tiles = count_tiles(batch, tokens, tile_tokens, problem.is_packed)
    arguments: dict[str, Argument] = {
        "sequence_table": 0,
        "records": records,
        "query_rows": tokens,
        "key_rows": problem.key_capacity,
        "group": problem.group,
        "tile_heads": tile_heads,
        "tile_tokens": tile_tokens,
        "head_sets": head_sets,
    }
    return Tiling(tile_heads, tile_tokens, head_sets, records, most_tiles, arguments)


def count_tiles(batch: int, tokens: int, tile_tokens: int, is_packed: bool) -> tuple[int, int]:
    """The table's records, and the tiles of all sequences: for packed ones, an upper bound."""
    if not is_packed:
        return batch, batch * ceil_div(tokens, tile_tokens)
    records = batch + GAPS
    return records, (tokens + min(records, tokens) * (tile_tokens - 1)) // tile_tokens


def plan_table(
    builder: PlanBuilder,
    records: int,
    arguments: dict[str, Argument],
    family: str = "sequence_table",
) -> Address:
    """Launches the kernel that writes a header, and then each sequence's place and tiles."""
    kernel = builder.kernel(family)
    table = builder.scratch((1 + records, kernel.size("record_words")), "int32").address
    arguments = {"skipped_tokens": 0, **arguments, "sequence_table": table}
    builder.launch(kernel, 1, arguments, feeds=table)
    return table


def entry_arguments(problem: Problem) -> dict[str, Argument]:
    """The ENTRIES of kernels/common/sequences.py."""
    return {
        "sequences": problem.q.shape[0],
        "query_rows": problem.q.shape[1],
        "key_rows": problem.key_capacity,
        "key_batches": (problem.page_table or problem.k).shape[0],
        "paged": int(problem.page_table is not None),
        **length_arguments(problem.lengths or Lengths()),
    }


def length_arguments(lengths: Lengths) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for name, vector in zip(Lengths._fields, lengths, strict=True):
        arguments |= strided(name, vector, "batch")
    return arguments
