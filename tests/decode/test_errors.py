"""Bad input. Each error must name the argument or the way out."""

from types import SimpleNamespace

import numpy as np
import pytest

from aot_attention import InvalidArgument, Unsupported, attention_with_kvcache, explain
from checking import FP8
from device_views import shifted, stepped


def array(*shape, dtype="float16"):
    return SimpleNamespace(shape=shape, dtype=dtype)


def integers(*shape):
    return array(*shape, dtype="int32")


def caches(value):
    return {"k_cache": value, "v_cache": value}


_VALID = {"q": array(2, 1, 4, 64), **caches(array(2, 100, 2, 64))}
_HOST_CACHE = np.zeros((2, 100, 2, 64), np.float16)
_INVALID = [
    ({"q": array(2, 4, 64)}, "q must have shape"),
    ({"k_cache": array(200, 2, 64)}, "k_cache must have shape .batch, capacity"),
    ({"v_cache": array(2, 99, 2, 64)}, "v_cache"),
    ({"v_cache": array(2, 100, 2, 64, dtype=FP8)}, "v_cache must be float16"),
    (caches(array(2, 100, 2, 64, dtype="bfloat16")), "k_cache must be float16"),
    (caches(array(2, 100, 3, 64)), "no multiple of k_cache's 3"),
    (caches(array(2, 100, 2, 128)), "head dim of 64, but k_cache has 128"),
    (caches(array(1, 100, 2, 64)), "batch of 2, but k_cache has 1 rows"),
    ({**caches(array(0, 100, 2, 64)), "cache_batch_idx": integers(2)}, "k_cache has 0 rows"),
    ({"page_table": integers(1, 4)}, "batch of 2, but page_table has 1 rows"),
    ({"page_table": integers(8)}, "page_table must have shape"),
    ({"page_table": array(2, 4, dtype="int64")}, "page_table.*int32"),
    ({"cache_seqlens": integers(3)}, r"cache_seqlens must have shape \(2,\)"),
    ({"cache_seqlens": array(2, dtype="int64")}, "cache_seqlens.*int32"),
    ({"cache_seqlens": 100}, "cache_seqlens"),
    ({"cache_leftpad": integers(2, 1)}, "cache_leftpad"),
    ({"cache_batch_idx": integers(1)}, "cache_batch_idx"),
    ({"num_splits": 0}, "num_splits must be None or at least 1"),
    ({"num_splits": 2.5}, "num_splits must be an integer"),
    ({"window": (-1, 0)}, r"window\[0\]"),
    ({"softcap": 0.0}, "softcap"),
    ({"sinks": array(2, dtype="float32")}, "sinks"),
    ({"k_scale": array(3, dtype="float32")}, "k_scale"),
    ({"out": array(2, 1, 4, 32)}, "out must be float16 with shape"),
]
_UNSUPPORTED = [
    ({"num_splits": 257}, "at most 256"),
    ({"q": array(2, 1, 4, 64, dtype="float64")}, "cast it"),
    ({"q": array(2, 1, 4, 520), **caches(array(2, 100, 2, 520))}, "1 to 512"),
    ({"q": array(2, 1, 4, 60), **caches(array(2, 100, 2, 60))}, "k_cache .* never copied"),
    ({"q": array(2, 1, 4, 72), **caches(array(2, 100, 2, 72, dtype=FP8))}, "multiples of 16 bytes"),
    ({"k_cache": shifted(_HOST_CACHE)}, "k_cache .* never copied"),
    ({"v_cache": stepped(_HOST_CACHE)}, "v_cache .* never copied"),
    ({"page_table": integers(2, 2**24)}, "narrower cache or page_table"),
    ({"q": array(2**16, 1, 4, 64), "page_table": integers(2**16, 2**15)}, "divide it into calls"),
]


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        pytest.param(error, changes, message, id=message)
        for error, cases in ((InvalidArgument, _INVALID), (Unsupported, _UNSUPPORTED))
        for changes, message in cases
    ],
)
def test_bad_input_is_named(device, error, changes, message):
    with pytest.raises(error, match=message):
        explain(attention_with_kvcache, **{**_VALID, **changes}, device=device)
