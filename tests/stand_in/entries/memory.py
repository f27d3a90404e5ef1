"""Device memory. Its addresses are the emulator's, so the host cannot dereference them."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from ptx_emulator import MemoryFault
from ptx_emulator.memory import POISON

from ..driver import Driver, Int, entry, put
from ..records import Refusal, Status, require

_LARGEST_POISONED = 1 << 28  # a larger allocation is zeros, which take no memory until written
_CONTEXT, _MEMORY_TYPE, _DEVICE_ORDINAL = 1, 2, 9  # CUpointer_attribute
_DEVICE_MEMORY = 2


def _span(d: Driver, address: int, size: int) -> NDArray[np.uint8]:
    try:
        return d.memory.span(address, size) if size else np.empty(0, np.uint8)
    except MemoryFault as fault:
        raise Refusal(Status.INVALID_VALUE, str(fault)) from fault


def _allocate(d: Driver, size: int, device: int) -> int:
    require(size <= d.gpu(device).memory_bytes, "out of memory", Status.OUT_OF_MEMORY)
    data = np.full(size, POISON, np.uint8) if size <= _LARGEST_POISONED else np.zeros(size, "u1")
    address = d.memory.map(data, "an allocation")
    d.allocations[address] = (device, size)
    return address


@entry("cuMemAlloc_v2")
def allocate(d: Driver, out: int, size: int) -> None:
    require(size, "an allocation of no bytes")
    d.require_no_capture()
    put(out, _allocate(d, size, d.device()))


@entry("cuMemAllocAsync", since=11020)
def allocate_on_stream(d: Driver, out: int, size: int, stream: int) -> None:
    put(out, _allocate(d, size, d.stream(stream).device) if size else 0)


@entry("cuMemFree_v2")
def free(d: Driver, address: int) -> None:
    if address:
        require(d.allocations.pop(address, None), f"{address:#x} is not an allocation")
        d.memory.unmap(address)


@entry("cuMemFreeAsync", since=11020)
def free_on_stream(d: Driver, address: int, stream: int) -> None:
    if not d.stream(stream).capture:  # a graph keeps its allocations for every replay
        free(d, address)


@entry("cuMemGetInfo_v2")
def get_usage(d: Driver, out_free: int, out_total: int) -> None:
    total = d.gpu(d.device()).memory_bytes
    put(out_free, total - sum(size for at, size in d.allocations.values() if at == d.device()))
    put(out_total, total)


@entry("cuPointerGetAttribute")
def get_pointer_attribute(d: Driver, out: int, attribute: Int, address: int) -> None:
    allocations = list(d.allocations.items())
    owners = [at for base, (at, size) in allocations if 0 <= address - base < size]
    require(owners, f"{address:#x} is not device memory")
    if attribute == _CONTEXT:
        put(out, d.primary_contexts[owners[0]])
    else:
        values = {_MEMORY_TYPE: _DEVICE_MEMORY, _DEVICE_ORDINAL: owners[0]}
        put(out, values[attribute], ctypes.c_int)


@entry("cuMemcpyHtoDAsync_v2")
def upload_on_stream(d: Driver, to: int, source: int, size: int, stream: int) -> None:
    span = _span(d, to, size)
    d.submit(stream, lambda: _move(span.ctypes.data, source, size))


@entry("cuMemcpyDtoHAsync_v2")
def download_on_stream(d: Driver, to: int, source: int, size: int, stream: int) -> None:
    span = _span(d, source, size)
    d.submit(stream, lambda: _move(to, span.ctypes.data, size))


@entry("cuMemcpyDtoDAsync_v2")
def copy_on_stream(d: Driver, to: int, source: int, size: int, stream: int) -> None:
    spans = _span(d, to, size), _span(d, source, size)
    d.submit(stream, lambda: np.copyto(*spans))


def _move(to: int, source: int, size: int) -> None:
    ctypes.memmove(to, source, size)


@entry("cuMemcpyHtoD_v2")
def upload(d: Driver, to: int, source: int, size: int) -> None:
    d.require_no_capture()
    upload_on_stream(d, to, source, size, 0)


@entry("cuMemcpyDtoH_v2")
def download(d: Driver, to: int, source: int, size: int) -> None:
    d.require_no_capture()
    download_on_stream(d, to, source, size, 0)


@entry("cuMemcpyDtoD_v2")
def copy(d: Driver, to: int, source: int, size: int) -> None:
    copy_on_stream(d, to, source, size, 0)


def _export_memset(width: int) -> None:
    @entry(f"cuMemsetD{8 * width}Async")
    def fill_on_stream(d: Driver, to: int, value: Int, count: int, stream: int) -> None:
        require(to % width == 0, f"the address is no multiple of {width}")
        words = _span(d, to, count * width).view(f"u{width}")
        d.submit(stream, lambda: words.fill(value % 256**width))

    @entry(f"cuMemsetD{8 * width}_v2")
    def fill(d: Driver, to: int, value: Int, count: int) -> None:
        fill_on_stream(d, to, value, count, 0)


for _width in (1, 2, 4):
    _export_memset(_width)
