"""Attention kernels compiled ahead of time, called with DLPack arrays from any framework."""

import importlib
from types import ModuleType

from . import _handover, _native
from ._api.backward import attention_backward, attention_varlen_backward
from ._api.cache import append_kv, store_kv
from ._api.decode import attention_with_kvcache
from ._api.forward import attention, attention_varlen
from ._api.gradients import Gradients
from ._api.merge import merge_states
from ._api.mla import mla_decode, sparse_mla
from ._api.rotary import apply_rotary
from ._api.sparse import selected_attention
from ._api.sparse_backward import selected_attention_backward
from ._arrays.device_array import DeviceArray, to_device
from ._arrays.view import view
from ._errors import DriverError, Error, InvalidArgument, Unsupported
from ._launch.explain import explain
from ._launch.preload import preload

__all__ = [
    "DeviceArray",
    "DriverError",
    "Error",
    "Gradients",
    "InvalidArgument",
    "Unsupported",
    "append_kv",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "attention_with_kvcache",
    "explain",
    "merge_states",
    "mla_decode",
    "preload",
    "selected_attention",
    "selected_attention_backward",
    "sparse_mla",
    "store_kv",
    "to_device",
    "view",
]

_native.connect_xla(_handover.run_through_xla)


def __getattr__(name: str) -> ModuleType:
    """These load on first use: the reference imports NumPy, which a call has no need of."""
    if name in ("nsa", "reference"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
