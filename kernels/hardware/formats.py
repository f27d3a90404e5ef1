"""Conversions between float32 and the packed formats. The first element has the lowest bits."""

from typing import Literal, TypeAlias

from cutlass import BFloat16, Float8E4M3FN, Float16, Float32, Int32

from . import ptx

Dtype: TypeAlias = Literal["float16", "bfloat16", "float8_e4m3fn"]
FP8 = "float8_e4m3fn"
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, FP8: 1}
ELEMENT_TYPES = {"float16": Float16, "bfloat16": BFloat16, FP8: Float8E4M3FN}


def pack_pair(dtype: str, first: Float32, second: Float32) -> Int32:
    kind = {"float16": "f16x2", "bfloat16": "bf16x2"}[dtype]
    return ptx.compute(f"cvt.rn.{kind}.f32", Int32, second, first)


def pack_result(dtype: str, first: Float32, second: Float32) -> Int32:
    """Rounds a weighted mean. Rounded weights can lift a mean of 65504s just past float16's range.

    So a value within 2^-7 of the range saturates, while a true overflow still gives infinity.
    """
    if dtype != "float16":
        return pack_pair(dtype, first, second)
    saturated = ptx.compute("cvt.rn.satfinite.f16x2.f32", Int32, second, first)
    shrunk = pack_pair(dtype, first * (1 - 2.0**-7), second * (1 - 2.0**-7))
    # Adding 2^-14 (0x0400) of the shrunk value changes nothing, unless that value is infinite.
    return ptx.compute("fma.rn.f16x2", Int32, shrunk, 0x04000400, saturated)


def unpack_pair(dtype: str, word: Int32) -> list[Float32]:
    if dtype == "bfloat16":
        return [ptx.compute("mov.b32", Float32, bits) for bits in (word << 16, word & -65536)]
    text = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    return ptx.asm(text, [Float32, Float32], word, pure=True)


def unpack_word(dtype: str, word: Int32) -> list[Float32]:
    """A float32, or a pair of a 16-bit format."""
    return [ptx.as_float(word)] if dtype == "float32" else unpack_pair(dtype, word)


def pack_word(dtype: str, values: list[Float32]) -> Int32:
    """As many values as a word of that format holds."""
    if dtype == "float32":
        return ptx.as_word(*values)
    return pack_fp8(*values) if dtype == FP8 else pack_pair(dtype, *values)


def pack_fp8(*four: Float32) -> Int32:
    """Needs sm_89 or later, as does `widen_fp8`."""
    text = (
        "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1;"
        " cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; mov.b32 $0, {a, b}; }"
    )
    return ptx.asm(text, [Int32], *four, pure=True)[0]


def widen_fp8(dtype: str, word: Int32) -> list[Int32]:
    """Four FP8 values as two pairs of a 16-bit format, exactly."""
    text = (
        "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a;"
        " cvt.rn.f16x2.e4m3x2 $1, b; }"
    )
    halves = ptx.asm(text, [Int32, Int32], word, pure=True)
    if dtype == "float16":
        return halves
    return [pack_pair(dtype, *unpack_pair("float16", pair)) for pair in halves]


def widen_fp8_by_bits(word: Int32, first: int, second: int) -> Int32:
    """Two bytes of a word as float16 values 256 times too small, for Ampere.

    A byte is sign-extended and shifted into place. That reads NaN as 480, the one value which
    overflows when multiplied by 36864 (0x7880), and infinity times zero is NaN again.
    """
    selector = (0x80 + 0x11 * first) | (0x80 + 0x11 * second) << 8
    pair = (ptx.permute_bytes(word, word, selector) << 7) & ~0x407F407F
    return ptx.compute(
        "fma.rn.f16x2", Int32, ptx.compute("mul.rn.f16x2", Int32, pair, 0x78807880), 0, pair
    )


def widen_fp8_in_software(dtype: str, word: Int32) -> list[Int32]:
    """Does what `widen_fp8` does, on Ampere."""
    pairs = [widen_fp8_by_bits(word, first, first + 1) for first in (0, 2)]
    halves = [ptx.compute("mul.rn.f16x2", Int32, pair, 0x5C005C00) for pair in pairs]  # by 256
    if dtype == "float16":
        return halves
    return [pack_pair(dtype, *unpack_pair("float16", pair)) for pair in halves]
