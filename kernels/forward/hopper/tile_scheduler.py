"""The warp that chooses a thread block's tiles, describes them and loads their queries."""

from cutlass import Boolean, Constexpr, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters

from ...common.dropout import read_seed
from ...common.mask import KeyBlocks, Mask, Span, position_offset
from ...common.patterns import hull, read_range
from ...common.scales import positive_scale, read_scales, sign_of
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
from .block_list import lane_tokens
from .config import Config, SharedStorage
from .tile import Tile, publish_tile


@cute.jit
def schedule_tiles(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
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
            tile = _describe(config, p, work, *read_splits(p, record))
            has_all = config.patterns or config.dropout
            publish_tile(shared, number, tile[: None if has_all else Tile._fields.index("token")])
            _load_queries(config, p, shared, number, tile)
            number += 1
    publish_tile(shared, number, (Int32(0),))


@cute.jit
def _batched_work(config: Constexpr, p: Parameters, number: Int32) -> Work:
    work = uniform_work(p, number)
    if const_expr(config.patterns):
        if p.work_order != 0:
            work = ordered_work(p, number)
    return work


def _tiling(p: Parameters) -> Tiling:
    return Tiling(p.tile_tokens, ptx.ceil_divide(p.group, p.tile_heads), p.cached_keys)


def _describe(config: Config, p: Parameters, work: Work, splits: Int32, first_slot: Int32) -> Tile:
    sequence = work.sequence
    split, tile = ptx.divide(work.tile, ptx.ceil_divide(sequence.query_rows, p.tile_tokens))
    kv_head, set_in_group = ptx.divide(work.head_set, ptx.ceil_divide(p.group, p.tile_heads))
    head_in_group = set_in_group * p.tile_heads
    token = tile * p.tile_tokens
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
    own = blocks_of_split(whole.count_to(key_end), split, splits)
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
        split=split,
        batch=sequence.batch,
        first_head=kv_head * p.group + head_in_group,
        heads=ptx.minimum(p.group - head_in_group, p.tile_heads),
        first_row=sequence.query_start + token,
        tokens=ptx.minimum(sequence.query_rows - token, p.tile_tokens),
        used_tokens=used_tokens,
        kv_head=kv_head,
        key_batch=sequence.key_batch,
        key_start=sequence.key_start,
        splits=splits,
        first_slot=first_slot + token * splits + split,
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
    columns = layout.span // ELEMENT_BYTES[config.dtype]
    corners = _query_corners(tile, layout.boxes, columns)
    if const_expr(config.query_stages == 1):
        with cute.arch.elect_one():
            for corner in corners:
                tma.prefetch_box(p.q_map, corner)
    barrier = shared.q.pipeline.expect(number, p.tile_tokens * p.tile_heads * layout.row_bytes)
    with cute.arch.elect_one():
        for box, corner in enumerate(corners):
            target = shared.q.slot_address(number) + box * layout.box_bytes
            tma.load_box(p.q_map, corner, target, barrier)


def _query_corners(tile: Tile, boxes: int, columns: int) -> list[tuple[Int32 | int, ...]]:
    return [(box * columns, tile.first_head, tile.first_row, tile.batch) for box in range(boxes)]
