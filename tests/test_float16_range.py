"""A weighted mean of float16's largest value stays finite, and a true overflow does not."""

import numpy as np
import pytest

from checking import ints, normal, offsets, run

LARGEST = 65504


def operands(rng, tokens, keys, value):
    q = 4 * normal(rng, (1, tokens, 16, 128), "float16")
    k = normal(rng, (1, keys, 1, 128), "float16")
    v = np.full(k.shape, value, "float16")
    v[..., 1::2] *= -1
    return q, k, v


def assert_largest(out):
    """Rounded weights may also leave the mean one step low."""
    sizes = out.astype(np.float32) * np.resize([1, -1], out.shape[-1])
    assert set(np.unique(sizes)) <= {LARGEST, LARGEST - 32}


@pytest.mark.parametrize("splits", [1, 3])
def test_the_forward_pass(arch, rng, splits):
    q, k, v = (array[0] for array in operands(rng, 8, 8200, LARGEST))
    starts = offsets(8), offsets(8200)
    assert_largest(run("attention_varlen", q, k, v, *starts, num_splits=splits).out)


@pytest.mark.parametrize("splits", [1, 3])
def test_decode(arch, short_fixed_splits, rng, splits):
    arrays = operands(rng, 8, 900, LARGEST)
    assert_largest(run("attention_with_kvcache", *arrays, num_splits=splits).out)


@pytest.mark.parametrize("splits", [1, 3])
def test_mla(arch, short_fixed_splits, rng, splits):
    q_latent, q_rope = np.zeros((1, 2, 64, 512), "float16"), normal(rng, (1, 2, 64, 64), "float16")
    latents = np.resize(np.array([LARGEST, -LARGEST], "float16"), (1, 600, 512))
    arrays = q_latent, q_rope, latents, normal(rng, (1, 600, 64), "float16")
    assert_largest(run("mla_decode", *arrays, scale=0.5, num_splits=splits).out)


def test_selected_attention(arch, rng):
    indices = np.broadcast_to(ints(0, 1, 2, 3), (1, 16, 1, 4)).copy()
    assert_largest(run("selected_attention", *operands(rng, 16, 256, LARGEST), indices).out)


@pytest.mark.parametrize("name", ["attention", "attention_with_kvcache"])
@pytest.mark.parametrize(("value", "v_scale"), [(LARGEST, 1.02), (np.inf, 1.0)])
def test_a_true_overflow_is_infinite(arch, rng, name, value, v_scale):
    q, k, v = operands(rng, 1, 256, value)
    out, _, _ = run(name, np.zeros_like(q), k, v, v_scale=v_scale)
    assert np.isposinf(out[..., ::2]).all()
    assert np.isneginf(out[..., 1::2]).all()
