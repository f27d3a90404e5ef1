"""The division of keys among blocks, and what it may not change."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import assert_same_bits, upload

from .operands import Batch


def test_one_long_request_is_shared_by_every_multiprocessor(small_gpu, rng):
    """Whoever takes a piece of it leaves a partial result in the workspace."""
    batch = Batch.random(rng, [3, 2500, 0, 20], heads=1)
    call = batch.prepare(page_size=64)
    call.run()
    written = np.isfinite(call.kwargs["workspace"].numpy().view(np.float16)).sum()
    assert written // 512 >= 4
    batch.check(page_size=64)


@pytest.mark.parametrize("multiprocessors", [2, 3, 5, 8, 9, 18, 70])
def test_any_number_of_pieces_is_merged(arch, rng, multiprocessors):
    """The combine divides its work by the number of pieces, in powers of two."""
    batch = Batch.random(rng, [64 * multiprocessors + 300], heads=3, tokens=3)
    with _driver.override(multiprocessors=multiprocessors):
        result = batch.check(causal=True)
    assert result.kernels[-1].family == "mla_combine"


@pytest.mark.parametrize("multiprocessors", [4, 7, 13])
def test_requests_without_lengths_are_cut_and_combined(arch, rng, multiprocessors):
    with _driver.override(multiprocessors=multiprocessors):
        result = Batch.random(rng, [1500] * 2, heads=3).check(cache_seqlens=None)
    assert result.kernels[-1].family == "mla_combine"


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_partial_results_have_the_range_of_bfloat16(small_gpu, rng, size):
    """They are stored as float16, under a scale. A power of two changes no other bit."""
    batch = Batch.random(rng, [700], heads=2)
    batch.q[..., :512] = 0
    plain = batch.check()
    assert plain.kernels[-1].family == "mla_combine"
    batch.keys[0][:, :512] *= size
    assert_same_bits(batch.prepare().run().out, (plain.out * size).astype(plain.out.dtype))


def test_many_short_requests_on_few_multiprocessors(small_gpu, rng):
    Batch.random(rng, [0, 1, 70, 0, 0, 5] * 6, heads=2).check()


def test_more_splits_than_blocks_of_keys(small_gpu, rng):
    Batch.random(rng, [70, 0], heads=2).check(num_splits=256, capacity=2000)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("heads", [4, pytest.param(128, marks=pytest.mark.gpu)])
def test_fixed_splits_give_the_same_bits_in_any_batch(arch, rng, splits, heads):
    batch = Batch.random(rng, [90, 300, 1], heads, tokens=2)
    alone = Batch(batch.q[1:2], batch.keys[1:2]).check(num_splits=splits, causal=True)
    with _driver.override(multiprocessors=2):
        together = batch.prepare(num_splits=splits, causal=True, capacity=1000).run()
    assert_same_bits(together.out[1:2], alone.out)
    assert_same_bits(together.lse[1:2], alone.lse)


def test_what_the_workspace_held_does_not_matter(small_gpu, rng):
    call = Batch.random(rng, [500, 30], heads=2).prepare()
    first = call.run()
    call.kwargs["workspace"] = upload(rng.integers(0, 4, call.plan.workspace_bytes, np.uint8))
    assert_same_bits(call.run().out, first.out)
