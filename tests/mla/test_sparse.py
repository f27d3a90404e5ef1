"""sparse_mla: each token attends to rows of its own choice."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import FP8, assert_same_bits, check, guarded, ints, normal, run
from device_views import padded, shifted, stepped, transposed
from model_like import ModelLike

from .operands import SCALE, Batch, deepseek_rows

pytestmark = pytest.mark.usefixtures("small_gpu")
BAD = [-1, -2, -(2**31), 2**31 - 1]


def sparse_call(rng, tokens, slots, heads=4, page_size=8, **batch):
    """Only a third of the cache's 240 rows are ever chosen, and the others are NaN."""
    (q_latent, q_rope, *caches), _ = Batch.random(rng, [240], heads, tokens, **batch).call()
    used = rng.permutation(240)[:80]
    for cache in filter(lambda cache: cache is not None, caches):
        cache[0, np.setdiff1d(np.arange(240), used)] = np.nan
    caches = [c if c is None else c.reshape(-1, page_size, c.shape[-1]) for c in caches]
    indices = rng.choice(used, (tokens, slots)).astype(np.int32)
    return [q_latent[0], None if q_rope is None else q_rope[0], *caches, indices]


@pytest.mark.parametrize(("tokens", "slots", "heads"), [(1, 500, 3), (3, 70, 128), (60, 9, 2)])
def test_shapes(rng, tokens, slots, heads):
    arrays = sparse_call(rng, tokens, slots, heads, data=ModelLike.for_seed(tokens))
    check("sparse_mla", *arrays, scale=SCALE)


@pytest.mark.parametrize("heads", [4, 128])
@pytest.mark.parametrize("scale", [SCALE, -SCALE])
def test_bad_indices_are_skipped_wherever_they_stand(rng, scale, heads):
    *arrays, indices = sparse_call(rng, 3, 150, heads)
    indices[0, rng.random(150) < 0.3] = 240
    indices[1, :129] = rng.choice(BAD, 129)
    indices[2] = rng.choice(BAD, 150)
    result = check("sparse_mla", *arrays, indices, scale=scale)
    assert not result.out[2].any() and np.isneginf(result.lse[:, 2]).all()


def test_counts_are_clamped_and_hide_later_indices(rng):
    *arrays, indices = sparse_call(rng, 5, 130)
    counts = ints(65, 0, -3, 2**31 - 1, 1)
    unused = np.flatnonzero(np.isnan(arrays[2].astype(np.float32))[..., 0])[0]
    indices[np.arange(130) >= counts[:, None]] = unused
    check("sparse_mla", *arrays, indices, counts, scale=SCALE, sinks=np.float32([0, 1, 5, -2]))


def test_a_repeated_index_counts_each_time(rng):
    *arrays, indices = sparse_call(rng, 1, 8)
    once = check("sparse_mla", *arrays, indices[:, :1], scale=SCALE)
    often = check("sparse_mla", *arrays, indices[:, :1].repeat(8, axis=1), scale=SCALE)
    assert_same_bits(often.out, once.out)
    np.testing.assert_allclose(often.lse, once.lse + np.log(8), atol=1e-4)


def test_it_has_the_bits_of_pages_of_one_key(rng):
    *q, latent, rope, indices = sparse_call(rng, 2, 100, page_size=1)
    with _driver.override(multiprocessors=1):
        sparse = run("sparse_mla", *q, latent, rope, indices, scale=SCALE)
        q = [array[:, None] for array in q]
        dense = run("mla_decode", *q, latent, rope, page_table=indices, scale=SCALE)
    assert_same_bits(sparse.out, dense.out[:, 0])


@pytest.mark.parametrize("heads", [4, 128])
def test_deepseek_rows(rng, heads):
    *q, latent, rope, indices = sparse_call(rng, 2, 200, heads)
    indices[:, ::7] = -1
    scales = np.exp2(rng.integers(-3, 2, (*latent.shape[:2], 4)))
    latent, scales, rope = deepseek_rows(latent.astype(FP8), scales, rope)
    check("sparse_mla", *q, latent, rope, indices, scale=SCALE, latent_scale=scales)


@pytest.mark.parametrize("widths", [(512, 0), (256, 64)])
def test_other_widths_in_float16(rng, widths):
    check("sparse_mla", *sparse_call(rng, 2, 70, widths=widths, dtype="float16"), scale=SCALE)


def test_layouts(rng):
    q_latent, q_rope, latent, rope, indices = sparse_call(rng, 3, 70, page_size=6)
    arrays = transposed(q_latent, 0, 1), shifted(q_rope), padded(latent, 1), transposed(rope, 0, 1)
    results = {
        "out": shifted(guarded(q_latent.shape, q_latent.dtype)),
        "lse": transposed(guarded((4, 3), "float32"), 0, 1),
    }
    chosen = transposed(indices, 0, 1), stepped(ints(70, 3, 64), step=-2)
    check("sparse_mla", *arrays, *chosen, scale=SCALE, **results)


@pytest.mark.parametrize(("cache_shape", "slots"), [((0, 8), 5), ((3, 0), 5), ((3, 8), 0)])
def test_no_keys(rng, cache_shape, slots):
    q = [normal(rng, (2, 4, width), "bfloat16") for width in (512, 64)]
    caches = [normal(rng, (*cache_shape, width), "bfloat16") for width in (512, 64)]
    indices = np.zeros((2, slots), np.int32)
    assert not check("sparse_mla", *q, *caches, indices, scale=SCALE).out.any()
