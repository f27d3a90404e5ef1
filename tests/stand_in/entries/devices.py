"""Initialisation, error strings, devices and contexts."""

import ctypes
import os
from functools import cache

from ..driver import ENTRIES, Driver, Int, entry, put
from ..records import Context, Refusal, Status, require


@entry("cuGetProcAddress_v2", since=12000, needs_init=False)
def get_address(d: Driver, name: int, out: int, version: Int, flags: int, found: int) -> None:
    wanted, version = ctypes.string_at(name).decode(), min(version, d.version)
    known = {e.since: s for s, e in ENTRIES.items() if e.name == wanted and e.since <= version}
    function = d.library[known[max(known)]] if known else 0
    put(out, ctypes.cast(function, ctypes.c_void_p).value or 0)
    if found:
        put(found, not known, ctypes.c_int)


@entry("cuGetExportTable", needs_init=False)
def get_private_table(d: Driver, out: int, identifier: int) -> None:
    """NVRTC calls this without checking that it exists, and does without the table."""
    raise Refusal(Status.NOT_SUPPORTED, "the stand-in has no private interfaces")


@entry("cuInit", needs_init=False)
def initialise(d: Driver, flags: Int) -> None:
    require(d.gpus, "no CUDA-capable device is detected", Status.NO_DEVICE)
    inherited = d.initialised_by not in (None, os.getpid())
    require(not inherited, "initialised before this process was forked", Status.NOT_INITIALIZED)
    d.initialised_by = os.getpid()


@entry("cuDriverGetVersion", needs_init=False)
def get_version(d: Driver, out: int) -> None:
    put(out, d.version, ctypes.c_int)


@cache
def _lasting(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())


@entry("cuGetErrorName", needs_init=False)
def get_error_name(d: Driver, status: Int, out: int) -> None:
    name = f"CUDA_ERROR_{Status(status).name}" if status else "CUDA_SUCCESS"
    put(out, ctypes.addressof(_lasting(name)))


@entry("cuGetErrorString", needs_init=False)
def get_error_string(d: Driver, status: Int, out: int) -> None:
    put(out, ctypes.addressof(_lasting(d.reasons.get(status, "no error"))))


@entry("cuDeviceGetCount")
def count_devices(d: Driver, out: int) -> None:
    put(out, len(d.gpus), ctypes.c_int)


@entry("cuDeviceGet")
def get_device(d: Driver, out: int, device: Int) -> None:
    d.gpu(device)
    put(out, device, ctypes.c_int)


@entry("cuDeviceGetName")
def get_name(d: Driver, out: int, size: Int, device: Int) -> None:
    name = d.gpu(device).name.encode()[: size - 1] + b"\0"
    ctypes.memmove(out, name, len(name))


@entry("cuDeviceTotalMem_v2")
def get_total_memory(d: Driver, out: int, device: Int) -> None:
    put(out, d.gpu(device).memory_bytes)


@entry("cuDeviceGetAttribute")
def get_attribute(d: Driver, out: int, attribute: Int, device: Int) -> None:
    put(out, d.gpu(device).attributes()[attribute], ctypes.c_int)


@entry("cuDevicePrimaryCtxRetain")
def retain_context(d: Driver, out: int, device: Int) -> None:
    d.gpu(device)
    if device not in d.primary_contexts:
        d.primary_contexts[device] = d.new_handle(Context(device))
    put(out, d.primary_contexts[device])


@entry("cuDevicePrimaryCtxRelease_v2")
def release_context(d: Driver, device: Int) -> None:
    require(device in d.primary_contexts, "it was never retained", Status.INVALID_CONTEXT)


@entry("cuCtxGetCurrent")
def get_context(d: Driver, out: int) -> None:
    put(out, d.contexts[-1] if d.contexts else 0)


@entry("cuCtxPushCurrent_v2")
def push_context(d: Driver, context: int) -> None:
    d.look_up(context, Context)
    d.contexts.append(context)


@entry("cuCtxPopCurrent_v2")
def pop_context(d: Driver, out: int) -> None:
    d.device()
    context = d.contexts.pop()
    if out:
        put(out, context)


@entry("cuCtxSetCurrent")
def set_context(d: Driver, context: int) -> None:
    if context:
        d.look_up(context, Context)
    d.contexts[-1:] = [context] if context else []


@entry("cuCtxGetDevice")
def get_context_device(d: Driver, out: int) -> None:
    put(out, d.device(), ctypes.c_int)


@entry("cuCtxSynchronize")
def synchronise(d: Driver) -> None:
    d.device()
    d.require_no_capture()
