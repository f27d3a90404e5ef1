"""The warp that chooses a thread block's tiles, describes them and loads their queries."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters

from ...common.dropout import read_seed
from ...common.mask import KeyBlocks, Mask, Span, position_offset
from ...common.patterns import hull, read_range
from ...common.scales import positive_scale, read_scales, sign_of
from ...common.sequences import read_entry
from ...common.split_kv import AlignedShare, Extent, Split, Tokens
from ...common.split_table import blocks_of_split, read_splits
from ...common.tile_scheduler import (
    Tiling,
    Work,
    claim_item,
    ordered_work,
    ragged_work,
    uniform_work,
)
from ...hardware import ptx, tma
from ...hardware.formats import ELEMENT_BYTES
from ...hardware.ptx import select
from ...hardware.shared_memory import SharedTile
from ...hardware.warp import first_lane
from .block_list import lane_tokens
from .config import Config, SharedStorage
from .tile import Tile, publish_tile, skew_of

_Corners: TypeAlias = list[tuple[Int32 | int, ...]]


class _Part(NamedTuple):
    """What a work item has of its tile. `Tile` explains the last three."""

    blocks_of: Callable[[Int32], Span]  # given how many blocks of keys the tile has
    split: Int32
    slot_stride: Int32
    first_slot: Int32


@cute.jit
def schedule_tiles(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
    if const_expr(not config.takes_shares):
        _take_items(config, p, shared)
    elif p.partitions != 0:
        _take_share(config, p, shared)
    else:
        _take_items(config, p, shared)


@cute.jit
def _take_items(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
    """Takes tiles in the order of common/tile_scheduler.py."""
    number, record = Int32(0), Int32(0)
    more = Boolean(True)
    while more:
        # Claiming a tile no earlier than it is needed keeps the dynamic order balanced.
        shared.tile_wanted.wait_empty(number)
        work = Work.none()
        if p.sequence_table == 0:
            work = _batched_work(config, p, number)
        else:
            work, record = ragged_work(p, _tiling(p), claim_item(p, number), record, True)
        more = work.exists
        if more:
            tile = _describe_item(config, p, work, *read_splits(p, record))
            _publish(config, shared, number, tile)
            _load_queries(config, p, shared, number, tile)
            number += 1
    publish_tile(shared, number, (Int32(0),))


@cute.jit
def _take_share(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
    """Takes one head set of a partition of common/split_kv.py, so no table is needed."""
    partition, head_set = ptx.divide(cute.arch.block_idx()[0], p.head_sets)
    # The warp has too few registers to measure several requests at once.
    measure = partial(_measure, config, p)
    share = AlignedShare(p, partition, measure, (head_set == 0) & first_lane(), 1)
    number, split = Int32(0), share.first_split()
    while split.blocks > 0:
        tile = _describe_split(config, p, split, head_set)
        shared.tile_wanted.wait_empty(number)
        _publish(config, shared, number, tile)
        _load_queries(config, p, shared, number, tile)
        share.record(split, Tokens(tile.batch, tile.first_row, tile.tokens))
        number += 1
        split = share.next_split()
    shared.tile_wanted.wait_empty(number)
    publish_tile(shared, number, (Int32(0),))


@cute.jit
def _batched_work(config: Constexpr, p: Parameters, number: Int32) -> Work:
    work = uniform_work(p, number)
    if const_expr(config.patterns):
        if p.work_order != 0:
            work = ordered_work(p, number)
    return work


def _publish(config: Config, shared: SharedStorage, number: Int32, tile: Tile) -> None:
    has_all = config.patterns or config.dropout
    publish_tile(shared, number, tile[: None if has_all else Tile._fields.index("token")])


def _tiling(p: Parameters) -> Tiling:
    return Tiling(p.tile_tokens, ptx.ceil_divide(p.group, p.tile_heads), p.cached_keys)


def _measure(config: Config, p: Parameters, request: Int32) -> Extent:
    """Every tile counts as the sequence's longest. That only decides where the cuts lie."""
    sequence = read_entry(p, request).longer_than(p.skipped_tokens)
    first = position_offset(p, sequence.query_length, sequence.key_length)
    keys = Mask.of(p).keys_of_any(first, first + sequence.query_length - 1, sequence.key_length)
    count = select(sequence.query_length > 0, ptx.minimum(keys.end - keys.first, p.most_keys), 0)
    tiles = ptx.ceil_divide(sequence.query_rows, p.tile_tokens)
    return Extent(tiles, KeyBlocks(Int32(0), config.tile_keys).count_to(count))


def _describe_split(config: Config, p: Parameters, split: Split, head_set: Int32) -> Tile:
    def blocks_of(blocks: Int32) -> Span:
        end = split.first_block + split.blocks
        end = select(end == split.tile_blocks, blocks, ptx.minimum(end, blocks))
        return Span(ptx.minimum(split.first_block, blocks), end)

    work = Work(Boolean(True), read_entry(p, split.request), split.tile, head_set)
    part = _Part(blocks_of, split.first_block, Int32(split.slot >= 0), split.slot * p.tile_tokens)
    return _describe(config, p, work, part)


def _describe_item(
    config: Config, p: Parameters, work: Work, splits: Int32, first_slot: Int32
) -> Tile:
    split, tile = ptx.divide(work.tile, ptx.ceil_divide(work.sequence.query_rows, p.tile_tokens))
    blocks_of = partial(blocks_of_split, split=split, splits=splits)
    first_slot += tile * p.tile_tokens * splits + split
    part = _Part(blocks_of, split, select(splits > 1, splits, 0), first_slot)
    return _describe(config, p, work._replace(tile=tile), part)


def _describe(config: Config, p: Parameters, work: Work, part: _Part) -> Tile:
    sequence = work.sequence
    kv_head, set_in_group = ptx.divide(work.head_set, ptx.ceil_divide(p.group, p.tile_heads))
    head_in_group = set_in_group * p.tile_heads
    token = work.tile * p.tile_tokens
    used_tokens = ptx.minimum(sequence.query_length - token, p.tile_tokens)
    position = token + position_offset(p, sequence.query_length, sequence.key_length)

    def keys_of(own: Int32) -> Span:
        given = read_range(p, sequence.batch, sequence.query_start + token + own, own < used_tokens)
        return Mask.of(p).keys_of(position + own, sequence.key_length).within(given)

    keys = Mask.of(p).keys_of_any(position, position + used_tokens - 1, sequence.key_length)
    if config.patterns:
        keys = hull([keys_of(own) for own in lane_tokens(config)])
    key_end = select(used_tokens > 0, keys.end, 0)
    whole = KeyBlocks.covering(keys, config.tile_keys, p.key_alignment)
    own = part.blocks_of(whole.count_to(key_end))
    key_end = ptx.minimum(key_end, whole.key(own.end))
    # A tile with no keys still takes one block, of zeros and wholly masked.
    first_key = ptx.minimum(whole.key(own.first), key_end)
    blocks = ptx.maximum(own.end - own.first, 1)

    scale, out_scale = read_scales(p, sequence.batch, kv_head)
    seed = Int64(0)
    if config.dropout:
        seed, out_scale = read_seed(p), out_scale * p.keep_scale
    return Tile(
        blocks=blocks,
        first_key=first_key,
        key_end=key_end,
        position=position,
        scale=positive_scale(scale),
        sign=sign_of(scale),
        out_scale=out_scale,
        split=part.split,
        batch=sequence.batch,
        first_head=kv_head * p.group + head_in_group,
        heads=ptx.minimum(p.group - head_in_group, p.tile_heads),
        first_row=sequence.query_start + token,
        tokens=ptx.minimum(sequence.query_rows - token, p.tile_tokens),
        used_tokens=used_tokens,
        kv_head=kv_head,
        key_batch=sequence.key_batch,
        key_start=sequence.key_start,
        slot_stride=part.slot_stride,
        first_slot=part.first_slot,
        streams_keys=select(sequence.query_rows <= p.tile_tokens, p.streams_keys, 0),
        token=token,
        seed_low=Int32(seed),
        seed_high=Int32(seed >> 32),
    )


@cute.jit
def _load_queries(
    config: Constexpr, p: Parameters, shared: SharedStorage, number: Int32, tile: Tile
) -> None:
    """Rows of other sequences and groups come along; they affect only rows that are not stored."""
    layout = shared.q.tile
    corners = _query_corners(config, p, tile, layout)
    if const_expr(config.query_stages == 1):
        _prefetch_queries(config, p, tile, corners)
    barrier = shared.q.pipeline.expect(number, p.tile_tokens * p.tile_heads * layout.row_bytes)
    with cute.arch.elect_one():
        for box, corner in enumerate(corners):
            target = shared.q.slot_address(number) + box * layout.box_bytes
            tma.load_box(p.q_map, corner, target, barrier)


@cute.jit
def _prefetch_queries(config: Constexpr, p: Parameters, tile: Tile, corners: _Corners) -> None:
    """Where memory bounds the call, as with up to 256 keys, this cost large tiles 5% on an H100."""
    if (tile.blocks > 256 // config.tile_keys) | (config.min_blocks > 1):
        with cute.arch.elect_one():
            for corner in corners:
                tma.prefetch_box(p.q_map, corner)


def _query_corners(config: Config, p: Parameters, tile: Tile, layout: SharedTile) -> _Corners:
    columns, skew = layout.span // ELEMENT_BYTES[config.dtype], skew_of(config, p, tile.kv_head)
    place = tile.first_head, tile.first_row, tile.batch
    return [(box * columns - skew, *place) for box in range(layout.boxes)]
