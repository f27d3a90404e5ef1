"""Scales, softcap, ALiBi, bias and sinks, and values that have broken other kernels."""

import ml_dtypes
import numpy as np
import pytest

from checking import assert_close, check, normal, run
from device_views import padded, shifted, stepped, transposed

from .operands import Heads, factors, slopes


def constant(value, dtype="bfloat16"):
    return np.full((1, 1, 1, 64), value, dtype)


def test_a_huge_score_does_not_overflow(arch):
    huge = constant(133120)
    assert (check("attention", huge, huge, huge).out == huge).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_hugely_negative_score_is_not_a_mask(arch, dtype):
    q, k, v = (constant(value, dtype) for value in (128, -64, 1))
    assert (check("attention", q, k, v, scale=1.0).out == 1).all()


def test_softcap_holds_a_huge_score(arch):
    result = check("attention", constant(25), constant(25), constant(1), softcap=50.0)
    assert result.lse.item() == pytest.approx(50, abs=1e-3)


def test_a_scale_of_zero_averages_the_visible_values(arch, rng):
    q, k, v = Heads().batched(rng, 20, 140)
    means = np.cumsum(v.astype(np.float64), axis=1) / np.arange(1, 141)[:, None, None]
    result = check("attention", q, k, v, scale=0.0, causal=True)
    assert_close(result.out, means[:, -20:], q.dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": -0.1},
        {"scale": -0.1, "softcap": 2.0},
        {"scale": 0.0, "softcap": 2.0},
        {"scale": 0.0, "sinks": np.ones(1, np.float32)},
        {"scale": 0.0, "alibi_slopes": np.full(1, 0.1, np.float32)},
        {"scale": 1e-30},
        {"scale": 4.0},
        {"q_scale": -1.0, "v_scale": -2.0},
        {"k_scale": np.zeros(1, np.float32)},
        {"k_scale": np.full(1, -0.5, np.float32)},
        {"softcap": 0.01},
        {"softcap": 1e4},
    ],
    ids=str,
)
def test_unusual_scales(arch, rng, options):
    check("attention", *Heads().batched(rng, 20, 270), causal=True, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_maximum_that_creeps_jumps_or_falls(arch, rng, dtype):
    """Each row's scores follow one ramp at its own rate, so rows need rescaling at odd times."""
    q, k, v = Heads(dtype=dtype).batched(rng, 32, 520)
    q[0, :, 0, 0] = np.linspace(-8, 8, 32)
    k[0, :, 0, 0] = np.arange(520) / 32 + 100 * (np.arange(520) >= 515)
    check("attention", q, k, v)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("peaks", [[250], [3, 200], list(range(100, 400))], ids=len)
def test_scores_far_above_all_before_them(arch, rng, dtype, dim, peaks):
    """By row, the rise goes from none, past the largest float16 weight, to float32 overflow."""
    q, k, v = Heads(dim=dim, dtype=dtype).batched(rng, 48, 520)
    q[0, :, 0, 0] = np.concatenate([np.linspace(0, 16, 32), np.linspace(-100, 200, 16)])
    k[0, :, 0, 0] = 0
    k[0, peaks, 0, 0] = dim**0.5
    check("attention", q, k, v)


@pytest.mark.parametrize("higher", [slice(100), slice(300, None)], ids=str)
def test_a_huge_maximum_rises_by_its_last_bit(arch, rng, higher):
    """Scores are 2^24 or 2 more: twice the headroom, but 2^24 + headroom rounds up to that."""
    q, k, v = Heads(dtype="float16").batched(rng, 20, 400)
    q[:], k[:] = 0, 0
    q[..., :2], k[..., 0] = (4096, 1), 4096
    k[0, higher, 0, 1] = 2
    out, _, _ = run("attention", q, k, v, scale=5.5)
    mean = v[:, higher].astype(np.float64).mean(axis=1, keepdims=True)
    assert_close(out, np.broadcast_to(mean, out.shape), q.dtype)


@pytest.mark.parametrize("kind", ["bool", "bfloat16", "float32"])
def test_rows_that_a_bias_masks_entirely(arch, rng, kind):
    kept = rng.random((20, 144)) < 0.6
    kept[::3] = False
    kept[1, :130] = False
    bias = kept if kind == "bool" else np.where(kept, 0, -np.inf).astype(kind)
    out, lse, _ = check("attention", *Heads().batched(rng, 20, 144), bias=bias)
    assert not out[:, ::3].any()
    assert np.isneginf(lse[..., ::3]).all()


@pytest.mark.parametrize(
    ("dtype", "kind", "causal"),
    [
        ("bfloat16", "bfloat16", True),  # the first rows see nothing but such keys
        ("bfloat16", "bfloat16", False),
        ("float16", "float16", False),
        ("float16", "float32", False),
        ("float16", "float32", True),
    ],
)
def test_the_most_negative_finite_bias(arch, rng, dtype, kind, causal):
    bias = np.zeros(160, kind)
    bias[:128] = ml_dtypes.finfo(kind).min
    check("attention", *Heads(dtype=dtype).batched(rng, 40, 160), bias=bias, causal=causal)


@pytest.mark.parametrize("kind", ["float16", "float32", "bool"])
@pytest.mark.parametrize("keys", [272, 277])
def test_every_broadcast_of_a_bias(arch, rng, kind, keys):
    operands = Heads(2, dtype="float16").batched(rng, 70, keys, batch=2)
    for stretched in np.ndindex(2, 2, 2, 2):
        shape = np.where(stretched, 1, (2, 2, 70, keys))
        bias = rng.random(shape) < 0.7 if kind == "bool" else normal(rng, shape, kind)
        check("attention", *operands, bias=bias, pack_gqa=bool(rng.integers(2)))


@pytest.mark.parametrize(
    "layout",
    [
        lambda bias: transposed(bias, -1, -2),
        shifted,
        stepped,
        lambda bias: stepped(bias, -2, -1),
        lambda bias: padded(bias, -1, 5),
    ],
)
def test_a_bias_in_any_layout(arch, rng, layout):
    bias = layout(normal(rng, (3, 20, 139), "bfloat16"))
    check("attention", *Heads(3).batched(rng, 20, 139), bias=bias)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize("pack_gqa", [True, False])
def test_every_modifier_at_once(arch, rng, align, pack_gqa):
    check(
        "attention",
        *Heads(4, 2, dtype="float16").batched(rng, 19, 152, batch=2),
        bias=normal(rng, (2, 4, 19, 152), "float16"),
        scale=0.3,
        softcap=3.0,
        alibi_slopes=slopes(rng, 2, 4),
        sinks=normal(rng, 4, "float32"),
        q_scale=factors(rng, 2, 2),
        k_scale=factors(rng, 2, 1),
        v_scale=factors(rng, 2),
        window=(140, 5),
        align=align,
        pack_gqa=pack_gqa,
    )


def test_sinks_of_any_size_and_in_rows_with_no_key(arch, rng):
    sinks = np.array([-np.inf, -200, 2, 200], np.float32)
    _, lse, _ = check("attention", *Heads(4).batched(rng, 12, 9), sinks=sinks, causal=True)
    np.testing.assert_allclose(lse[0, :, 0], sinks, rtol=1e-6)
