"""Masks, score modifiers, extreme values and the FP8 cache."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import FP8, check, normal, run

from .batches import FUNCTION, Batch, families, floats

_BATCH = Batch((500, 2, 77), tokens=4, heads=6, kv_heads=2)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
@pytest.mark.parametrize(
    "mask",
    [{"causal": True}, {"window": (0, 0)}, {"window": (130, 1)}, {"window": (None, 70)}],
    ids=str,
)
def test_masks(arch, rng, mask, align):
    _BATCH.check(rng, align=align, **mask)


@pytest.mark.parametrize("scale", [0.0, -0.1])
@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_zero_and_negative_scales(arch, rng, scale, kv_dtype):
    _BATCH._replace(kv_dtype=kv_dtype).check(rng, causal=True, scale=scale)


@pytest.mark.parametrize("num_splits", [None, 1, 5])
def test_sinks_count_once_and_serve_rows_with_no_key(arch, rng, num_splits):
    sinks = np.array([-np.inf, -3, 0, 4, 9, 200], np.float32)
    result = _BATCH.check(rng, causal=True, sinks=sinks, num_splits=num_splits)
    np.testing.assert_allclose(result.lse[1, :, 0], sinks, atol=1e-5)


@pytest.mark.parametrize("shape", [(6,), (3, 6)])
@pytest.mark.parametrize("pack_gqa", [False, True])
def test_alibi_and_softcap(arch, rng, shape, pack_gqa):
    slopes = floats(rng, 0.005, 0.1, *shape)
    batch = _BATCH._replace(leftpad=(11, 0, 30))
    result = batch.check(rng, alibi_slopes=slopes, softcap=2.0, pack_gqa=pack_gqa)
    assert result.plan.packed_heads == (3 if pack_gqa else 1)


@pytest.mark.parametrize(
    ("tokens", "heads"), [(1, 1), (1, 17), (3, 11), (8, 8), (8, 9), (1, 200), (64, 1)]
)
def test_any_number_of_rows(arch, rng, tokens, heads):
    result = Batch((260, 70), tokens=tokens, heads=heads).check(rng, causal=True)
    assert families(result)[0] == "decode"


def _constant(query, key, keys, dtype="bfloat16"):
    return np.full((1, 1, 1, 64), query, dtype), np.full((1, keys, 1, 64), key, dtype)


@pytest.mark.parametrize("keys", [1, 700])
def test_huge_scores_do_not_overflow_the_exponential(arch, keys):
    q, k = _constant(133120, 133120, keys)
    assert (check(FUNCTION, q, k, k).out == 133120).all()


def test_no_finite_number_stands_in_for_a_masked_score(arch):
    q, k = _constant(128, -64, 1)
    assert (check(FUNCTION, q, k, np.ones_like(k), scale=1.0).out == 1).all()


def test_softcap_of_a_huge_score(arch):
    q, k = _constant(25, 25, 1)
    np.testing.assert_allclose(check(FUNCTION, q, k, k, softcap=50.0).lse, 50, rtol=1e-3)


def test_scores_that_rise_with_every_block(arch, rng):
    q, k = _constant(1, 0, 900, "float16")
    k[0, :, 0, 0] = np.arange(900)
    check(FUNCTION, q, k, normal(rng, k.shape, "float16"), scale=0.07, num_splits=1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_finite_fp8_value_is_widened_exactly(arch, dtype):
    codes = np.arange(256, dtype=np.uint8)
    cache = np.where(codes & 0x7F == 0x7F, 0, codes).view(FP8).reshape(1, 1, 1, 256)
    q = np.eye(256).astype(dtype).reshape(1, 1, 256, 256)
    result = check(FUNCTION, q, cache, cache, scale=1.0)
    values = cache.astype(np.float32).ravel()
    np.testing.assert_array_equal(result.out[0, 0, 7].astype(np.float32), values)
    np.testing.assert_allclose(result.lse.ravel(), values, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_in_a_live_fp8_slot_is_not_read_as_a_number(arch, rng, code):
    (q, k, v), where = Batch((50, 50), kv_dtype=FP8).draw(rng)
    k.view(np.uint8)[0, 7, 0, 3] = v.view(np.uint8)[1, 7, 0, 3] = code
    is_nan = np.isnan(run(FUNCTION, q, k, v, **where).out.astype(np.float32))
    assert is_nan[0].all()
    assert (is_nan[1] == (np.arange(64) == 3)).all()


@pytest.mark.parametrize("exponent", [-100, -30, 20, 100])
def test_a_bfloat16_query_beyond_float16s_range_with_an_fp8_cache(arch, rng, exponent):
    (q, k, v), where = Batch((100,), kv_dtype=FP8).draw(rng)
    q = (q.astype(np.float32) * 2.0**exponent).astype(q.dtype)
    q[0, 0, 1] = 0
    check(FUNCTION, q, k, v, **where, q_scale=2.0**-exponent)


@pytest.mark.gpu
def test_the_mean_of_131072_fp8_values(arch, rng):
    q, k = np.zeros((1, 1, 1, 64), "bfloat16"), np.zeros((1, 131072, 1, 64), FP8)
    check(FUNCTION, q, k, floats(rng, 1, 2, *k.shape).astype(FP8), num_splits=1)


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("num_splits", [None, 3])
def test_long_queries_go_to_the_prefill_kernel(arch, rng, page_size, num_splits):
    batch = Batch((4700, 90), tokens=70, heads=1, page_size=page_size, leftpad=(30, 0))
    with _driver.override(multiprocessors=24):
        ran = families(batch.check(rng, causal=True, num_splits=num_splits))
    forward = "forward_hopper" if arch == "sm_90" else "forward_ampere"
    if arch == "sm_90" and num_splits is None:
        assert ran == [forward, "large_combine"]
    else:
        assert ran == ["split_table", forward, "forward_combine"]


@pytest.mark.parametrize("arch", ["sm_90"], indirect=True)
def test_an_fp8_query_goes_to_the_prefill_kernel(arch, rng):
    assert "forward_hopper" in families(Batch((200, 9), dtype=FP8).check(rng, q_scale=0.6))
