"""Dropout's statistics and meaning, on the reference, whose masks the kernels reproduce exactly."""

import numpy as np
import pytest

from aot_attention import reference
from aot_attention._planning.core.dropout import seed_offset
from aot_attention.reference._dropout import keep_factors
from checking import ints, offsets

SIGMAS = 5.5  # Chance exceeds this once in 26 million tries.


def dropped(rate=0.1, seed=1, sequence=0, heads=4, rows=512, keys=512):
    return keep_factors(rate, seed, sequence, *(slice(0, n) for n in (heads, rows, keys))) == 0


def standardized(mask, rate):
    return (mask - rate) / np.sqrt(rate * (1 - rate))


def assert_uncorrelated(vectors):
    """Each pair of these rows, whose elements have a mean of 0 and a variance of 1."""
    scores = vectors @ vectors.T / np.sqrt(vectors.shape[1])
    pairs = scores[np.triu_indices(len(vectors), 1)]
    assert np.abs(pairs).max() < SIGMAS
    assert abs(pairs.var() - 1) < SIGMAS * np.sqrt(2 / len(pairs))


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.95])
def test_the_share_of_dropped_weights_is_the_rate(rate):
    z = standardized(dropped(rate), rate)
    assert abs(z.sum()) / np.sqrt(z.size) < SIGMAS


@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (1,), (2,)])
def test_counts_along_rows_and_columns_spread_as_binomials(axes):
    z = standardized(dropped(), 0.1)
    sums = z.sum(axis=axes)
    sums /= np.sqrt(z.size / sums.size)
    assert np.abs(sums).max() < SIGMAS
    assert abs(sums.var() - 1) < SIGMAS * np.sqrt(2 / sums.size)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_two_places_at_any_distance_are_correlated(rate):
    z = standardized(dropped(rate), rate)
    spectrum = np.abs(np.fft.rfft2(z)) ** 2
    scores = np.fft.irfft2(spectrum).sum(axis=0) / np.sqrt(z.size)
    assert np.abs(scores[:256, :].ravel()[1:256]).max() < SIGMAS
    assert np.abs(scores[1:256]).max() < SIGMAS


def test_rows_are_independent_and_so_are_keys():
    assert_uncorrelated(standardized(dropped(heads=1, rows=130, keys=8192)[0], 0.1))
    assert_uncorrelated(standardized(dropped(heads=1, rows=8192, keys=130)[0].T, 0.1))


def test_heads_sequences_and_seeds_are_independent():
    seeds = [0, 1, 2, 3, 2**31, 2**32, 2**32 + 1, 2**33, 2**63, 2**64 - 1]
    masks = [dropped(0.1, seed, entry, 4, 128, 128) for seed in seeds for entry in range(3)]
    assert_uncorrelated(standardized(np.reshape(masks, (-1, 128 * 128)), 0.1))


def test_a_shard_with_an_offset_seed_drops_what_the_whole_does():
    whole = dropped(seed=2**64 - 5, sequence=3, heads=6, rows=70, keys=70)
    seed = (2**64 - 5 + seed_offset(2, 4)) % 2**64
    np.testing.assert_array_equal(dropped(0.1, seed, 1, 2, 70, 70), whole[4:])


def test_weights_are_zeroed_or_scaled_and_the_lse_is_kept():
    q, k = np.random.default_rng(0).standard_normal((2, 2, 70, 3, 8))
    v = np.broadcast_to(np.eye(70)[:, None], (2, 70, 3, 70))
    weights, lse = reference.attention(q, k, v, return_lse=True)
    out, same = reference.attention(q, k, v, return_lse=True, dropout=0.25, seed=7 + (9 << 32))
    np.testing.assert_array_equal(same, lse)
    mask = np.stack([dropped(0.25, 7 + (9 << 32), i, 3, 70, 70) for i in (0, 1)]).swapaxes(1, 2)
    np.testing.assert_allclose(out, np.where(mask, 0, weights / 0.75))
    np.testing.assert_array_equal(reference.attention(q, k, v, dropout=0.25, seed=ints(7, 9)), out)


def test_packing_and_padding_change_no_mask():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 70, 2, 8))
    used, starts, options = ints(9, 70), offsets(9, 70), {"dropout": 0.3, "seed": 5}
    padded = reference.attention(q, k, v, seqused_q=used, seqused_k=used, **options)
    q, k, v, padded = (np.concatenate([x[0, :9], x[1]]) for x in (q, k, v, padded))
    packed = reference.attention_varlen(q, k, v, starts, starts, **options)
    np.testing.assert_allclose(packed, padded)


def test_gradients_are_those_of_the_forward_pass():
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 70, 4, 8), "k": (2, 80, 2, 8), "v": (2, 80, 2, 8), "bias": (4, 70, 80)}
    given = {name: rng.standard_normal(shape) for name, shape in (shapes | {"sinks": 4}).items()}
    options = {"dropout": 0.3, "seed": 5, "causal": True, "chunk": 50, "mask_block": 64}
    options["key_ranges"] = np.sort(rng.integers(-9, 90, (70, 2)))
    options["block_mask"] = rng.random((4, 2, 2)) < 0.8
    flow = rng.standard_normal(shapes["q"])
    gradients = reference.attention_backward(flow, **given, out=None, lse=None, **options)
    for name, value in given.items():
        step = 1e-6 * rng.standard_normal(value.shape)
        ahead, behind = (
            reference.attention(**given | {name: value + sign * step}, **options)
            for sign in (1, -1)
        )
        change = ((ahead - behind) * flow).sum() / 2
        assert change == pytest.approx((getattr(gradients, name) * step).sum(), rel=1e-5), name
