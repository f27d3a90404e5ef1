"""Writes the row statistics (workspace.py), and clears the counter and, if needed, dq_accum."""

from dataclasses import dataclass

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from aot_build.declaration import Declaration, Parameters

from ..common.arrays import address_in, load_any_float, load_float
from ..common.parameters import any_float, strided
from ..common.softmax import LOG2_E
from ..hardware import memory, ptx
from ..hardware.fragments import THREAD_ROWS, across_row
from ..hardware.ptx import as_floats, select
from ..hardware.runtime_formats import FLOAT32, widen
from ..hardware.target import target_of
from . import patterns, workspace
from .workspace import Band

_PASS_BYTES = 256


@dataclass(frozen=True)
class Config:
    arch: str


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            **workspace.BAND_PER_WARP,
            **strided("grad_out", "batch", "row", "head"),
            **strided("out", "batch", "row", "head"),
            **strided("lse", "batch", "head", "row"),
            **strided("grad_lse", "batch", "head", "row"),
            **any_float("sinks", "head"),
            **strided("key_ranges", "batch", "row", "side"),
            "range_bounds": "address",
            "counter": "address",
            "value_dim": "i32",
            "dtype": "i32",
        },
        threads=32 * workspace.WARPS,
        min_blocks=4,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={
            "statistics_rows": workspace.ROWS,
            "statistics_bytes": workspace.STATISTICS_BYTES,
            "sink_term_offset": workspace.SINK_TERM,
            "bounds_bytes": patterns.BOUNDS_BYTES,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    if (cute.arch.block_idx()[0] == 0) & (cute.arch.thread_idx()[0] == 0):
        memory.store(p.counter, Int32(0))
    band = workspace.own_band(p)
    if band.exists:
        upper, lower = Float32(0.0), Float32(0.0)
        if p.dtype == FLOAT32:
            upper, lower = _sum_over_rows(p, band, 4)
        else:
            upper, lower = _sum_over_rows(p, band, 2)
        _write_record(p, band, [upper, lower])

        if (p.key_ranges != 0) & (band.head == 0) & (band.within == 0):
            block = ptx.divide(Int32(band.index), p.tile_rows >> 4)[0]
            used = ptx.minimum(band.used, p.tile_rows)
            patterns.write_bounds(p, block, band.batch, band.first_row, used)

        if p.dq_needs_clearing != 0:
            rows = workspace.own_dq_rows(p, band)
            size = ptx.clamp(rows.count, 0, workspace.ROWS) * p.accum_columns * 4
            byte = cute.arch.lane_idx() * 16
            while byte < size:
                memory.store(rows.address + Int64(byte), 0, 0, 0, 0)
                byte += workspace.FRAGMENT_BYTES


@cute.jit
def _sum_over_rows(p: Parameters, band: Band, size: Constexpr) -> tuple[Float32, Float32]:
    """A lane's share of dO . O for its two rows, whose elements have `size` bytes."""
    upper, lower, column = Float32(0.0), Float32(0.0), Int32(0)
    while column < p.value_dim:
        dots = _dot_products(p, band, column, size)
        upper, lower, column = upper + dots[0], lower + dots[1], column + _PASS_BYTES // size
    return upper, lower


def _dot_products(p: Parameters, band: Band, first: Int32, size: int) -> list[Float32]:
    """The same over one pass of the columns."""
    lane = cute.arch.lane_idx()
    first += (lane & 3) * (16 // size)

    def read(name: str, row: Int32) -> list[Int32]:
        place = {"batch": band.batch, "row": band.first_row + row, "head": band.head}
        start = address_in(p, name, size, **place) + Int64(first * size)
        return [
            word
            for column in range(0, _PASS_BYTES // size, 64 // size)
            for word in memory.load_bytes(
                start + column * size, 16, (row < band.used) & (first + column < p.value_dim)
            )
        ]

    dots = []
    rows = [(lane >> 2) + 8 * r for r in THREAD_ROWS]
    for gradients, outputs in [(read("grad_out", row), read("out", row)) for row in rows]:
        dot = Float32(0.0)
        factors = (as_floats(x) if size == 4 else widen(x, p.dtype) for x in (gradients, outputs))
        for a, b in zip(*factors, strict=True):
            dot = ptx.fma(a, b, dot)
        dots.append(dot)
    return dots


def _write_record(p: Parameters, band: Band, dots: list[Float32]) -> None:
    """Writes the band's row statistics. Lanes 4g and 4g + 1 take rows g and g + 8."""
    lane = cute.arch.lane_idx()
    row, takes_row = (lane >> 2) + (lane & 1) * 8, (lane & 2) == 0
    upper, lower = (across_row(dot, lambda a, b: a + b) for dot in dots)
    is_real = takes_row & (row < band.rows)

    def read(name: str, wanted: Boolean) -> Float32:
        place = {"batch": band.batch, "head": band.head, "row": band.first_row + row}
        return load_float(p, name, wanted, **place)

    lse = read("lse", is_real)
    delta = read("grad_lse", is_real & (p.grad_lse != 0)) - select(row < 8, upper, lower)
    is_live = is_real & ~(lse == -Float32.inf)
    sink = load_any_float(p, "sinks", p.sinks != 0, head=band.head)
    term = select(is_live, ptx.exp2((sink - lse) * LOG2_E) * delta, 0.0)
    for offset in (1, 4, 8, 16):
        term += cute.arch.shuffle_sync_bfly(term, offset=offset)

    is_live &= row < band.used
    shift = select(is_live, -lse, -Float32.inf)
    is_huge = cute.arch.vote_any_sync(is_live & (ptx.absolute(lse) > workspace.HUGE_LSE))
    record = p.statistics + band.index * workspace.STATISTICS_BYTES
    own = record + Int64(workspace.place_of(row))
    memory.store(own + workspace.EXPONENT, shift * LOG2_E, where=takes_row)
    memory.store(own + workspace.DELTA, select(is_live, delta, 0.0), where=takes_row)
    memory.store(own + workspace.SHIFT, shift, where=takes_row)
    memory.store(record + workspace.IS_HUGE, Int32(is_huge), term, 0, 0, where=lane == 0)
