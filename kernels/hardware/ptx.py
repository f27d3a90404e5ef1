"""Inline PTX, and the arithmetic instructions."""

from collections.abc import Iterable, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute, select_
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}


def asm(text: str, results: Sequence[Any], *operands: Any, pure: bool = False) -> list[Any]:
    """Inline PTX. $0, $1... are the results, then the operands. A Python int is an Int32."""
    values = [Int32(x) if isinstance(x, int) else x for x in operands]
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(x)] for x in values] + ([] if pure else ["~{memory}"])
    types = [kind.mlir_type for kind in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    value = llvm.inline_asm(
        returned,
        [x.ir_value() for x in values],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(results) < 2:
        return [kind(value) for kind in results]
    return [kind(llvm.extractvalue(kind.mlir_type, value, [i])) for i, kind in enumerate(results)]


def compute(instruction: str, kind: Any, *operands: Any) -> Any:
    """An instruction that only computes one value from its operands."""
    places = ", ".join(f"${i}" for i in range(len(operands) + 1))
    return asm(f"{instruction} {places};", [kind], *operands, pure=True)[0]


def predicated(text: str, where: Boolean | None, *operands: Any) -> None:
    """An instruction with no result, which runs only where the condition holds, if there is one."""
    if where is None:
        asm(text, [], *operands)
    else:
        asm(f"@${len(operands)} {text}", [], *operands, where)


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def exp2(x: Float32) -> Float32:
    return compute("ex2.approx.ftz.f32", Float32, x)


def log2(x: Float32) -> Float32:
    return compute("lg2.approx.ftz.f32", Float32, x)


def tanh(x: Float32) -> Float32:
    return compute("tanh.approx.f32", Float32, x)


def precise_tanh(x: Float32) -> Float32:
    """Right to the last bit or two, where `tanh` has 11 bits."""
    return Float32(cute.math.tanh(x))


def reciprocal(x: Float32) -> Float32:
    return compute("rcp.approx.ftz.f32", Float32, x)


def absolute(x: Float32) -> Float32:
    return compute("abs.f32", Float32, x)


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return compute("fma.rn.f32", Float32, a, b, c)


def permute_bytes(low: Int32, high: Int32, selector: Int32 | int) -> Int32:
    return compute("prmt.b32", Int32, low, high, selector)


def bits_from(first: Int32) -> Int32:
    """A word with the bits from `first` upward set. `first` may be any number from 0 up."""
    return compute("shl.b32", Int32, -1, first)


def minimum(a: Int32 | int, b: Int32 | int) -> Int32:
    return compute("min.s32", Int32, a, b)


def maximum(a: Int32 | int, b: Int32 | int) -> Int32:
    return compute("max.s32", Int32, a, b)


def clamp(value: Int32, low: Int32 | int, high: Int32 | int) -> Int32:
    """`low` wins if it is above `high`."""
    return maximum(minimum(value, high), low)


def divide(dividend: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """The quotient and remainder of numbers that are not negative."""
    quotient = compute("div.u32", Int32, dividend, divisor)
    return quotient, dividend - quotient * divisor


def opaque_difference(a: Int32, b: Int32 | int) -> Int32:
    """`a - b`, which the compiler cannot fold into the arithmetic around it."""
    return compute("sub.s32", Int32, a, b)


def ceil_divide(dividend: Int32, divisor: Int32 | int) -> Int32:
    return divide(dividend + (divisor - 1), divisor)[0]


def select(condition: Boolean, chosen: Any, otherwise: Any) -> Any:
    """The result has `chosen`'s type."""
    kind = type(chosen)
    return kind(select_(condition, chosen, kind(otherwise)))


def as_float(word: Int32) -> Float32:
    return compute("mov.b32", Float32, word)


def as_word(value: Float32) -> Int32:
    return compute("mov.b32", Int32, value)


def as_floats(words: Iterable[Int32]) -> list[Float32]:
    return [as_float(word) for word in words]


def as_words(values: Iterable[Float32]) -> list[Int32]:
    return [as_word(value) for value in values]


def unfused_product(a: Float32, b: Float32) -> Float32:
    """The assembler may not fuse it with a later sum."""
    return compute("mul.rn.f32", Float32, a, b)


def unfused_sum(a: Float32, b: Float32) -> Float32:
    return compute("add.rn.f32", Float32, a, b)


def sum_in_place(a: Float32, b: Float32) -> Float32:
    """The compiler may not put it off until its result is needed."""
    return asm("add.f32 $0, $1, $2;", [Float32], a, b)[0]


def exact_quotient(a: Float32, b: Float32) -> Float32:
    return compute("div.rn.f32", Float32, a, b)


def at_most(value: Float32, limit: float) -> Float32:
    """Returns the smaller of the two. NaN stays NaN."""
    return compute("min.NaN.f32", Float32, value, Float32(limit))


def truncate(value: Float32) -> Int32:
    """Rounds toward zero, and saturates."""
    return compute("cvt.rzi.s32.f32", Int32, value)


def floor_log2(value: Int32) -> Int32:
    return 31 - compute("clz.b32", Int32, value)


def high_product(a: Int64, b: Int64, shift: Int32) -> Int64:
    """The unsigned product, shifted right by 64 + `shift` bits."""
    return compute("shr.u64", Int64, compute("mul.hi.u64", Int64, a, b), shift)


def high_word(a: Int32, b: Int32, shift: Int32) -> Int32:
    """The unsigned product, shifted right by 32 + `shift` bits."""
    return compute("shr.u32", Int32, compute("mul.hi.u32", Int32, a, b), shift)


def opaque_product(a: Int32, b: Int32 | int) -> Int32:
    """The low word of `a * b`. The compiler cannot regroup it with the products around it."""
    return compute("mul.lo.s32", Int32, a, b)


def scaled_sum(base: Int64, index: Int32, size: int) -> Int64:
    """`base + index * size`, for an unsigned index."""
    return compute("mad.wide.u32", Int64, index, size, base)


def opaque_sum(a: Int64, b: Int64) -> Int64:
    """The compiler cannot turn a chain of these into products."""
    return compute("add.s64", Int64, a, b)


def pinned(value: Any) -> Any:
    """The same value, which the compiler may not put off computing until it is needed."""
    return asm(f"mov.b{value.width} $0, $1;", [type(value)], value)[0]


def trap(where: Boolean) -> None:
    asm("@$0 trap;", [], where)
