"""A work item: one tile of keys, and the queries of one set of heads that see it.

Its steps are blocks of queries from the last one back, each for every head of the set. Under a
causal mask all tiles of a head then start on the same block, which keeps Q, dO and dQ in L2, and a
tile reaches each block just after the tile before it, which is the deterministic order.

Items are claimed from a counter, a set's tiles in rising order. So a tile only ever waits for one
that is already running, however few thread blocks the GPU holds at once.
"""

from typing import Any, NamedTuple, Protocol, get_type_hints

from cutlass import Boolean, Float32, Int32, Int64, cute

from aot_build.declaration import Parameters

from ..common.mask import MASK, Mask, position_offset
from ..common.parameters import SCALES, Group
from ..common.scales import read_scales
from ..common.sequences import Sequence
from ..common.tile_scheduler import Tiling, Work, ragged_work
from ..hardware import memory, ptx
from ..hardware.ptx import select
from . import workspace

RECORD_BYTES = 80

WORK: Group = {
    "counter": "address",
    "sequence_table": "address",  # with the roles of queries and keys exchanged
    "records": "i32",
    "query_rows": "i32",
    "key_rows": "i32",
    "head_sets": "i32",  # kv_heads * splits
    "splits": "i32",  # of a GQA group; their dK and dV are then summed by another kernel
    "set_heads": "i32",
    # A section's sets take turns, a run of tiles each. The sets after bulk_sets are one section.
    "section_sets": "i32",
    "bulk_sets": "i32",
    "run_tiles": "i32",
    "cached_rows": "i32",  # with a table, the queries that a section may hold
    "deterministic": "i32",
    **workspace.STATISTICS,
    **workspace.DQ_ACCUM,
    **MASK,
    **{name: kind for name, kind in SCALES.items() if not name.startswith("sinks")},
}


class Sides(Protocol):
    """Of a step."""

    @property
    def tile_rows(self) -> Any: ...
    @property
    def tile_keys(self) -> Any: ...


class Sizes(Protocol):
    """What the schedules' settings have in common."""

    @property
    def dtype(self) -> str: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def tile_rows(self) -> int: ...
    @property
    def tile_keys(self) -> int: ...
    @property
    def modifiers(self) -> bool: ...
    @property
    def has_extras(self) -> bool:
        """Whether it takes `key_ranges`, `block_mask` and dropout."""


class Tile(NamedTuple):
    steps: Int32  # -1 when there is no more work
    top_row: Int32  # of the first step, within the sequence
    offset: Int32  # from a query's index to its position
    keys: Int32  # how many of the tile's keys exist
    scale: Float32
    value_scale: Float32
    first_head: Int32
    query_length: Int32
    batch: Int32
    head_set: Int32
    key_row: Int32  # in k and v
    stored_keys: Int32
    kv_head: Int32
    query_start: Int32
    first_block: Int32  # the sequence's first block of queries in the workspace
    number: Int32  # within the sequence
    follows_below: Int32  # blocks that start below this row have been reached by the tile before


class Step(NamedTuple):
    row: Int32  # within the sequence
    member: Int32  # of the head set
    is_partial: Int32  # whether `key_ranges` or `block_mask` may hide some of its weights
    stream: Int32  # of its head's dropout

    @staticmethod
    def at(row: Int32) -> "Step":
        return Step(row, Int32(0), Int32(0), Int32(0))

    def following(self, p: Parameters, tile_rows: int) -> "Step":
        wraps = self.member + 1 == p.set_heads
        row = select(wraps, self.row - tile_rows, self.row)
        return Step.at(row)._replace(member=select(~wraps, self.member + 1, 0))


def write_tile(address: Int32, tile: Tile) -> None:
    """A whole warp writes the tile's record to shared memory."""
    for start in range(0, len(tile), 4):
        memory.store(address + start * 4, *tile[start : start + 4], where=cute.arch.lane_idx() == 0)


def read_tile(address: Int32) -> Tile:
    """The fields that go unused cost nothing, so read again rather than hold registers."""
    kinds = get_type_hints(Tile).values()
    return Tile(*(memory.load(address + 4 * i, kind) for i, kind in enumerate(kinds)))


def first_band(sizes: Sizes, p: Parameters, tile: Tile, step: Step) -> Int64:
    block = tile.first_block + (step.row >> sizes.tile_rows.bit_length() - 1)
    return workspace.first_band(p, tile.first_head + step.member, block, sizes.tile_rows)


def dq_rows(sizes: Sizes, p: Parameters, tile: Tile, step: Step) -> workspace.DqRows:
    band, head = first_band(sizes, p, tile, step), tile.first_head + step.member
    row, used = tile.query_start + step.row, tile.query_length - step.row
    return workspace.dq_rows(p, band, head, row, used, sizes.head_dim)


def semaphore_of(sizes: Sizes, p: Parameters, tile: Tile, step: Step, index: Int32 | int) -> Int64:
    statistics = p.statistics + first_band(sizes, p, tile, step) * workspace.STATISTICS_BYTES
    return statistics + Int64(workspace.SEMAPHORES + 4 * index)


@cute.jit
def claim_item(p: Parameters) -> Int32:
    """A whole warp calls it."""
    item = Int32(0)
    if cute.arch.lane_idx() == 0:
        item = memory.atomic_increment(p.counter)
    return Int32(cute.arch.shuffle_sync(item, 0))


@cute.jit
def find_tile(sizes: Any, p: Parameters, item: Int32, record: Int32) -> tuple[Tile, Int32]:
    """A whole warp calls it. `record` is where the search of the sequence table goes on."""
    work = _uniform_work(sizes, p, item)
    if p.sequence_table != 0:
        work, record = _listed_work(sizes, p, item, record)
    return _describe(sizes, p, work), record


def _uniform_work(sizes: Sizes, p: Parameters, item: Int32) -> Work:
    tiles, sets = ptx.ceil_divide(p.key_rows, sizes.tile_keys), p.records * p.head_sets
    first_set = ptx.divide(item, p.section_sets * tiles)[0] * p.section_sets
    first_set = ptx.minimum(first_set, p.bulk_sets)
    width = select(first_set < p.bulk_sets, p.section_sets, sets - p.bulk_sets)
    turn, rank = ptx.divide(item - first_set * tiles, width * p.run_tiles)
    first_tile = turn * p.run_tiles
    head_set, tile = ptx.divide(rank, ptx.clamp(tiles - first_tile, 1, p.run_tiles))
    batch, head_set = ptx.divide(first_set + head_set, p.head_sets)
    zero = Int32(0)
    exchanged = Sequence(batch, zero, p.key_rows, p.key_rows, batch, zero, p.query_rows)
    return Work(item < sets * tiles, exchanged, first_tile + tile, head_set)


def _listed_work(sizes: Sizes, p: Parameters, item: Int32, record: Int32) -> tuple[Work, Int32]:
    tiling = Tiling(Int32(sizes.tile_keys), Int32(1), p.cached_rows)
    work, record = ragged_work(p, tiling, item, record)
    last = ptx.ceil_divide(work.sequence.query_rows, sizes.tile_keys) - 1
    return work._replace(tile=last - work.tile), record


def _describe(sizes: Sizes, p: Parameters, work: Work) -> Tile:
    batch, key_start, key_rows, key_length, _, query_start, query_length = work.sequence
    first_key = work.tile * sizes.tile_keys
    keys = ptx.clamp(key_length - first_key, 0, sizes.tile_keys)
    mask, offset = Mask.of(p), position_offset(p, query_length, key_length)
    first, end = mask.queries_of_any(first_key, first_key + keys - 1, offset, query_length)
    top_block = ptx.divide(ptx.maximum(end - 1, 0), sizes.tile_rows)[0]
    blocks = top_block + 1 - ptx.divide(first, sizes.tile_rows)[0]
    steps = select(work.exists & (keys > 0) & (first < end), blocks * p.set_heads, 0)
    return Tile(
        steps=select(work.exists, steps, -1),
        top_row=top_block * sizes.tile_rows,
        offset=offset,
        keys=keys,
        scale=Float32(0.0),
        value_scale=Float32(0.0),
        first_head=work.head_set * p.set_heads,
        query_length=query_length,
        batch=batch,
        head_set=work.head_set,
        key_row=key_start + first_key,
        stored_keys=key_rows - first_key,
        kv_head=Int32(0),
        query_start=query_start,
        first_block=workspace.first_block(p, batch, query_start, sizes.tile_rows),
        number=work.tile,
        follows_below=select(
            work.tile > 0, mask.queries_of(first_key - 1, offset, query_length).end, 0
        ),
    )


@cute.jit
def with_scales(p: Parameters, tile: Tile) -> Tile:
    """Adds what `find_tile` leaves out: the KV head, and its factors."""
    kv_head = ptx.divide(tile.head_set, p.splits)[0]
    scale, value_scale = Float32(0.0), Float32(0.0)
    if tile.steps > 0:
        scale, value_scale = read_scales(p, tile.batch, kv_head)
    return tile._replace(kv_head=kv_head, scale=scale, value_scale=value_scale)


@cute.jit
def semaphore_wait(counter: Int64, tile: Tile, step: Step, tiles: Int32) -> None:
    """Waits until the step's dq_accum has the sums of the sequence's first `tiles` tiles.

    A block that no earlier tile reaches has nothing to wait for.
    """
    seen = select(step.row < tile.follows_below, Int32(0), tiles)
    while seen < tiles:
        seen = memory.load_acquire(counter)


def semaphore_signal(counter: Int64, tile_number: Int32, where: Boolean) -> None:
    """Signals by a maximum, so that sequences which overlap by wrong offsets cannot hang."""
    memory.atomic_max_release(counter, tile_number + 1, where)
