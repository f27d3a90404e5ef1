"""Arrays that have `__cuda_array_interface__` and no DLPack, as numba's do."""

import sys
from typing import Any

from .. import _native
from .._errors import InvalidArgument, Unsupported
from .dtypes import PACKED, row_major_strides

_FAMILIES = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
_BYTE_ORDERS = "|=" + ("<" if sys.byteorder == "little" else ">")


def has_only_the_interface(array: Any) -> bool:
    return not hasattr(array, "__dlpack__") and hasattr(array, "__cuda_array_interface__")


def gpu_holding(name: str, interface: dict[str, Any]) -> int:
    """The interface does not say, so the driver is asked. An empty array is on the current GPU."""
    from .memory import gpu_of_address

    if 0 in interface["shape"]:
        return _native.current_device()
    gpu = gpu_of_address(interface["data"][0])
    if gpu is None:
        raise InvalidArgument(f"{name}'s __cuda_array_interface__ does not point to GPU memory")
    return gpu


def order_after(gpu: int, stream: int, own: int) -> None:
    """As in `__dlpack__`, the consumer's stream waits for the array's own, unless it is -1."""
    if stream not in (own, -1) and not _native.is_capturing(gpu, stream):
        from .memory import wait_for_stream

        wait_for_stream(gpu, stream, own)


def as_capsule(name: str, array: Any, stream: int) -> Any:
    """A DLPack capsule, for use on `stream`."""
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise Unsupported(f"{name} is a masked array: fill in its masked elements")
    typestr, shape = interface["typestr"], tuple(interface["shape"])
    item = int(typestr[2:])
    dtype = "bool" if typestr[1] == "b" else f"{_FAMILIES.get(typestr[1])}{8 * item}"
    if dtype not in PACKED or typestr[0] not in _BYTE_ORDERS:
        raise InvalidArgument(
            f"{name} has the type {typestr!r}, which is no native number. Store bfloat16 or FP8 as "
            "unsigned integers, and pass aot_attention.view(array, dtype)."
        )
    strides = row_major_strides(shape)
    if (byte_strides := interface.get("strides")) is not None:
        if any(stride % item for stride in byte_strides):
            raise InvalidArgument(f"{name}'s strides, {byte_strides}, are not whole elements")
        strides = tuple(stride // item for stride in byte_strides)
    gpu, own = gpu_holding(name, interface), interface.get("stream")
    if own is not None:
        order_after(gpu, stream, own)
    address, is_read_only = interface["data"]
    layout = shape, strides, PACKED[dtype], address or 0
    return _native.export_array(array, layout, gpu, True, is_read_only)


def typestr_of(dtype: str) -> str:
    """Raises AttributeError, so that `hasattr` denies the interface to an array that has none."""
    kinds = {
        f"{family}{8 * n}": f"{k}{n}" for k, family in _FAMILIES.items() for n in (1, 2, 4, 8, 16)
    }
    if dtype != "bool" and dtype not in kinds:
        raise AttributeError(
            f"__cuda_array_interface__ cannot describe {dtype}: use DLPack, or "
            "aot_attention.view the array as unsigned integers"
        )
    kind = kinds.get(dtype, "b1")
    return ("|" if kind[1:] == "1" else _BYTE_ORDERS[-1]) + kind
