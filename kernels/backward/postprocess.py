"""Scales and rounds dq_accum (workspace.py) into dQ, where the main kernel has not."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters

from ..common.arrays import address_in
from ..common.parameters import SCALES, strided
from ..common.scales import score_scale
from ..hardware import memory, ptx
from ..hardware.fragments import THREAD_ROWS, column_offset, first_column
from ..hardware.ptx import as_floats, as_words, select
from ..hardware.runtime_formats import FLOAT32, narrow
from ..hardware.target import target_of
from . import workspace
from .output import store_chunk

_PASS_FRAGMENTS = 8


@dataclass(frozen=True)
class Config:
    arch: str


class _Rows(NamedTuple):
    """Those of a band that are left to write."""

    first: Int32
    have_sums: Boolean  # or are zeros


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            **workspace.BAND_PER_WARP,
            **{name: kind for name, kind in SCALES.items() if not name.startswith(("sinks", "v_"))},
            **strided("grad_q", "batch", "row", "head"),
            "dq_is_vectorized": "i32",  # a fact of the kernel that filled dq_accum
            "group": "i32",
            "dim": "i32",
            "dtype": "i32",
        },
        threads=32 * workspace.WARPS,
        min_blocks=8,
        waits_for_predecessor=target_of(config).has_dependent_launch,
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    band = workspace.own_band(p)
    signals = _read_signals(p, band)
    is_final = signals == workspace.IS_FINAL
    written = _Rows(select(is_final, band.used, 0), (signals != 0) & ~is_final)
    if band.exists & (band.rows > 0) & (written.first < ptx.minimum(band.rows, workspace.ROWS)):
        scale = Float32(0.0)
        if band.in_sequence:
            scale = score_scale(p, band.batch, ptx.divide(band.head, p.group)[0])
        rows, column = workspace.own_dq_rows(p, band), Int32(0)
        while column < p.dim:
            if rows.count < workspace.ROWS:
                _store(p, band, column, scale, written, _load_short_band(p, rows, column))
            elif p.dq_is_vectorized != 0:
                _store(p, band, column, scale, written, _load_vectors(p, rows, column))
            else:
                _store(p, band, column, scale, written, _load_words(p, rows, column))
            column += 8 * _PASS_FRAGMENTS


def _read_signals(p: Parameters, band: workspace.Band) -> Int32:
    """Where dq_accum was not cleared, it holds nothing in a block that no tile has signalled."""
    first = p.statistics + (band.index - Int64(band.within)) * workspace.STATISTICS_BYTES
    is_wanted = band.exists & (p.dq_needs_clearing == 0)
    return memory.load_bytes(first + workspace.SEMAPHORES, 4, is_wanted, 1)[0]


def _load_short_band(p: Parameters, rows: workspace.DqRows, column: Int32) -> list[list[Float32]]:
    own = workspace.short_band_rows(rows, p.accum_columns)
    return [
        as_floats(
            word
            for address, exists in own
            for word in memory.load_bytes(address + Int64(first * 4), 8, exists & (first < p.dim))
        )
        for first in (column + 8 * i for i in range(_PASS_FRAGMENTS))
    ]


def _fragments(p: Parameters, rows: workspace.DqRows, column: Int32) -> list[tuple[Int64, Boolean]]:
    start = rows.address + column * (workspace.FRAGMENT_BYTES // 8)
    return [
        (start + i * workspace.FRAGMENT_BYTES, column + 8 * i < p.dim)
        for i in range(_PASS_FRAGMENTS)
    ]


def _load_vectors(p: Parameters, rows: workspace.DqRows, column: Int32) -> list[list[Float32]]:
    own = cute.arch.lane_idx() * 16
    return [
        as_floats(memory.load_bytes(address + own, 16, exists))
        for address, exists in _fragments(p, rows, column)
    ]


def _load_words(p: Parameters, rows: workspace.DqRows, column: Int32) -> list[list[Float32]]:
    own = cute.arch.lane_idx() * 4
    return [
        as_floats(memory.load_bytes(address + own + i * 128, 4, exists)[0] for i in range(4))
        for address, exists in _fragments(p, rows, column)
    ]


@cute.jit
def _store(
    p: Parameters,
    band: workspace.Band,
    column: Int32,
    scale: Float32,
    written: _Rows,
    fragments: list[list[Float32]],
) -> None:
    if p.dtype == FLOAT32:
        _store_as(p, band, column, scale, written, fragments, 4)
    else:
        _store_as(p, band, column, scale, written, fragments, 2)


def _store_as(
    p: Parameters,
    band: workspace.Band,
    column: Int32,
    scale: Float32,
    written: _Rows,
    fragments: list[list[Float32]],
    item_bytes: int,
) -> None:
    lane = cute.arch.lane_idx()
    for r in THREAD_ROWS:
        row = (lane >> 2) + 8 * r
        address = address_in(
            p, "grad_q", item_bytes, batch=band.batch, row=band.first_row + row, head=band.head
        )
        values = [value * scale for fragment in fragments for value in fragment[2 * r : 2 * r + 2]]
        words = as_words(values) if item_bytes == 4 else narrow(values, p.dtype)
        words = [select(written.have_sums, word, 0) for word in words]
        width = select((row >= written.first) & (row < band.rows), p.dim, 0)
        if item_bytes == 4:
            for i in range(0, len(words), 2):
                own = column + first_column() + column_offset(i)
                memory.store(address + Int64(own * 4), *words[i : i + 2], where=own < width)
        else:
            for first in range(0, len(words), 4):
                store_chunk(address, column + 8 * first, width, words[first : first + 4])
