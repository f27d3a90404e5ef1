"""Warp-wide instructions that both architectures have, and products on swizzled tiles."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common import ptx
from ..common.tma import SharedTile

VECTOR_BYTES = 16
ROWS_AT_ONCE = 4  # that a warp copies with one instruction


def multiply(
    dtype: str, sums: cute.Tensor, tile: int, a: Sequence[Int32], b: Sequence[Int32]
) -> None:
    """Adds a (16 x 16) times b (16 x 8) to the `tile`th 8 columns of an accumulator."""
    kind = {"float16": "f16", "bfloat16": "bf16"}[dtype]
    operands = ", ".join(ptx.registers(*run) for run in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    before = [sums[4 * tile + i] for i in range(4)]
    for i, value in enumerate(ptx.asm(text, [Float32] * 4, *a, *b, *before)):
        sums[4 * tile + i] = value


def moved(layout: SharedTile, address: Int32, rows: int, byte: int) -> Int32:
    """A swizzled address in the first 32 bytes of a row, moved by multiples of 8 rows and 32."""
    box, within = divmod(byte, layout.span)
    return (address ^ within) + (box * layout.box_bytes + rows * layout.span)


def across_warp(operation: str, value: Int32) -> Int32:
    return ptx.asm(f"redux.sync.{operation}.s32 $0, $1, -1;", [Int32], value)[0]


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))


def count_bits(bits: Int32) -> Int32:
    return Int32(cute.arch.popc(bits))


def uniform(value: Int32) -> Int32:
    """Tells the assembler that all lanes agree, so that branches on it need no reconvergence."""
    return Int32(cute.arch.make_warp_uniform(value))


def copy_rows(
    layout: SharedTile, target: Int32, sources: Sequence[Int64], rows: Int32, row_bytes: Int32
) -> None:
    """A warp's cp.async. What lies past `rows` or `row_bytes` is not read, and becomes zeros.

    `sources[i]` is the address of row 4i + lane // 8, and `target` that of row 0.
    """
    lane = cute.arch.lane_idx()
    own_row, own_byte = lane >> 3, (lane & 7) * VECTOR_BYTES
    text = "{ .reg .pred skip; not.pred skip, $2; cp.async.cg.shared.global [$0], [$1], 16, skip; }"
    for index, source in enumerate(sources):
        first = index * ROWS_AT_ONCE
        place = target + layout.offset(own_row + first % 8, own_byte) + first // 8 * 8 * layout.span
        for box in range(layout.boxes):
            is_live = (rows - own_row > first) & (own_byte + box * layout.span < row_bytes)
            vector = source + Int64(own_byte) + box * layout.span
            ptx.asm(text, [], place + box * layout.box_bytes, vector, is_live)
