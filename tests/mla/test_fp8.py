"""FP8 caches and their scales."""

import numpy as np
import pytest

from checking import FP8, assert_same_bits, check, run

from .operands import Batch, deepseek_rows

pytestmark = pytest.mark.usefixtures("small_gpu")


# In bfloat16 on Hopper, fewer rows take a kernel that widens FP8 in registers.
MANY_HEADS = 33


def fp8_call(rng, latent=True, rope=True, *, lengths=(330, 5), heads=5, page_size=16, **batch):
    arrays, options = Batch.random(rng, lengths, heads, **batch).call(page_size=page_size)
    for index, is_fp8 in ((2, latent), (3, rope)):
        if is_fp8 and arrays[index] is not None:
            arrays[index] = arrays[index].astype(FP8)
    return arrays, options


@pytest.mark.parametrize(
    ("dtype", "latent", "rope"),
    [("float16", True, True), ("float16", True, False), ("bfloat16", False, True)],
)
def test_fp8_has_the_bits_of_its_values_in_sixteen(rng, dtype, latent, rope):
    arrays, options = fp8_call(rng, latent, rope, dtype=dtype, heads=MANY_HEADS)
    wide = run("mla_decode", *(array.astype(dtype) for array in arrays), **options)
    assert_same_bits(check("mla_decode", *arrays, **options).out, wide.out)


@pytest.mark.parametrize(
    ("latent_scale", "rope_scale"),
    [(0.37, 0.37), (0.37, None), (-1.3, 0.2), (0.5, -2.0), (0.0, 1.1), (0.7, 0.0), (0.0, 0.0)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_one_scale_for_each_cache(rng, dtype, latent_scale, rope_scale):
    arrays, options = fp8_call(rng, lengths=(130, 5), page_size=None, dtype=dtype)
    check("mla_decode", *arrays, latent_scale=latent_scale, rope_scale=rope_scale, **options)


def test_scales_in_arrays_with_sinks_and_a_cache_of_sixteen_bits(rng):
    arrays, options = fp8_call(rng, False, False)
    scales = {"latent_scale": np.float32([0.6]), "rope_scale": np.array(1.7, np.float32)}
    check("mla_decode", *arrays, **scales, sinks=np.arange(5, dtype=np.float32), **options)


@pytest.mark.parametrize("widths", [(512, 0), (256, 64)])
def test_other_widths(rng, widths):
    arrays, options = fp8_call(rng, widths=widths, lengths=(500, 5))
    check("mla_decode", *arrays, latent_scale=0.8, num_splits=1, **options)


@pytest.mark.parametrize("heads", [5, 66])
def test_deepseek_rows(rng, heads):
    """Scales that are powers of two lose nothing. Unused rows' scales are NaN."""
    (*q, latent, rope), options = fp8_call(rng, rope=False, heads=heads, lengths=(200, 5))
    scales = np.exp2(rng.integers(-3, 2, (*latent.shape[:2], 4)))
    scales[np.isnan(rope[..., 0])] = np.nan
    latent, scales, rope = deepseek_rows(latent, scales, rope)
    check("mla_decode", *q, latent, rope, latent_scale=scales, **options)


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1e-9), ("bfloat16", 1e6), ("float16", 1)])
def test_a_scaled_value_is_rounded_once_to_the_queries_dtype(rng, dtype, size):
    (*q, latent, rope), options = fp8_call(
        rng, rope=False, dtype=dtype, lengths=(70,), heads=MANY_HEADS
    )
    scales = (rng.uniform(-2, 2, (*latent.shape[:2], 4)) * size).astype(np.float32)
    rounded = (latent.astype(np.float32) * scales.repeat(128, axis=-1)).astype(dtype)
    q[0] = (q[0].astype(np.float32) / size).astype(dtype)
    result = run("mla_decode", *q, latent, rope, latent_scale=scales, **options)
    assert_same_bits(result.out, check("mla_decode", *q, rounded, rope, **options).out)


@pytest.mark.parametrize(("heads", "rope"), [(MANY_HEADS, True), (66, False)])
def test_queries_far_outside_the_range_of_float16(rng, heads, rope):
    """Each row has its own range, so one that is huge or not finite harms no other."""
    arrays, options = fp8_call(rng, rope=rope, heads=heads, lengths=(130, 5))
    arrays[0][:] = arrays[0].astype(np.float32) * 2.0**60
    options["latent_scale"] = 2.0**-60
    plain = check("mla_decode", *arrays, **options)
    arrays[0][0, 0, 0], arrays[0][0, 0, 1] = 1e37, np.inf
    assert_same_bits(run("mla_decode", *arrays, **options).out[:, :, 2:], plain.out[:, :, 2:])


@pytest.mark.parametrize("size", [2.0**-70, 1, 2.0**70])
def test_few_rows_with_any_scales(rng, size):
    """The queries are far outside float16's range, and scales of four bits need no rounding."""
    (*q, latent, rope), options = fp8_call(rng, rope=False, heads=7, tokens=2, lengths=(170, 40))
    scales = (rng.integers(-15, 16, (*latent.shape[:2], 4)) / 8 * size).astype(np.float32)
    q[0] = (q[0].astype(np.float32) / size).astype(q[0].dtype)
    check("mla_decode", *q, latent, rope, latent_scale=scales, causal=True, **options)


@pytest.mark.parametrize("splits", [1, 3])
def test_few_rows_have_the_same_bits_in_any_batch(rng, splits):
    batch = Batch.random(rng, [90, 300, 1], heads=4, tokens=2)
    batch = batch._replace(keys=[keys.astype(FP8) for keys in batch.keys])
    alone = Batch(batch.q[1:2], batch.keys[1:2]).check(num_splits=splits)
    together = batch.prepare(num_splits=splits, page_size=2).run()
    assert_same_bits(together.out[1:2], alone.out)


@pytest.mark.parametrize("heads", [5, MANY_HEADS])
def test_every_code_is_read_exactly(rng, heads):
    """With one key the output is its latent, and a NaN in it is not lost."""
    arrays, options = fp8_call(rng, lengths=(1, 1), page_size=None, heads=heads)
    codes = np.arange(512).astype(np.uint8)
    arrays[2][0, 0] = np.where(codes & 127 == 127, 0, codes).astype(np.uint8).view(FP8)
    arrays[2][1, 0, 77] = np.nan
    out = run("mla_decode", *arrays, **options | {"scale": 0.0}).out.astype(np.float32)
    np.testing.assert_array_equal(out[0, 0, 0], arrays[2][0, 0].astype(np.float32))
    assert np.isnan(out[1]).all()
