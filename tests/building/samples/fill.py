"""A CuTe DSL kernel for the build's tests. `fault` plants one mistake."""

from dataclasses import dataclass
from typing import Literal

from cutlass import AddressSpace, Constexpr, Float32, const_expr, cute

from aot_build.declaration import Declaration

from .sizes import THREADS


@dataclass(frozen=True)
class Config:
    arch: str
    offset: float = 0.0
    shared_kib: int = 0
    fault: Literal["", "unread", "no_effect", "undeclared", "no_wait", "silent_wait", "crash"] = ""


def declare(config):
    parameters = {"out": "address", "count": "i32", "value": "f32"}
    if config.fault in ("unread", "no_effect"):
        parameters["spare"] = "i64"
    if config.arch == "sm_90":
        parameters["source"] = "tensor_map"
    return Declaration(
        parameters,
        THREADS,
        shared_bytes=config.shared_kib * 1024,
        waits_for_predecessor=config.arch == "sm_90" and config.fault != "silent_wait",
        facts={"warps": THREADS // 32},
    )


@cute.jit
def run(config: Constexpr, parameters):
    if const_expr(config.arch == "sm_90" and config.fault != "no_wait"):
        cute.arch.griddepcontrol_wait()
    if const_expr(config.fault == "no_effect"):
        _ = parameters.spare + 1
    if const_expr(config.fault == "undeclared"):
        _ = parameters.missing
    if const_expr(config.fault == "crash"):
        __import__("os").abort()
    thread, _, _ = cute.arch.thread_idx()
    pointer = cute.make_ptr(Float32, parameters.out, AddressSpace.gmem, assumed_align=4)
    out = cute.make_tensor(pointer, cute.make_layout(THREADS + 1))
    if const_expr(config.arch == "sm_90"):
        out[THREADS] = Float32(parameters.source.get_ptr().toint())
    if thread < parameters.count:
        out[thread] = parameters.value + config.offset
