"""The driver functions that are modelled. Importing a module exports its functions."""

from . import devices, kernels, memory, streams

__all__ = ["devices", "kernels", "memory", "streams"]
