"""A CUDA C++ kernel for the build's tests."""

from dataclasses import dataclass
from typing import Literal

from aot_build.declaration import Declaration


@dataclass(frozen=True)
class Config:
    element: Literal["float", "double", "no_such_type"]
    length: int = 64
    on_stack: bool = False
    shared_kib: int = 0
    with_cute: bool = False


def declare(config):
    if config.length % 32:
        raise ValueError(f"length must be a multiple of 32, not {config.length}")
    return Declaration(
        {"data": "address", "stride": "i64", "first": "i32", "scale": "f32", "map": "tensor_map"},
        threads=config.length,
        shared_bytes=config.shared_kib * 1024,
        cpp="with_cute.cu" if config.with_cute else "reverse.cu",
        constants={
            "Element": config.element,
            "kLength": config.length,
            "kOnStack": config.on_stack,
        },
    )
