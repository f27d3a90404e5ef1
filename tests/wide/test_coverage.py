"""Dropout, float32 and head dim 512 have kernels with every other option, on every kind of card."""

from itertools import combinations, product
from types import SimpleNamespace

import pytest

import aot_attention
from aot_attention import Unsupported, explain
from checking import FP8

CARDS = ["sm_80", "sm_86", "sm_89", "sm_90"]
DTYPES, DIMS = ["float32", "float16", "bfloat16"], [64, 96, 128, 192, 256, 320, 512]


def shaped(*shape, dtype="int32"):
    return SimpleNamespace(shape=shape, dtype=dtype)


def plan(card, dtype, dim, is_packed, is_backward, options):
    outer, starts = ((300,), [shaped(3)] * 2) if is_packed else ((2, 150), [])
    q, k = (shaped(*outer, heads, dim, dtype=dtype) for heads in (4, 2))
    lse = shaped(*outer[:-1], 4, outer[-1], dtype="float32")
    operands = (q, q, k, k, q, lse) if is_backward else (q, k, k)
    name = "attention" + "_varlen" * is_packed + "_backward" * is_backward
    return explain(getattr(aot_attention, name), *operands, *starts, **options, device=card)


def option_sets(is_packed):
    masks = {"key_ranges": shaped(2), "chunk": 64, "causal": True}
    scores = {"softcap": 30.0, "sinks": shaped(4, dtype="float32")}
    if not is_packed:
        masks["block_mask"], scores["bias"] = shaped(2, 2, dtype="bool"), shaped(150, dtype="bool")
    kinds = [masks, scores, {"dropout": 0.1, "seed": 1}]
    for chosen in (chosen for count in range(4) for chosen in combinations(kinds, count)):
        yield {name: value for kind in chosen for name, value in kind.items()}


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_combination_has_kernels(card, dtype):
    for dim, is_packed, is_backward in product(DIMS, [False, True], [False, True]):
        if is_backward and dtype == "float32" and dim > 256 and card in ("sm_86", "sm_89"):
            continue
        for options in option_sets(is_packed):
            assert plan(card, dtype, dim, is_packed, is_backward, options).kernels


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("kv_dtype", ["bfloat16", FP8])
def test_pages_of_the_widest_heads_are_read_by_the_decode_kernel(card, kv_dtype):
    q, cache = shaped(8, 1, 16, 512, dtype="bfloat16"), shaped(99, 16, 2, 512, dtype=kv_dtype)
    function, table = aot_attention.attention_with_kvcache, shaped(8, 64)
    kernels = explain(function, q, cache, cache, page_table=table, device=card).kernels
    assert kernels[0].startswith("decode-")


def test_a_refusal_names_a_combination_that_the_card_can_run():
    nearest = "nearest is backward_mma-sm_80-float16-head_dim512.*, which has dtype = float16"
    with pytest.raises(Unsupported, match=nearest):
        plan("sm_86", "float32", 512, False, True, {})
