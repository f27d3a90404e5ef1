"""Reads a kernel's interface and resources from its cubin."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile

from .errors import BuildError

# The EIATTR codes of records in the .nv.info sections, as `cuobjdump -elf` names them.
_MIN_STACK_SIZE = 0x12
_KPARAM_INFO = 0x17
_REGCOUNT = 0x2F
_CUDA_API_VERSION = 0x37
_SIZED_FORMAT = 4  # such a record's 16-bit field is the length of the bytes that follow
# From sm_90 on, a kernel's shared section includes the driver's share, which is outside the limit.
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class CubinFacts:
    symbol: str
    parameter_bytes: list[int]
    registers: int
    static_shared_bytes: int
    spill_bytes: int  # a thread's stack: spilled registers, and arrays indexed at run time
    cuda: str  # the version of the assembler


def read_cubin(cubin: bytes) -> CubinFacts:
    elf = ELFFile(io.BytesIO(cubin))
    sections = {section.name: section for section in elf.iter_sections()}
    entries = [name.removeprefix(".nv.constant0.") for name in sections if ".nv.constant0." in name]
    if len(entries) != 1:
        raise BuildError(f"its cubin must hold one kernel, but holds {entries}")
    [symbol] = entries
    records = [
        record
        for name in (".nv.info", f".nv.info.{symbol}")
        for record in _records(sections[name].data())
    ]

    def unpack(attribute: int, layout: str) -> list[tuple[int, ...]]:
        return [struct.unpack(layout, data) for code, data in records if code == attribute]

    [(version,)] = unpack(_CUDA_API_VERSION, "<I")
    shared = sections.get(f".nv.shared.{symbol}")
    reserved = _RESERVED_SHARED_BYTES if ".nv.shared.reserved.0" in sections else 0
    return CubinFacts(
        symbol=symbol,
        # Each is an ordinal and a word whose top 14 bits are the size.
        parameter_bytes=[word >> 18 for _, word in sorted(unpack(_KPARAM_INFO, "<4xH2xI"))],
        registers=max(count for (count,) in unpack(_REGCOUNT, "<4xI")),
        static_shared_bytes=max(0, shared["sh_size"] - reserved) if shared else 0,
        spill_bytes=max(size for (size,) in unpack(_MIN_STACK_SIZE, "<4xI")),
        cuda=f"{version // 10}.{version % 10}",
    )


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(data):
        form, attribute, value = struct.unpack_from("<BBH", data, position)
        length = value if form == _SIZED_FORMAT else 0
        yield attribute, data[position + 4 : position + 4 + length]
        position += 4 + length
