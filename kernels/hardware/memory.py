"""Loads, stores, atomics and cp.async. Shared addresses are Int32 and global addresses Int64."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from . import ptx

VECTOR_BYTES = 16  # of the widest access
_VECTORS = {1: "", 2: ".v2", 4: ".v4"}


def shared_base(alignment: int = 1024) -> Int32:
    """Where the thread block's dynamic shared memory starts."""
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=alignment).toint())


def _space(address: Any) -> str:
    return "shared" if isinstance(address, Int32) else "global"


def load_vector(address: Any, kind: Any, count: int) -> list[Any]:
    """Loads 1, 2 or 4 adjacent 32-bit values."""
    text = f"ld.{_space(address)}{_VECTORS[count]}.b32 {ptx.registers(0, count)}, [${count}];"
    return ptx.asm(text, [kind] * count, address)


def load(address: Any, kind: Any = Int32) -> Any:
    return load_vector(address, kind, 1)[0]


def load_half_word(address: Any) -> Int32:
    return ptx.asm(f"ld.{_space(address)}.u16 $0, [$1];", [Int32], address)[0]


def store(address: Any, *values: Any, where: Boolean | None = None) -> None:
    """Stores 1, 2 or 4 adjacent 32-bit values."""
    count = len(values)
    text = f"st.{_space(address)}{_VECTORS[count]}.b32 [$0], {ptx.registers(1, count)};"
    ptx.predicated(text, where, address, *values)


def atomic_increment(address: Any) -> Int32:
    scope = "shared" if isinstance(address, Int32) else "relaxed.gpu.global"
    return ptx.asm(f"atom.{scope}.add.s32 $0, [$1], 1;", [Int32], address)[0]


def atomic_add(address: Int64, *values: Float32, where: Boolean | None = None) -> None:
    """Adds to adjacent floats. Two or four need a target with vector reductions."""
    count = len(values)
    operands = ptx.registers(1, count) if count > 1 else "$1"
    text = f"red.relaxed.gpu.global.add{_VECTORS[count]}.f32 [$0], {operands};"
    ptx.predicated(text, where, address, *values)


def atomic_or(address: Int32, bits: Int32, where: Boolean) -> None:
    ptx.predicated("red.shared.or.b32 [$0], $1;", where, address, bits)


def load_acquire(address: Int64) -> Int32:
    return ptx.asm("ld.acquire.gpu.global.s32 $0, [$1];", [Int32], address)[0]


def atomic_max_release(address: Int64, value: Int32, where: Boolean) -> None:
    ptx.predicated("red.release.gpu.global.max.s32 [$0], $1;", where, address, value)


def prefetch(address: Int64, where: Boolean) -> None:
    """Brings one line into L2."""
    ptx.predicated("prefetch.global.L2 [$0];", where, address)


def load_matrices(address: Int32, count: int, transpose: bool = False) -> list[Int32]:
    """8x8 matrices of 16-bit elements. Lane 8m + r gives the address of row r of matrix m."""
    form = f"x{count}.trans" if transpose else f"x{count}"
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {ptx.registers(0, count)}, [${count}];"
    return ptx.asm(text, [Int32] * count, address)


def store_matrices(address: Int32, words: Sequence[Int32], transpose: bool = False) -> None:
    count = len(words)
    form = f"x{count}.trans" if transpose else f"x{count}"
    text = f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [$0], {ptx.registers(1, count)};"
    ptx.asm(text, [], address, *words)


def fence_async_proxy(where: Boolean | None = None) -> None:
    """Orders ordinary accesses to shared memory before TMA's and wgmma's: see pipeline.py."""
    ptx.predicated("fence.proxy.async.shared::cta;", where)


def load_bytes(
    address: Int64,
    size: int,
    wanted: Boolean | bool = True,
    default: int = 0,
    *,
    relaxed: bool = False,
) -> list[Int32]:
    """1, 2, 4, 8 or 16 aligned bytes of global memory. Each word is `default` if not wanted.

    A relaxed load bypasses L1, and may race with a store.
    """
    count = -(-size // 4)
    kind, registers = _access(size, 0)
    text = "".join(f"mov.b32 ${i}, {default}; " for i in range(count))
    text += f"@${count + 1} ld{'.relaxed.gpu' * relaxed}.global.{kind} {registers}, [${count}];"
    return ptx.asm(text, [Int32] * count, address, Boolean(wanted))


def store_bytes(
    address: Int64, size: int, words: list[Int32], wanted: Boolean | bool = True
) -> None:
    kind, registers = _access(size, 2)
    ptx.asm(f"@$1 st.global.{kind} [$0], {registers};", [], address, Boolean(wanted), *words)


def _access(size: int, first: int) -> tuple[str, str]:
    """The type and the registers of an access of `size` bytes."""
    if size <= 4:
        return f"u{8 * size}", f"${first}"
    return f"v{size // 4}.u32", ptx.registers(first, size // 4)


def copy_vector(target: Int32, source: Int64, exists: Boolean, whole_line: bool = False) -> None:
    """Copies 16 bytes by cp.async. A vector that does not exist is not read, and becomes zeros.

    With `whole_line`, L2 fetches the 128 bytes around it. It takes no cache policy: with one,
    ptxas can name a descriptor in an odd register, which is an illegal instruction on an H100.
    """
    copy = f"cp.async.cg.shared.global{'.L2::128B' * whole_line} [$0], [$1], 16, skip;"
    ptx.asm(f"{{ .reg .pred skip; not.pred skip, $2; {copy} }}", [], target, source, exists)


def copy_half_vector(target: Int32, source: Int64, exists: Boolean) -> None:
    """Copies 8 bytes by cp.async, or zeros if they do not exist."""
    size = ptx.select(exists, Int32(8), 0)
    ptx.asm("cp.async.ca.shared.global.L2::128B [$0], [$1], 8, $2;", [], target, source, size)


def copy_word(target: Int32, source: Int64, exists: Boolean, where: Boolean) -> None:
    """Copies 4 bytes by cp.async, or zeros if they do not exist."""
    size = ptx.select(exists, Int32(4), 0)
    ptx.predicated("cp.async.ca.shared.global [$0], [$1], 4, $2;", where, target, source, size)


def await_copies() -> None:
    """Waits for all of this thread's cp.async copies."""
    ptx.asm("cp.async.wait_all;", [])
