"""Packed queries, sinks and the other widths."""

import numpy as np
import pytest

from checking import assert_same_bits, check, ints, normal, offsets, run
from device_views import padded, transposed

from .operands import SCALE, Batch

pytestmark = pytest.mark.usefixtures("small_gpu")


def packed_call(rng, tokens, lengths, heads, *, before=0, after=0, page_size=16, **options):
    batch = Batch.random(rng, lengths, heads, before + sum(tokens) + after)
    (q_latent, q_rope, *caches), options = batch.call(page_size=page_size, **options)
    return [q_latent[0], q_rope[0], *caches], {**options, "cu_seqlens_q": before + offsets(*tokens)}


@pytest.mark.parametrize("num_splits", [None, 2])
@pytest.mark.parametrize(("heads", "page_size"), [(16, 32), (20, 1), (128, None)])
def test_sequences_of_any_lengths(rng, heads, page_size, num_splits):
    tokens = [1, 0, 2, 1] if heads == 128 else [1, 0, 7, 4]
    arrays, options = packed_call(rng, tokens, [300, 9, 66, 2], heads, page_size=page_size)
    check("mla_decode", *arrays, causal=True, num_splits=num_splits, **options)


def test_without_a_mask_and_with_uneven_rows(rng):
    (q_latent, q_rope, *caches), options = packed_call(rng, [6, 3], [70, 5], heads=12)
    check("mla_decode", transposed(q_latent, 0, 1), padded(q_rope), *caches, **options)


def test_rows_outside_every_sequence_are_zeros_and_harm_nobody(rng):
    arrays, options = packed_call(rng, [2, 1], [70, 5], heads=16, before=5, after=2)
    for q in arrays[:2]:
        q[:5] = q[-2:] = np.nan
    result = check("mla_decode", *arrays, **options)
    assert not result.out[:5].any() and np.isneginf(result.lse[:, -2:]).all()


def test_no_sequences(rng):
    q = [normal(rng, (3, 4, width), "bfloat16") for width in (512, 64)]
    caches = [normal(rng, (0, 9, width), "bfloat16") for width in (512, 64)]
    options = {"scale": SCALE, "cu_seqlens_q": ints(0), "cache_seqlens": ints()}
    assert not check("mla_decode", *q, *caches, **options).out.any()


def test_offsets_are_clamped(rng):
    arrays, options = packed_call(rng, [2, 3], [70, 5], heads=16)
    check("mla_decode", *arrays, **options | {"cu_seqlens_q": ints(-7, 2, 2**31 - 1)})


def test_offsets_that_fall_touch_nothing_outside(rng):
    arrays, options = packed_call(rng, [2, 3, 4], [70, 5, 9], heads=16)
    options["cu_seqlens_q"] = ints(8, -(2**31), 2**31 - 1, 1)
    run("mla_decode", *arrays, **options)  # The guards around the results are checked.


def test_a_packed_token_has_the_bits_of_a_batched_one(rng):
    batch = Batch.random(rng, [200, 70], heads=16)
    (q_latent, q_rope, *caches), options = batch.call(page_size=16, num_splits=2)
    options["cu_seqlens_q"] = ints(0, 1, 2)
    packed = check("mla_decode", q_latent[:, 0], q_rope[:, 0], *caches, **options)
    assert_same_bits(packed.out, batch.check(num_splits=2).out[:, 0])


@pytest.mark.parametrize(("dtype", "num_splits"), [("float32", None), ("bfloat16", 3)])
def test_a_sink_counts_once(rng, dtype, num_splits):
    sinks = np.array([9, -np.inf, 0, 5, -30, 60], dtype)
    batch = Batch.random(rng, [700, 0, 3], heads=6, tokens=2)
    result = batch.check(sinks=sinks, causal=True, num_splits=num_splits)
    np.testing.assert_array_equal(result.lse[1, :, 0], sinks.astype(np.float32))


@pytest.mark.parametrize("page_size", [32, 1])
@pytest.mark.parametrize(("latent", "rope"), [(512, 0), (256, 64), (256, 0)])
def test_other_widths(rng, latent, rope, page_size):
    batch = Batch.random(rng, [400, 1, 0, 3, 2, 77], heads=10, tokens=2, widths=(latent, rope))
    batch.check(page_size=page_size, causal=True)
