"""A stand-in for libcuda.so.1 that records every call and runs kernels in the PTX emulator."""

from .driver import Call, Driver
from .hardware import A100, GPUS, H100, RTX_3090, Gpu
from .library import command, install, real_gpu_present
from .records import Launch, Status

__all__ = [
    "A100",
    "GPUS",
    "H100",
    "RTX_3090",
    "Call",
    "Driver",
    "Gpu",
    "Launch",
    "Status",
    "command",
    "install",
    "real_gpu_present",
]
