"""A thread block's tile and its rows, as records in shared memory.

The main loop has few registers to spare, so it reads the fields that it needs when it needs them.
"""

from typing import Any, NamedTuple, TypeVar, get_type_hints

from cutlass import Boolean, Constexpr, Float32, Int32, cute

from aot_build.declaration import Parameters

from ...common.dropout import read_seed, stream_of
from ...common.mask import Mask, Span, position_offset
from ...common.patterns import read_range
from ...common.scales import read_scales
from ...common.sequences import Sequence
from ...common.split_table import read_splits
from ...common.tile_scheduler import Tiling, Work, place_in_sections, ragged_work
from ...hardware import memory, ptx
from ...hardware.ptx import select
from .config import ROW_RECORD_BYTES, SharedStorage

Record = TypeVar("Record", "Tile", "Row")


class Tile(NamedTuple):
    scale: Float32
    out_scale: Float32
    batch: Int32
    query_start: Int32
    offset: Int32  # from a token's index to its position
    kv_head: Int32
    key_batch: Int32
    key_start: Int32
    split: Int32
    splits: Int32
    first_slot: Int32  # of the sequence's partial results


class Row(NamedTuple):
    """A row that has no query sees no key."""

    first_key: Int32
    key_end: Int32
    token: Int32  # within its sequence
    head: Int32
    is_written: Int32
    stream: Int32  # of dropout

    @property
    def keys(self) -> Span:
        """Those that every mask but `block_mask` leaves."""
        return Span(self.first_key, self.key_end)


def read_tile(shared: SharedStorage) -> Tile:
    return _read(Tile, shared.tile_record)


def read_row(shared: SharedStorage, index: Int32) -> Row:
    return _read(Row, shared.row_records + index * ROW_RECORD_BYTES)


@cute.jit
def find_work(p: Parameters) -> tuple[Work, Int32]:
    """The thread block's work and its record in the table. A ragged batch's grid has spare ones."""
    item, zero = Int32(cute.arch.block_idx()[0]), Int32(0)
    tiling = Tiling(p.tile_tokens, ptx.ceil_divide(p.group, p.tile_heads), p.cached_keys)
    work, record = Work.none(), zero
    if p.sequence_table != 0:
        work, record = ragged_work(p, tiling, item, zero, has_splits=True)
    else:
        sets, tiles = p.records * p.head_sets, ptx.ceil_divide(p.query_rows, p.tile_tokens)
        tile, head_set = place_in_sections(tiling, item, sets, tiles, p.key_rows)
        batch, head_set = ptx.divide(head_set, p.head_sets)
        sequence = Sequence(batch, zero, p.query_rows, p.query_rows, batch, zero, p.key_rows)
        work = Work(Boolean(True), sequence, tile, head_set)
    return work, record


@cute.jit
def write_records(
    config: Constexpr, p: Parameters, shared: SharedStorage, work: Work, record: Int32
) -> None:
    """All threads call it, and may read the records afterwards."""
    sequence, index = work.sequence, Int32(cute.arch.thread_idx()[0])
    if index < config.tile_rows:
        split, number = ptx.divide(work.tile, ptx.ceil_divide(sequence.query_rows, p.tile_tokens))
        kv_head, set_in_group = ptx.divide(work.head_set, ptx.ceil_divide(p.group, p.tile_heads))
        offset = position_offset(p, sequence.query_length, sequence.key_length)
        if index == 0:
            scale, out_scale = Float32(0.0), Float32(0.0)
            if sequence.query_length > 0:  # Rows outside every sequence have no scales to read.
                scale, out_scale = read_scales(p, sequence.batch, kv_head)
            splits, first_slot = read_splits(p, record)
            keys = (kv_head, sequence.key_batch, sequence.key_start)
            queries = (sequence.batch, sequence.query_start, offset)
            tile = Tile(scale, out_scale, *queries, *keys, split, splits, first_slot)
            _write(shared.tile_record, tile)

        step, member = ptx.divide(index, p.tile_heads)
        token, member = number * p.tile_tokens + step, set_in_group * p.tile_heads + member
        is_written = (step < p.tile_tokens) & (member < p.group) & (token < sequence.query_rows)
        has_query, head = is_written & (token < sequence.query_length), kv_head * p.group + member
        seen = Mask.of(p).keys_of(token + offset, select(has_query, sequence.key_length, 0))
        seen = seen.within(read_range(p, sequence.batch, sequence.query_start + token, has_query))
        stream = stream_of(read_seed(p), sequence.batch, head)
        row = Row(seen.first, seen.end, token, head, Int32(is_written), stream)
        _write(shared.row_records + index * ROW_RECORD_BYTES, row)
    cute.arch.barrier()


def _read(kind: type[Record], address: Int32) -> Record:
    fields = get_type_hints(kind).values()
    return kind(*(memory.load(address + 4 * i, field) for i, field in enumerate(fields)))


def _write(address: Int32, fields: tuple[Any, ...]) -> None:
    for i, value in enumerate(fields):
        memory.store(address + 4 * i, value)
