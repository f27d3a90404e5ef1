"""Attention kernels compiled ahead of time, called with DLPack arrays from any framework."""

import importlib
from typing import Any

from ._errors import DriverError, Error, InvalidArgument, Unsupported

_HOMES = {
    "attention": "_api.forward",
    "attention_varlen": "_api.forward",
    "merge_states": "_api.merge",
    "append_kv": "_api.cache",
    "apply_rotary": "_api.rotary",
    "attention_with_kvcache": "_api.decode",
    "mla_decode": "_api.mla",
    "selected_attention": "_api.sparse",
    "attention_backward": "_api.backward",
    "attention_varlen_backward": "_api.backward",
    "selected_attention_backward": "_api.sparse_backward",
    "Gradients": "_api.backward",
    "explain": "_explain",
    "preload": "_preload",
    "DeviceArray": "_device_array",
    "to_device": "_device_array",
    "view": "_view",
}
__all__ = ["DriverError", "Error", "InvalidArgument", "Unsupported", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("reference", "nsa"):
        return importlib.import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(name)
    globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return globals()[name]
