"""Shapes, masks, scales and extreme values."""

import numpy as np
import pytest

from checking import assert_same_bits, check, ints, paged

from .operands import LATENT, SCALE, Batch, halves

pytestmark = pytest.mark.usefixtures("small_gpu")


@pytest.mark.parametrize(
    ("heads", "tokens"),
    [(1, 1), (1, 4), (20, 4), (128, 1), (48, 4), (3, 70)]
    + [pytest.param(*rows, marks=pytest.mark.gpu) for rows in ((128, 2), (127, 4), (256, 5))],
)
def test_heads_and_tokens(rng, heads, tokens):
    Batch.random(rng, [129, 66], heads, tokens).check(causal=True)


def test_without_a_mask_every_token_sees_every_key(rng):
    Batch.random(rng, [65, 2], heads=5, tokens=4, dtype="float16").check()


def test_without_lengths_the_whole_cache_is_used(rng):
    batch = Batch.random(rng, [96, 96])
    cache, table = paged(rng, [batch.keys], 32, spare_entries=0)
    arrays = *halves(batch.q), *halves(cache)
    through_pages = check("mla_decode", *arrays, scale=SCALE, page_table=table, num_splits=1)
    assert_same_bits(batch.check(cache_seqlens=None, num_splits=1).out, through_pages.out)


def test_causal_tokens_before_the_first_key_are_zeros(rng):
    result = Batch.random(rng, [2, 0, 4], heads=3, tokens=4).check(causal=True)
    assert np.isneginf(result.lse[0, :, :2]).all() and np.isfinite(result.lse[0, :, 2:]).all()
    assert not result.out[0, :2].any() and not result.out[1].any()


def test_a_last_piece_that_only_the_last_token_sees(rng):
    Batch.random(rng, [129], heads=2, tokens=3).check(causal=True, num_splits=16)


@pytest.mark.parametrize("scale", [0.0, -0.1, 1e-35, 3.0])
def test_any_scale(rng, scale):
    batch = Batch.random(rng, [200], heads=4, tokens=2)
    result = batch.check(scale=scale, causal=True, num_splits=1)
    if scale == 0:
        assert np.allclose(result.lse[0], np.log([199, 200]), atol=1e-4)


def test_huge_scores_do_not_overflow(rng):
    batch = Batch.random(rng, [1, 150], heads=1)
    for array in (batch.q, *batch.keys):
        array[...] = 133120
    assert (batch.check(num_splits=1).out == 133120).all()


def test_a_very_low_score_still_counts(rng):
    batch = Batch.random(rng, [1], heads=1, dtype="float16")
    batch.q[...], batch.keys[0][...] = -1024, 1
    batch.q[..., LATENT:] = 0
    assert (batch.check(scale=1.0).out == 1).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scores_that_keep_rising_rescale_every_column(rng, dtype):
    """Only the even heads' scores rise, by 12 in each 64 keys."""
    batch = Batch.random(rng, [330], heads=18, dtype=dtype)
    batch.q[..., LATENT:] = 0
    batch.q[:, :, ::2, LATENT] = 16
    batch.keys[0][:, LATENT] = np.arange(330) // 8 * 1.5
    batch.check(scale=1 / 16, num_splits=1)


def test_the_lse_is_optional_and_results_are_allocated(rng):
    batch = Batch.random(rng, [400, 3], heads=2)
    result = batch.check(return_lse=False, out=None, workspace=None)
    assert result.lse is None and len(result.kernels) == 2


@pytest.mark.parametrize(("lengths", "heads", "tokens"), [([5], 0, 1), ([5], 4, 0)])
def test_no_rows(rng, lengths, heads, tokens):
    result = Batch.random(rng, lengths, heads, tokens).prepare().run()
    assert result.out.shape == (1, tokens, heads, LATENT) and not result.kernels


def test_no_requests(rng):
    result = Batch.random(rng, []).prepare(capacity=8, cache_seqlens=ints()).run()
    assert result.out.shape == (0, 1, 16, LATENT) and not result.kernels
