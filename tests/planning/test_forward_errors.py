"""Bad input to the forward planners. Each error must name the argument or the way out."""

from types import SimpleNamespace

import numpy as np
import pytest

from aot_attention import InvalidArgument, Unsupported, attention, attention_varlen, explain
from device_views import shifted, stepped

FP8 = "float8_e4m3fn"


def array(*shape, dtype="float16"):
    return SimpleNamespace(shape=shape, dtype=dtype)


def floats(*shape):
    return array(*shape, dtype="float32")


def integers(*shape):
    return array(*shape, dtype="int32")


def mid_element(*shape):
    return np.zeros(2 * np.prod(shape) + 1, np.uint8)[1:].view(np.float16).reshape(shape)


def all_three(value):
    return dict.fromkeys("qkv", value)


def both(value):
    return dict.fromkeys("kv", value)


BATCHED = {"q": array(2, 5, 4, 64), **both(array(2, 7, 2, 64))}
PACKED = {
    "q": array(5, 4, 64),
    **both(array(7, 2, 64)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), integers(3)),
}
PAGED = {**PACKED, **both(array(9, 16, 2, 64)), "page_table": integers(2, 3)}
CACHE = np.zeros((9, 16, 2, 64), np.float16)

INVALID_OPTIONS = [
    ({"chunk": 0}, "chunk must be None or at least 1"),
    ({"chunk": 2.5}, "chunk must be an integer"),
    ({"key_ranges": integers(5, 1)}, "last axis must be 2 long"),
    ({"key_ranges": integers(4, 2)}, "key_ranges has shape .* does not broadcast"),
    ({"key_ranges": array(5, 2, dtype="int64")}, "key_ranges must be int32"),
    *(({"dropout": p}, "dropout must be a number from 0") for p in (-0.1, 1, np.nan, None, "0")),
    ({"dropout": 0.1}, "needs a seed"),
    ({"dropout": 0.1, "seed": -1}, "seed must fit in uint64"),
    ({"dropout": 0.1, "seed": 0.5}, "seed must be an integer"),
    ({"dropout": 0.1, "seed": integers(1)}, r"seed must have shape \(2,\)"),
    ({"dropout": 0.1, "seed": array(2, dtype="int64")}, "seed must be uint32 or int32"),
    ({"causal": "yes"}, "causal must be True or False"),
    ({"causal": None}, "causal must be True or False"),
    ({"align": "top-left"}, "align must be 'bottom_right' or 'top_left'"),
    ({"window": 128}, "window must be a pair"),
    ({"window": (1, 2, 3)}, "window must be a pair"),
    ({"window": (-1, -1)}, r"window\[0\] must be None or at least 0"),
    ({"window": (4, 0.5)}, r"window\[1\] must be an integer"),
    ({"window": (4, -2), "causal": True}, r"window\[1\] must be None or at least 0"),
    ({"pack_gqa": 2}, "pack_gqa must be True or False"),
    ({"return_lse": "no"}, "return_lse must be True or False"),
    ({"scale": float("nan")}, "scale must be finite"),
    ({"scale": "0.1"}, "scale must be a real number"),
    ({"softcap": 0.0}, "softcap must be None or above zero"),
    ({"softcap": -30.0}, "softcap must be None or above zero"),
    ({"alibi_slopes": floats(2)}, r"alibi_slopes has shape \(2,\).* \(2, 4\)"),
    ({"alibi_slopes": array(4, dtype="float64")}, "alibi_slopes must be float32"),
    ({"sinks": floats(2, 4)}, r"sinks must have shape \(4,\)"),
    ({"sinks": array(4, dtype="int32")}, "sinks must be float32"),
    ({"q_scale": floats(2, 4)}, r"q_scale has shape \(2, 4\).* \(2, 2\)"),
    ({"k_scale": floats(1, 2, 2)}, "k_scale has shape"),
    ({"v_scale": array(2, 2)}, "v_scale must be float32"),
    ({"seqused_k": integers(3)}, r"seqused_k must have shape \(2,\)"),
    ({"seqused_k": array(2, dtype="int64")}, "seqused_k must be int32"),
    ({"out": array(5, 4, 32)}, "out must be float16 with shape"),
    ({"lse": floats(5, 4)}, "lse must have shape"),
]
INVALID_BATCHED = [
    ({"k": None}, "k must be an array"),
    ({"q": array(5, 4, 64)}, r"q must have shape \(batch, seqlen, heads, dim\)"),
    ({"q": array(3, 5, 4, 64)}, "q has a batch of 3"),
    ({"q": array(2, 4, 5, 64)}, "5 heads are no multiple.*transpose"),
    (both(array(2, 7, 0, 64)), "no multiple"),
    ({"q": array(2, 5, 4, 128)}, "q has a head dim of 128, but k has 64"),
    ({"v": array(2, 8, 2, 64)}, "k .* and v .* may differ only in their last axis"),
    ({"k": array(2, 7, 2, 64, dtype="bfloat16")}, "k must be float16 or float8_e4m3fn"),
    ({"v": array(2, 7, 2, 64, dtype=FP8)}, "v must be float16"),
    ({"q": array(2, 5, 4, 64, dtype=FP8)}, "k must be float8_e4m3fn"),
    ({"q": mid_element(2, 5, 4, 64)}, "q starts in the middle"),
    ({"out": mid_element(2, 5, 4, 64)}, "out starts in the middle"),
    ({"out": floats(2, 5, 4, 64)}, "out must be float16"),
    ({"lse": array(2, 4, 5)}, "lse must be float32"),
    ({"bias": array(7, 5)}, r"bias has shape \(7, 5\).* \(2, 4, 5, 7\)"),
    ({"bias": array(2, 2, 5, 7)}, "bias has shape"),
    ({"bias": array(1, 2, 4, 5, 7)}, "bias has shape"),
    ({"bias": array(5, 7, dtype="bfloat16")}, "bias must be float16 or float32 or bool"),
    ({"seqused_q": integers(2, 1)}, "seqused_q must have shape"),
]
INVALID_PACKED = [
    ({"q": array(1, 5, 4, 64)}, r"q must have shape \(tokens, heads, dim\)"),
    ({"cu_seqlens_q": None}, "cu_seqlens_q must be an array"),
    ({"cu_seqlens_q": integers(0)}, "cu_seqlens_q is empty"),
    ({"cu_seqlens_q": array(3, dtype="int64")}, "cu_seqlens_q must be int32"),
    ({"cu_seqlens_k": integers(2)}, r"cu_seqlens_k must have shape \(3,\)"),
    ({"cu_seqlens_k": None, "seqused_k": integers(2)}, "cu_seqlens_k may be None only"),
    ({"max_seqlen_q": -1}, "max_seqlen_q must be None or at least 0"),
    ({"max_seqlen_k": 7.0}, "max_seqlen_k must be an integer"),
    ({"num_splits": 0}, "num_splits must be None or at least 1"),
    ({"page_table": integers(2, 3)}, r"k must have shape \(pages, page_size, kv_heads, dim\)"),
    ({**PAGED, "cu_seqlens_k": None}, "cu_seqlens_k may be None only"),
    ({**PAGED, "page_table": integers(3, 3)}, r"page_table must have shape \(2, 3\)"),
    ({**PAGED, "page_table": integers(6)}, "page_table must have shape"),
    ({**PAGED, "page_table": array(2, 3, dtype="int64")}, "page_table must be int32"),
]
UNSUPPORTED = [
    (attention, all_three(array(1, 5, 4, 64, dtype="float64")), "q is float64: cast it"),
    (attention, all_three(array(1, 5, 4, 64, dtype="float8_e5m2")), "float8_e4m3fn"),
    (attention, all_three(array(1, 5, 4, 520)), "head dim of 520; 1 to 512"),
    (attention, all_three(array(1, 5, 4, 0)), "head dim of 0; 1 to 512"),
    (attention, {**BATCHED, "v": array(2, 7, 2, 576)}, "v has a head dim of 576"),
    (attention, all_three(array(1, 2**30, 1, 64)), r"under 2\^30"),
    (attention_varlen, {**PACKED, "num_splits": 257}, "num_splits is 257; at most 256"),
    (attention_varlen, {**PAGED, "k": shifted(CACHE)}, "k .* is a cache, which is never copied"),
    (attention_varlen, {**PAGED, "v": stepped(CACHE)}, "v .* is a cache, which is never copied"),
    (attention_varlen, {**PAGED, "v": array(9, 16, 2, 12)}, "v .* is a cache"),
]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [(attention, BATCHED | wrong, text) for wrong, text in INVALID_OPTIONS + INVALID_BATCHED]
    + [
        (attention_varlen, PACKED | wrong, text) for wrong, text in INVALID_OPTIONS + INVALID_PACKED
    ],
)
def test_invalid_arguments(function, arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        explain(function, device="sm_90", **arguments)


@pytest.mark.parametrize(("function", "arguments", "message"), UNSUPPORTED)
def test_unsupported_calls(function, arguments, message):
    with pytest.raises(Unsupported, match=message):
        explain(function, device="sm_90", **arguments)


@pytest.mark.parametrize(("wrong", "message"), INVALID_OPTIONS)
def test_an_empty_call_is_checked_like_any_other(wrong, message):
    with pytest.raises(InvalidArgument, match=message):
        explain(attention, device="sm_90", **BATCHED | {"q": array(2, 0, 4, 64)} | wrong)


@pytest.mark.parametrize("name", ["causal", "align", "window", "pack_gqa", "return_lse"])
def test_an_array_in_place_of_an_option_is_named(name):
    with pytest.raises(InvalidArgument, match=name):
        explain(attention, device="sm_90", **BATCHED, **{name: np.ones((5, 7), bool)})


@pytest.mark.parametrize("card", ["sm_90", "sm_80"])
def test_a_call_with_more_tiles_than_32_bits_count_is_refused(card):
    with pytest.raises(Unsupported, match="divide"):
        explain(attention, device=card, **all_three(array(2**20, 2**10, 2**12, 64)))
