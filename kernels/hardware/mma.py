"""A warp's mma.sync products. An accumulator is 16 rows, as fragments of 8 columns."""

from collections.abc import Sequence

from cutlass import Float32, Int32, cute

from . import ptx
from .target import Target

_INSTRUCTIONS = {
    "float16": ("m16n8k16", "f16"),
    "bfloat16": ("m16n8k16", "bf16"),
    "tf32": ("m16n8k8", "tf32"),
}


def multiply(
    dtype: str, sums: cute.Tensor, fragment: int, a: Sequence[Int32], b: Sequence[Int32]
) -> None:
    """Adds a (16 rows of 32 bytes) times b to `sums`, from that fragment on.

    Two words of b make 8 columns.
    """
    shape, kind = _INSTRUCTIONS[dtype]
    operands = ", ".join(ptx.registers(*run) for run in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {operands};"
    for word in range(0, len(b), 2):
        first = 4 * fragment + 2 * word
        addends = [sums[first + i] for i in range(4)]
        for i, value in enumerate(ptx.asm(text, [Float32] * 4, *a, *b[word : word + 2], *addends)):
            sums[first + i] = value


def split_for_tf32(target: Target, words: Sequence[Int32]) -> tuple[list[Int32], list[Int32]]:
    """Each float32 rounded to 11 bits, and what is left, of which a product reads 11 more.

    The compiler may not hoist this out of a loop, where the halves would take twice the registers.
    """
    rounding = "cvt.rn.tf32.f32 $0, $2;"
    if not target.has_tf32_rounding:
        rounding = "add.s32 $0, $2, 0x1000; and.b32 $0, $0, 0xFFFFE000;"
    halves = [ptx.asm(f"{rounding} sub.f32 $1, $2, $0;", [Int32, Int32], word) for word in words]
    return [high for high, _ in halves], [low for _, low in halves]
