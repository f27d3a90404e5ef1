"""TF32 products, whose rounding the float32 kernels are built around."""

import numpy as np
import pytest

from ptx_emulator import Module

from .card import run_on_card

# Each lane reads its words of C, A and B, and writes those of D over C.
PTX = """
.version 7.8
.target sm_80
.address_size 64
.visible .entry product(.param .u64 words) {
  .reg .b32 lane, c<4>, a<4>, b<2>;
  .reg .b64 own;
  ld.param.u64 own, [words];
  mov.u32 lane, %tid.x;
  mad.wide.u32 own, lane, 48, own;
  ld.global.v4.b32 {c0, c1, c2, c3}, [own];
  ld.global.v4.b32 {a0, a1, a2, a3}, [own + 16];
  ld.global.v2.b32 {b0, b1}, [own + 32];
  mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
      {c0, c1, c2, c3}, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3};
  st.global.v4.b32 [own], {c0, c1, c2, c3};
  ret;
}
"""
G, T = np.divmod(np.arange(32)[:, None], 4)
HIGH_BIT, LOW_BIT = np.divmod(np.arange(4), 2)  # of a word's number
OF_C = (G + 8 * HIGH_BIT, 2 * T + LOW_BIT)
OF_A = (G + 8 * LOW_BIT, T + 4 * HIGH_BIT)
OF_B = (T + 4 * np.arange(2), G)


@pytest.fixture(params=["emulator", pytest.param("hardware", marks=pytest.mark.gpu)])
def multiply_add(request):
    def compute(a, b, c):
        words = np.hstack([c[OF_C], a[OF_A], b[OF_B], np.zeros((32, 2))]).astype(np.float32)
        if request.param == "emulator":
            Module(PTX).kernel().launch(1, 32, [words])
        else:
            run_on_card(PTX, "product", 32, [words])
        result = np.empty((16, 8))
        result[OF_C] = words[:, :4]
        return result

    return compute


def integers(rng):
    return [rng.integers(-900, 900, shape) for shape in ((16, 8), (8, 8), (16, 8))]


def test_the_layout(multiply_add, rng):
    a, b, c = integers(rng)
    np.testing.assert_array_equal(multiply_add(a, b, c), a @ b + c)


def test_an_operands_low_bits_are_ignored(multiply_add, rng):
    a, b, c = integers(rng)
    filled = [(x.astype(np.float32).view(np.int32) | 0x1FFF).view(np.float32) for x in (a, b)]
    np.testing.assert_array_equal(multiply_add(*filled, c), a @ b + c)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_sum_is_rounded_toward_zero(multiply_add, sign):
    """The exact sum lies three quarters of a step beyond 1."""
    a, b, c = np.eye(16, 8), np.full((8, 8), sign * 0.75 * 2.0**-23), np.full((16, 8), sign)
    np.testing.assert_array_equal(multiply_add(a, b, c), c)
