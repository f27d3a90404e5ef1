"""What the random calls do not pin down: caches, equal bits, hidden blocks and refusals."""

import numpy as np
import pytest

from aot_attention import Unsupported, attention, attention_backward, explain
from backward.gradients import Case
from checking import FP8, assert_same_bits, check, ints, judge, normal, run, upload
from forward.operands import Heads
from forward.test_invariance import assert_chunking_changes_no_bit
from model_like import ModelLike

PEAKED = ModelLike(sink=9, spread=4)
SHAPES = {"float32": Heads(3, 1, 64, dtype="float32"), "512": Heads(3, 1, 512)}
both_kinds = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.mark.parametrize("splits", [None, 1, 3])
def test_float32_decodes_from_pages(arch, eager_splits, rng, splits):
    (q, k, v, _, _), table = SHAPES["float32"].paged(rng, [2, 2], [300, 41], 16)
    options = {"page_table": table, "cache_seqlens": ints(300, 41), "cache_leftpad": ints(19, 0)}
    q = q.reshape(2, 2, 3, 64)
    result = check("attention_with_kvcache", q, k, v, causal=True, num_splits=splits, **options)
    assert ("forward_combine" in [kernel.family for kernel in result.kernels]) == (splits != 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_fp8_value_is_widened_exactly(arch, dtype):
    v = np.tile(np.arange(256, dtype=np.uint8), 2).view(FP8).reshape(1, 1, 1, 512)
    out = run("attention", np.zeros(v.shape, dtype), np.zeros_like(v), v).out
    np.testing.assert_array_equal(out.astype(np.float32), v.astype(np.float32))


@both_kinds
@pytest.mark.parametrize("mask", [{"causal": True}, {"causal": True, "window": (37, 0)}], ids=str)
def test_chunks_and_pages_change_no_bit(arch, rng, shape, mask):
    assert_chunking_changes_no_bit(rng, shape, 90, [[1, 45], [33], [64, 89]], mask)


@both_kinds
def test_hidden_blocks_are_not_loaded(arch, rng, shape):
    """They hold NaN, which a weight of 0 would pass on. The keys span two of the walk's windows."""
    q, k, v = shape.batched(rng, 10, 1200)
    blocks = np.isin(np.arange(19), [0, 2, 9, 18])
    ranges = np.where(np.arange(10)[:, None] % 2, ints(3, 150), ints(1160, 2000))
    options = {"block_mask": blocks, "mask_block": 64, "key_ranges": ranges}
    is_hidden = ~np.isin(np.arange(1200) // 64, [0, 2, 18])[:, None, None]
    poisoned = [np.where(is_hidden, x.dtype.type("nan"), x) for x in (k, v)]
    judge(run("attention", q, *poisoned, **options), "attention", q, k, v, **options)


@both_kinds
def test_leftover_shared_memory_changes_no_bit(arch, driver, rng, shape):
    operands = shape._replace(data=PEAKED).batched(rng, 13, 70)
    case, results = Case(*operands, causal=True, deterministic=True), []
    for byte in (0x00, 0xFF):
        with driver.configured(shared_fill=byte):
            results.append(
                [run("attention", *operands, causal=True).out, *case.run().gradients[:3]]
            )
    for first, second in zip(*results, strict=True):
        assert_same_bits(first, second)


def test_float32_queries_take_no_fp8_cache(arch, rng):
    q, k = (upload(normal(rng, (1, 4, 1, 64), dtype)) for dtype in ("float32", FP8))
    with pytest.raises(ValueError, match="k must be float32"):
        explain(attention, q, k, k)


def test_fp8_queries_end_at_256(rng):
    q = upload(normal(rng, (1, 4, 1, 512), FP8))
    with pytest.raises(Unsupported, match=r"head_dim = 512.*The nearest is forward_"):
        explain(attention, q, q, q, device="sm_90")


def test_mlas_keys_of_576_take_every_option_but_have_no_backward(testbed, rng):
    q, k, v = Heads(4, 2, 576, 512).batched(rng, 3, 40, 1)
    with testbed.running_as("sm_90"):
        check("attention_with_kvcache", q, k, v, window=(20, 1), softcap=5.0, chunk=32)
        out, lse = normal(rng, (1, 3, 4, 512), q.dtype), np.zeros((1, 4, 3), np.float32)
        with pytest.raises(Unsupported, match=r"head_dim = 576.*The nearest is backward_"):
            explain(attention_backward, *map(upload, (out, q, k, v, out, lse)))
        with pytest.raises(Unsupported, match="v has a head dim of 576"):
            explain(attention, *map(upload, (q, k, k)))
