"""Seeded random combinations of every option, in float32 and at head dims over 256."""

import numpy as np
import pytest

from backward import gradients
from backward import test_random as backward
from checking import FP8, check
from forward import test_random as forward
from forward.operands import Heads
from model_like import GROUPS

EMULATED_DRAWS, DRAWS = 12, 150
SEEDS = [
    seed if seed < EMULATED_DRAWS else pytest.param(seed, marks=pytest.mark.gpu)
    for seed in range(DRAWS)
]


def draw_heads(draw, step):
    """Float32 at any width, or 16 bits with a head dim of over 256."""
    dtype = draw.pick("float32", "float32", "float32", "float16", "bfloat16")
    some = [int(step * n) for n in draw.rng.integers(1, 256 // step + 1, 2)]
    dim = draw.pick(512, 512, 256 + some[0])
    if dtype == "float32":
        dim = draw.pick(32, 64, 128, 256, some[0], some[0], dim)
    dims = draw.pick((dim, dim), (dim, dim), (dim, some[1]), (some[1], dim))
    kv_heads = draw.pick(1, 1, 2)
    return Heads(kv_heads * draw.pick(*GROUPS), kv_heads, *dims, dtype)


def draw_extras(draw, q, keys):
    """Chunks, key ranges, a block mask and dropout."""
    rng, block = draw.rng, draw.pick(64, 128)
    starts = rng.integers(-20, keys, q.shape[:-2])
    ranges = np.stack([starts, starts + rng.integers(-5, 200, starts.shape)], -1)
    choices = [
        {"chunk": draw.pick(7, 64, 100)},
        {"key_ranges": ranges.astype(np.int32)},
        {"dropout": draw.pick(0.1, 0.5), "seed": int(rng.integers(2**63))},
    ]
    if q.ndim == 4:
        blocks = [-(-length // block) for length in (q.shape[1], keys)]
        mask = rng.random((q.shape[0], draw.pick(1, q.shape[2]), *blocks)) < 0.6
        choices.append({"block_mask": mask, "mask_block": block})
    return {name: x for choice in choices if draw.chance(0.25) for name, x in choice.items()}


class ForwardDraw(forward.Draw):
    def __init__(self, seed, arch):
        super().__init__(seed, arch)
        self.options |= draw_extras(self, self.args[0], max(self.keys))

    def _length(self, most):
        return super()._length(most // 2)

    def _heads(self, arch):
        is_fp8 = self.chance(0.4)
        shape = draw_heads(self, 16 if is_fp8 else 8 if self.kind == "paged" else self.pick(1, 8))
        return shape._replace(kv_dtype=FP8) if is_fp8 and shape.dtype != "float32" else shape


@pytest.mark.parametrize("seed", SEEDS)
def test_forward(arch, request, seed):
    if seed % 2:
        request.getfixturevalue("eager_splits")
    draw = ForwardDraw(seed, arch)
    print(draw)
    result = check(draw.name, *draw.args, **draw.options)
    assert "forward_mma" in [kernel.family for kernel in result.kernels]


class BackwardDraw(backward.Draw):
    def _length(self, most):
        return super()._length(most // 2)

    def _heads(self):
        return draw_heads(self, self.pick(1, 8))


@pytest.mark.parametrize("seed", SEEDS)
def test_backward(arch, seed):
    draw = BackwardDraw(seed)
    print(draw)
    result = gradients.check(*draw.args, **draw.options)
    assert result.main_kernel.family == "backward_mma"
