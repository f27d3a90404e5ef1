"""`attention_varlen` over a paged cache. Unused slots hold NaN, and unused entries a huge page."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import aot_attention
from checking import FP8, HUGE_PAGE, check, ints
from device_views import padded, stepped, transposed

from .operands import Heads, factors


@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 256, 8, 48, 128])
@pytest.mark.parametrize("shape", [Heads(2), Heads(6, 2, 128), Heads(1, 1, 200)])
def test_page_sizes(arch, rng, page_size, shape):
    operands, table = shape.paged(rng, [9, 2, 1], [270, 17, 0], page_size)
    check("attention_varlen", *operands, page_table=table, causal=True)


def test_a_table_with_no_spare_entry_and_no_key_offsets(arch, rng):
    (*operands, _), table = Heads().paged(rng, [3], [17], 16, spare_entries=0)
    check("attention_varlen", *operands, None, seqused_k=ints(17), page_table=table)


@pytest.mark.parametrize("page_size", [16, 3, 256])
def test_wrong_lengths_and_page_numbers_are_clamped(arch, rng, page_size):
    q, k, v = Heads().batched(rng, 2, page_size, batch=3)
    table = np.array([[2, 0], [-1, HUGE_PAGE], [3, -(2**31)]], np.int32)
    options = {"seqused_k": ints(2**31 - 1, page_size + 1, 5000), "page_table": table}
    check("attention_varlen", q.reshape(6, 1, 64), k, v, ints(0, 2, 4, 6), None, **options)


@pytest.mark.parametrize("page_size", [16, 1, 3, 64, 128])
@pytest.mark.parametrize("options", [{"window": (60, 0)}, {"chunk": 67}], ids=str)
def test_pages_before_the_window_or_the_chunk_may_be_freed(arch, rng, page_size, options):
    """Either way, the first query's first key is 335."""
    (q, k, v, *starts), table = Heads().paged(rng, [5], [400], page_size)
    freed = (400 - 5 - 60) // page_size
    k[table[0, :freed]] = v[table[0, :freed]] = np.nan
    table[0, : freed // 2] = HUGE_PAGE
    check("attention_varlen", q, k, v, *starts, page_table=table, **options)


@pytest.mark.parametrize("page_size", [5, 64])
@pytest.mark.parametrize("kv_dtype", [FP8, None])
def test_a_strided_cache_with_splits(arch, eager_splits, rng, page_size, kv_dtype):
    shape = Heads(4, 2, kv_dtype=kv_dtype)
    (q, k, v, *starts), table = shape.paged(rng, [6], [150], page_size)
    options = {"page_table": stepped(table), "num_splits": 2, "k_scale": factors(rng, 1, 2)}
    check("attention_varlen", q, transposed(k), padded(v), *starts, **options)


@pytest.mark.parametrize(("pages", "is_near"), [(2**24, 1), (2**24 + 1, 0)])
def test_a_gather_has_short_offsets_only_within_64_gib(testbed, pages, is_near):
    q = np.empty((300, 16, 128), "bfloat16")
    cache = as_strided(q, (pages, 1, 16, 128), (4096, 4096, 256, 2))
    arguments = q, cache, cache, ints(0, 300), ints(0, 900)
    options = {"page_table": np.empty((1, 900), np.int32), "num_splits": 1, "device": "sm_90"}
    plan = aot_attention.explain(aot_attention.attention_varlen, *arguments, **options)
    assert plan._steps[-1].arguments["is_near"] == is_near
