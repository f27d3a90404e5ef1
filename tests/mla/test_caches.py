"""Pages, layouts, and lengths or page numbers that are wrong."""

import numpy as np
import pytest

from checking import HUGE_PAGE, assert_same_bits, check, guarded, ints, normal, paged
from device_views import padded, poisoned, shifted, stepped, transposed

from .operands import LATENT, SCALE, WIDTH, Batch, halves

pytestmark = pytest.mark.usefixtures("small_gpu")


def families(result):
    return [kernel.family for kernel in result.kernels]


@pytest.mark.parametrize("page_size", [1, 3, 4, 24, 64, 256])
@pytest.mark.parametrize("heads", [2, pytest.param(128, marks=pytest.mark.gpu)])
def test_pages_give_the_bits_of_a_contiguous_cache(rng, page_size, heads):
    batch = Batch.random(rng, [13, 139], heads)
    contiguous = batch.prepare(num_splits=2).run()
    assert_same_bits(batch.check(page_size=page_size, num_splits=2).out, contiguous.out)


def test_two_blocks_share_pages_of_one_key(rng):
    Batch.random(rng, [101], heads=65).check(page_size=1, separate=True)


def test_nan_past_each_length(rng):
    Batch.random(rng, [32, 64, 96, 48]).check(capacity=128, separate=True)


def test_a_table_with_no_spare_entry(rng):
    batch = Batch.random(rng, [17])
    cache, table = paged(rng, [batch.keys], 16, spare_entries=0)
    options = {"scale": SCALE, "cache_seqlens": ints(17), "page_table": table}
    check("mla_decode", *halves(batch.q), *halves(cache), **options)


@pytest.mark.parametrize("table", [None, [[1, -1], [HUGE_PAGE, 0], [-(2**31), 2]]])
def test_wrong_lengths_and_pages_are_clamped(rng, table):
    q, cache = normal(rng, (3, 2, 4, WIDTH), "bfloat16"), normal(rng, (3, 40, WIDTH), "bfloat16")
    options = {"scale": SCALE, "causal": True, "page_table": table and np.int32(table)}
    for lengths in (ints(2**31 - 1, 81, 41), ints(-1, -(2**31), 7)):
        check("mla_decode", *halves(q), *halves(cache), cache_seqlens=lengths, **options)


@pytest.mark.parametrize(
    ("cache_shape", "entries"),
    [((2, 70), None), ((2, 0), None), ((0, 16), 3), ((4, 0), 3), ((4, 16), 0)],
    ids=["lengths of 0", "no capacity", "no pages", "empty pages", "an empty table"],
)
def test_no_keys(rng, cache_shape, entries):
    q, cache = normal(rng, (2, 1, 4, WIDTH), "float16"), poisoned((*cache_shape, WIDTH), "float16")
    lengths = ints(0, 0) if cache_shape == (2, 70) else ints(9, 9)
    table = None if entries is None else np.zeros((2, entries), np.int32)
    options = {"scale": SCALE, "cache_seqlens": lengths, "page_table": table, "num_splits": 2}
    result = check("mla_decode", *halves(q), *halves(cache), **options)
    assert not result.out.any() and np.isneginf(result.lse).all()


def test_requests_may_share_one_cache(rng):
    q, cache = normal(rng, (3, 1, 4, WIDTH), "bfloat16"), normal(rng, (70, WIDTH), "bfloat16")
    caches = halves(np.broadcast_to(cache, (3, 70, WIDTH)))
    check("mla_decode", *halves(q), *caches, scale=SCALE, cache_seqlens=ints(70, 1, 33))


@pytest.mark.parametrize("heads", [5, 48])
def test_aligned_views_are_not_copied(rng, heads):
    arrays, options = Batch.random(rng, [70, 9], heads, tokens=2).call(page_size=8)
    q_latent, q_rope, latent, rope = arrays
    arrays = transposed(q_latent, 0, 2), padded(q_rope), transposed(latent, 0, 1), padded(rope, 1)
    options["page_table"] = transposed(options["page_table"], 0, 1)
    options["cache_seqlens"] = stepped(options["cache_seqlens"], step=-2)
    options["out"] = transposed(guarded(q_latent.shape, q_latent.dtype))
    options["lse"] = stepped(guarded((2, heads, 2), "float32"))
    assert "copy" not in families(check("mla_decode", *arrays, causal=True, **options))


def test_other_queries_and_outputs_go_through_copies(rng):
    batch = Batch.random(rng, [70], heads=3, tokens=2)
    (q_latent, q_rope, *caches), options = batch.call()
    aligned = batch.check()
    options["out"] = shifted(guarded((1, 2, 3, LATENT), q_latent.dtype))
    result = check("mla_decode", shifted(q_latent), stepped(q_rope, step=-1), *caches, **options)
    assert families(result).count("copy") == 3
    assert_same_bits(result.out, aligned.out)
