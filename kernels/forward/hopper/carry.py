"""Keeps long FP8 sums accurate. The tensor cores' FP8 accumulator drops small addends, so after
each stretch of keys a thread adds its output to a float32 copy in the workspace, and starts anew.
"""

from cutlass import Float32, Int32, Int64, cute

from aot_build.declaration import Parameters

from ...common import ptx, wgmma
from ...common.fragments import THREAD_ROWS
from ...common.softmax import LOG2_E, Softmax
from .layout import Config

_VECTOR_BYTES = 16


def carry_bytes(config: Config) -> int:
    """For one block: a vector of anchors and then the output's vectors, each for all threads."""
    return (1 + config.value_dim // 8) * config.consumers * wgmma.THREADS * _VECTOR_BYTES


def _vector(config: Config, p: Parameters, index: int) -> Int64:
    thread = Int32(cute.arch.thread_idx()[0]) - wgmma.THREADS
    own = p.carry + Int64(cute.arch.block_idx()[0] * carry_bytes(config) + thread * _VECTOR_BYTES)
    return own + index * config.consumers * wgmma.THREADS * _VECTOR_BYTES


def put_aside(config: Config, p: Parameters, softmax: Softmax, output: cute.Tensor) -> None:
    ptx.store(_vector(config, p, 0), softmax.anchor[0], softmax.anchor[1])
    for i in range(0, cute.size(output), 4):
        ptx.store(_vector(config, p, 1 + i // 4), *(output[i + j] for j in range(4)))
    output.fill(0.0)


def take_back(
    config: Config, p: Parameters, softmax: Softmax, scale: Float32, output: cute.Tensor
) -> None:
    anchors = ptx.load_vector(_vector(config, p, 0), Float32, 2)
    factors = [ptx.exp2((anchors[r] - softmax.anchor[r]) * (scale * LOG2_E)) for r in THREAD_ROWS]
    for i in range(0, cute.size(output), 4):
        for j, value in enumerate(ptx.load_vector(_vector(config, p, 1 + i // 4), Float32, 4)):
            output[i + j] = ptx.fma(value, factors[j // 2], output[i + j])
