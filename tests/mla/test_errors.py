"""Bad input. Each error must name the argument or the way out."""

from types import SimpleNamespace

import numpy as np
import pytest

from aot_attention import InvalidArgument, Unsupported, explain, mla_decode, sparse_mla
from checking import upload
from device_views import padded, shifted, stepped

from .operands import Batch


def array(*shape, dtype="float16"):
    return SimpleNamespace(shape=shape, dtype=dtype)


def integers(*shape):
    return array(*shape, dtype="int32")


def floats(*shape):
    return array(*shape, dtype="float32")


def queries(*shape, dtype="float16"):
    return {"q_latent": array(*shape, 512, dtype=dtype), "q_rope": array(*shape, 64, dtype=dtype)}


def caches(*shape):
    return {"latent_cache": array(*shape, 512), "rope_cache": array(*shape, 64)}


GOOD = {**queries(2, 1, 16), **caches(2, 9), "scale": 0.1}
LATENTS, ROPES = np.zeros((2, 9, 512), np.float16), np.zeros((2, 9, 64), np.float16)

INVALID = [
    ({"scale": None}, "scale must be a number"),
    ({"scale": float("inf")}, "scale must be finite"),
    ({"causal": "yes"}, "causal must be True or False"),
    ({"num_splits": 0}, "num_splits must be None or at least 1"),
    ({"q_rope": None}, "q_rope must be an array"),
    ({"q_latent": array(2, 16, 512)}, r"q_latent must have shape \(batch, seqlen_q, heads, 512\)"),
    ({"q_rope": array(2, 1, 8, 64)}, "q_latent .* and q_rope .* may differ only"),
    ({"q_rope": array(2, 1, 16, 64, dtype="bfloat16")}, "q_rope must be float16"),
    ({"latent_cache": array(2, 9, 1, 512)}, r"latent_cache must have shape \(batch, capacity"),
    ({"rope_cache": None}, "rope_cache must be an array"),
    ({"latent_cache": array(2, 9, 256)}, "q_latent is 512 wide, but latent_cache is 256"),
    ({"cu_seqlens_q": integers(3)}, r"q_latent must have shape \(tokens, heads, 512\)"),
    ({**queries(5, 16), "cu_seqlens_q": integers(4)}, "cu_seqlens_q has a batch of 3"),
    ({"sinks": array(8)}, r"sinks must have shape \(16,\)"),
    ({"latent_scale": floats(2, 9, 3)}, r"one element, or the shape \(2, 9, 4\)"),
    ({"latent_scale": array(1)}, "latent_scale must be float32"),
    ({"rope_scale": floats(2)}, "rope_scale must be a number or an array of one element"),
    ({"q_rope": None, "rope_cache": None, "rope_scale": 2.0}, "rope_cache is None"),
    ({"rope_cache": array(2, 8, 64)}, "latent_cache .* and rope_cache .* may differ only"),
    ({"rope_cache": array(2, 9, 64, dtype="float32")}, "rope_cache must be float16"),
    (caches(5, 9), "A paged cache needs page_table"),
    ({"cache_seqlens": integers(3)}, r"cache_seqlens must have shape \(2,\)"),
    ({"cache_seqlens": array(2, dtype="int64")}, "cache_seqlens must be int32"),
    ({"page_table": integers(3, 4)}, r"page_table must have shape \(2, 4\)"),
    ({"page_table": integers(2)}, r"page_table must have shape \(batch, max_pages\)"),
    ({"out": array(2, 1, 16, 576)}, r"out must be float16 with shape \(2, 1, 16, 512\)"),
    ({"lse": array(2, 1, 16, dtype="float32")}, r"lse must have shape \(2, 16, 1\)"),
]
UNSUPPORTED = [
    (queries(2, 1, 16, dtype="float32"), "q_latent is float32: cast it"),
    ({"q_latent": array(2, 1, 16, 576)}, r"q_latent is 576 wide.*x\[..., :512\]"),
    ({"rope_cache": array(2, 9, 32)}, "rope_cache is 32 wide"),
    ({"latent_scale": floats(2, 9, 4)}, "need a float8_e4m3fn latent_cache"),
    ({"latent_cache": shifted(LATENTS)}, "latent_cache .* is never copied"),
    ({"latent_cache": stepped(LATENTS, axis=1, step=-1)}, "latent_cache .* is never copied"),
    ({"rope_cache": padded(ROPES, extra=4)}, "rope_cache .* is never copied"),
    ({"num_splits": 257}, "at most 256"),
    (queries(2, 1024, 128), "Divide the queries"),
    ({**caches(2, 1024), "page_table": integers(2, 2**20)}, "page_table has room for"),
]


@pytest.mark.parametrize("device", ["sm_90", "sm_86"])
@pytest.mark.parametrize(
    ("error", "change", "message"),
    [(InvalidArgument, *case) for case in INVALID] + [(Unsupported, *case) for case in UNSUPPORTED],
)
def test_bad_argument(device, error, change, message):
    with pytest.raises(error, match=message):
        explain(mla_decode, device=device, **GOOD | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (queries(2, 1, 16), r"q_latent must have shape \(tokens, heads, 512\)"),
        ({"indices": integers(2, 1, 8)}, r"indices must have shape \(tokens, slots\)"),
        ({"indices": integers(3, 8)}, r"indices must have shape \(2, 8\)"),
        ({"indices": array(2, 8, dtype="int64")}, "indices must be int32"),
        ({"counts": integers(2, 1)}, r"counts must have shape \(2,\)"),
        ({"lse": floats(2, 16)}, r"lse must have shape \(16, 2\)"),
    ],
)
def test_bad_sparse_argument(change, message):
    given = GOOD | queries(2, 16) | {"indices": integers(2, 8)}
    with pytest.raises(InvalidArgument, match=message):
        explain(sparse_mla, device="sm_90", **given | change)


def test_an_output_that_overlaps_the_queries_is_left_alone(rng):
    call = Batch.random(rng, [5]).prepare(separate=True)
    call.kwargs["out"] = call.args[0]
    with pytest.raises(InvalidArgument, match=r"out.*q_latent"):
        call.run()
    assert call.args[0].is_untouched() and call.kwargs["lse"].is_untouched()


def test_a_workspace_that_is_too_small(rng):
    call = Batch.random(rng, [200]).prepare(num_splits=2, workspace=upload(np.zeros(16, np.uint8)))
    with pytest.raises(InvalidArgument, match="workspace has 16 bytes"):
        call.run()
    assert call.kwargs["out"].is_untouched()
