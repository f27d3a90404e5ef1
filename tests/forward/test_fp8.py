"""FP8 keys and values under a 16-bit query, and FP8 throughout on Hopper."""

import numpy as np
import pytest

import aot_attention
from checking import FP8, check, ints, normal, run

from .operands import Heads, factors, slopes

hopper = pytest.mark.parametrize("arch", ["sm_90"], indirect=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_fp8_value_is_read_exactly(arch, dtype):
    codes = np.arange(256, dtype=np.uint8)
    v = np.where(codes % 128 == 127, 0, codes).astype(np.uint8).view(FP8).reshape(1, 4, 1, 64)
    out, _, _ = run("attention", np.zeros(v.shape, dtype), v, v, window=(0, 0))
    np.testing.assert_array_equal(out.astype(np.float32), v.astype(np.float32))


@pytest.mark.parametrize("dim", [80, 9, 64, 72, 96, 128, 192, 256])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_fp8_keys_under_a_wide_query(arch, rng, dtype, dim):
    q, k, v = Heads(4, 2, dim, dtype=dtype, kv_dtype=FP8).batched(rng, 9, 150)
    k[:, 141:] = v[:, 141:] = np.nan
    scales = {"k_scale": factors(rng, 1, 2), "v_scale": factors(rng, 2)}
    check("attention", q, k, v, seqused_k=ints(141), causal=True, **scales)


@hopper
@pytest.mark.parametrize("dim", [48, 16, 64, 96, 128, 144, 192, 256])
@pytest.mark.parametrize("causal", [True, False])
def test_fp8_queries_with_scales(arch, rng, dim, causal):
    q, k, v, *starts = Heads(4, 2, dim, dtype=FP8).packed(rng, [30, 5], [270, 20])
    k[260:270] = v[260:270] = np.nan
    scales = {"q_scale": 0.8, "k_scale": factors(rng, 2, 2), "v_scale": factors(rng, 2, 2)}
    check("attention_varlen", q, k, v, *starts, seqused_k=ints(260, 20), causal=causal, **scales)


@hopper
@pytest.mark.parametrize("page_size", [16, 3, 256])
def test_fp8_queries_with_every_other_option(arch, eager_splits, rng, page_size):
    operands, table = Heads(3, dtype=FP8).paged(rng, [11], [290], page_size)
    options = {"softcap": 4.0, "alibi_slopes": slopes(rng, 3), "sinks": normal(rng, 3, "float32")}
    check("attention_varlen", *operands, page_table=table, num_splits=2, window=(200, 1), **options)


@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
def test_chunks_of_fp8_pages(arch, eager_splits, rng, dtype):
    if dtype == FP8 and arch == "sm_80":
        pytest.skip("Ampere takes no FP8 queries")
    operands, table = Heads(3, dtype=dtype, kv_dtype=FP8).paged(rng, [11, 40], [590, 310], 16)
    check("attention_varlen", *operands, page_table=table, num_splits=2, chunk=300, causal=True)


@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
@pytest.mark.parametrize(("dim", "page_size"), [(64, 1), (80, 4), (128, 1), (128, 8), (256, 2)])
@hopper
def test_small_pages_of_fp8_keys(arch, rng, dtype, dim, page_size):
    shape = Heads(4, 2, dim, dtype=dtype, kv_dtype=FP8)
    operands, table = shape.paged(rng, [1, 9], [700, 130], page_size)
    check("attention_varlen", *operands, page_table=table, causal=True)


@hopper
def test_each_fp8_query_finds_its_own_value(arch, rng):
    """Weights are 0 or 1, so any mistake in the order of V's rows or columns is a wrong value."""
    _, _, v = Heads(dtype=FP8).batched(rng, 1, 260)
    k = rng.choice([-4.0, 4.0], v.shape).astype(FP8)
    picked = rng.permutation(260)[:128]
    out, _, _ = run("attention", k[:, picked], k, v)
    np.testing.assert_allclose(out.astype(np.float32), v[:, picked].astype(np.float32), atol=1e-6)


@hopper
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0, "window": (17000, 0)}], ids=str)
def test_long_fp8_sums_are_rescaled_as_the_maximum_moves(arch, rng, dim, options):
    """Rows lean to early or late keys, whose values differ in sign, so each stretch counts."""
    q, k, v = Heads(dim=dim, dtype=FP8).batched(rng, 9, 18000)
    ramp = np.linspace(-1, 1, 18000)
    q[0, :, 0, 0], k[0, :, 0, 0] = np.linspace(-4, 4, 9) * dim**0.5, ramp
    v[0, :, 0, 0] = 4 * ramp
    check("attention", q, k, v, **options)


@hopper
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("level", [-24, -12, 12])
def test_fp8_scores_of_one_sign_or_both(arch, rng, dim, level):
    """The quick look for a new maximum compares scores as integers."""
    q, k, v = Heads(dim=dim, dtype=FP8).batched(rng, 20, 520)
    q[..., 0] = 8
    k[0, :, 0, 0] = (level + np.linspace(16, 0, 520)) * dim**0.5 / 8
    check("attention", q, k, v)


@hopper
@pytest.mark.parametrize("keys", [4096, pytest.param(131072, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("peak", [0, -1])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_fp8_weights_far_below_a_peak_still_count(arch, keys, peak, dim):
    """Each is e^13 below the peak, but 131,072 of them hold 23% of the softmax."""
    q, k = np.zeros((1, 4, 1, dim), FP8), np.zeros((1, keys, 1, dim), FP8)
    q[..., 0], k[0, peak, 0, 0] = 1, 13
    out, _, _ = run("attention", q, k, np.ones_like(k), scale=1.0)
    np.testing.assert_allclose(out.astype(np.float32), 1, rtol=2**-8)


@hopper
@pytest.mark.parametrize("deviation", [4, 7, 10])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_peaked_fp8_scores_lose_no_more_than_under_their_exact_maximum(arch, rng, deviation, dim):
    q, k, v = Heads(dim=dim, dtype=FP8).batched(rng, 128, 2048)
    scale = deviation / dim**0.5
    out, _, _ = run("attention", q, k, v, scale=scale)
    q, k, v, out = (array[0, :, 0].astype(np.float64) for array in (q, k, v, out))
    scores = scale * q @ k.T
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    totals = weights.sum(axis=1, keepdims=True)
    rounded = (256 * weights).astype(FP8).astype(np.float64) / 256
    exact, plain = weights @ v / totals, (rounded @ v / totals).astype("bfloat16")
    assert np.linalg.norm(out - exact) <= 1.1 * np.linalg.norm(plain.astype(np.float64) - exact)


@hopper
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.gpu
def test_fp8_sums_of_128k_keys_keep_their_bits(arch, rng, dim, causal):
    levels = np.linspace(1, 1.875, 8).astype(FP8)
    v = levels[rng.integers(8, size=(1, 131072, 1, dim), dtype=np.uint8)]
    out, lse, _ = run("attention", np.zeros((1, 4, 1, dim), FP8), v, v, causal=causal)
    mean = v.astype(np.float32).mean(axis=1, keepdims=True, dtype=np.float64)
    np.testing.assert_allclose(out.astype(np.float64) / mean, 1, rtol=0.01)
    np.testing.assert_allclose(lse, np.log(131072), atol=1e-3)


@pytest.mark.parametrize("arch", ["sm_80"], indirect=True)
def test_ampere_refuses_fp8_queries_and_names_the_way_out(arch, rng):
    with pytest.raises(aot_attention.Unsupported, match="bfloat16"):
        run("attention", *Heads(dtype=FP8).batched(rng, 4, 4))


@pytest.mark.parametrize("options", [{}, {"scale": -0.1}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("exponent", [-100, -30, -8, 14, 20, 60])
def test_a_bfloat16_query_beyond_float16s_range_with_an_fp8_cache(arch, rng, exponent, options):
    q, k, v = Heads(2, 1, 128, kv_dtype=FP8).batched(rng, 9, 300)
    sizes = np.array([0, -1, -3, 0, -20, 0, -2, 0, 60]).reshape(9, 1, 1)
    q = (q.astype(np.float32) * 2.0 ** (exponent + sizes)).astype(q.dtype)
    q[0, 0, 1] = 0
    check("attention", q, k, v, seqused_q=ints(8), q_scale=2.0**-exponent, **options)


@pytest.mark.parametrize(("queries", "tile_rows"), [(128, 128), (4096, 192)])
def test_an_fp8_cache_takes_the_tile_that_suits_the_queries(queries, tile_rows):
    q, cache = np.empty((4, queries, 8, 64), "bfloat16"), np.empty((4, 4096, 8, 64), FP8)
    plan = aot_attention.explain(aot_attention.attention, q, cache, cache, device="sm_90")
    assert any(name.endswith(f"tile_rows{tile_rows}-fp8_cache") for name in plan.kernels)
