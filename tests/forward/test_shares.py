"""Batches with few tiles, which the Hopper kernel cuts into equal shares with no table."""

import numpy as np
import pytest

import aot_attention
from aot_attention._launch import driver
from checking import FP8, Prepared, check, guarded, ints, offsets

from .operands import Heads, factors, slopes

on_hopper = pytest.mark.parametrize("arch", ["sm_90"], indirect=True)


def check_shares(*operands, function="attention_varlen", **options):
    result = check(function, *operands, **options)
    forward, combine = (kernel.family for kernel in result.kernels)
    assert forward == "forward_hopper" and combine in ("decode_combine", "large_combine")
    return result


@on_hopper
@pytest.mark.parametrize("page_size", [1, 64])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (300, 2)}, {"chunk": 200, "causal": True}], ids=str
)
def test_a_mixed_batch(arch, eager_splits, rng, page_size, options):
    operands, table = Heads(3).paged(rng, [1, 170, 0, 3, 1], [1500, 900, 40, 5, 0], page_size)
    extras = {"sinks": np.array([1, -np.inf, 3], np.float32), "v_scale": factors(rng, 5, 1)}
    check_shares(*operands, page_table=table, **extras, **options)


@on_hopper
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Heads(4, 2, 128, dtype="float16"), {"softcap": 5.0}),
        (Heads(2, dim=72, value_dim=40), {"pack_gqa": False}),
        (Heads(2, dim=128, kv_dtype=FP8), {"k_scale": 0.5}),
    ],
)
def test_other_heads_and_options(arch, eager_splits, rng, shape, options):
    operands, table = shape.paged(rng, [45, 1], [700, 300], 8)
    check_shares(*operands, page_table=table, alibi_slopes=slopes(rng, shape.heads), **options)


@on_hopper
def test_a_fresh_prompt_whose_early_tiles_end_before_their_cuts(arch, eager_splits, rng):
    operands, table = Heads(1).paged(rng, [600], [600], 16)
    check_shares(*operands, page_table=table, causal=True)


@on_hopper
def test_many_requests_with_rows_outside_them(arch, rng):
    queries = (rng.random(120) < 0.2).astype(int) * 2
    keys = rng.choice([0, 5, 600], 120, p=[0.5, 0.45, 0.05])
    (q, k, v, starts, key_starts), table = Heads(2).paged(rng, [*queries, 70], [*keys, 90], 16)
    with driver.override(multiprocessors=9):
        check_shares(q, k, v, starts[:-1] + 3, key_starts[:-1], page_table=table[:-1])


@on_hopper
@pytest.mark.parametrize("queries", [[4] * 14, [43] + [1] * 13], ids=["drafts", "a prompt"])
def test_a_batch_that_looks_like_drafts(arch, eager_splits, rng, queries):
    keys = [900, *rng.integers(4, 200, 13)]
    operands, table = Heads(4).paged(rng, queries, keys, 16)
    result = check_shares(*operands, page_table=table, causal=True)
    assert result.kernels[-1].family == "decode_combine"


@on_hopper
def test_more_requests_take_shares_if_there_are_partitions_for_them(arch, rng):
    operands, table = Heads(2).paged(
        rng, [1] * 200, rng.choice([1, 9, 400], 200, p=[0.5, 0.47, 0.03]), 16
    )
    with driver.override(multiprocessors=50):
        check_shares(*operands, page_table=table)
    with driver.override(multiprocessors=49):
        plan = Prepared("attention_varlen", *operands, page_table=table).plan
    assert plan.kernels[0].startswith("split_table")


@on_hopper
def test_a_cache_with_many_queries(arch, eager_splits, rng):
    options = {"cache_seqlens": ints(1100, 300), "cache_leftpad": ints(5, 290), "causal": True}
    operands = Heads(2).batched(rng, 40, 1100, batch=2)
    check_shares(*operands, function="attention_with_kvcache", **options)


@on_hopper
@pytest.mark.parametrize("kv_dtype", [None, FP8])
def test_drafts_of_many_rows_leave_the_decode_kernel(arch, eager_splits, rng, kv_dtype):
    def first_family(tokens, **options):
        operands = Heads(8, kv_dtype=kv_dtype).batched(rng, tokens, 700, batch=2)
        lengths = {"cache_seqlens": ints(700, 90), "causal": True}
        return check("attention_with_kvcache", *operands, **lengths, **options).kernels[0].family

    assert first_family(4) == "decode"
    assert first_family(5) == "forward_hopper"
    assert first_family(5, num_splits=2) == "decode"
    assert first_family(5, pack_gqa=False) == "decode"


@on_hopper
def test_drafts_keep_the_decode_kernel_in_a_workspace_that_suits_only_it(arch, rng):
    call = ("attention_with_kvcache", *Heads(16).batched(rng, 8, 3000, batch=2))
    with driver.override(multiprocessors=12):
        size = Prepared(*call).plan.workspace_bytes
        for room, family in ((size, "forward_hopper"), (size - 16, "decode")):
            result = check(*call, workspace=guarded((room,), "uint8"))
            assert result.kernels[0].family == family


@on_hopper
def test_one_long_request_among_short_ones_is_shared_evenly(arch, rng):
    q, k, v, *starts = Heads(1).packed(rng, [1] * 4, [20, 128 * 60, 20, 20])
    with driver.override(multiprocessors=6):
        call = Prepared("attention_varlen", np.zeros_like(q), k, v, *starts)
        call.run()
    # Zero queries make a split's LSE the log of its number of keys.
    start = call.plan._steps[0].arguments["partial_lses"].offset
    lses = call.kwargs["workspace"].numpy()[start:].view(np.float32)
    keys = np.rint(np.exp(lses[~np.isnan(lses)]))
    assert keys.sum() == 128 * 60
    assert keys.max() <= 128 * 12


@on_hopper
@pytest.mark.parametrize("requests", [2, 40])
def test_the_tiles_of_a_long_request_are_cut_at_the_same_keys(arch, rng, requests):
    queries, keys = [0] * requests, [0] * requests
    queries[:2], keys[:2] = (1, 256), (700, 128 * 46)
    q, k, v, *starts = Heads(1, dim=128).packed(rng, queries, keys)
    with driver.override(multiprocessors=13, l2_bytes=2**20):
        call = Prepared("attention_varlen", np.zeros_like(q), k, v, *starts)
        call.run()
        check_shares(q, k, v, *starts)
    arguments = call.plan._steps[0].arguments
    start = arguments["partial_lses"].offset
    lses = call.kwargs["workspace"].numpy()[start:].view(np.float32)[: 26 * 128].reshape(26, 128)
    # A slot that holds a whole tile's split has an LSE in its last row.
    sizes = np.rint(np.exp(lses[~np.isnan(lses[:, -1]), -1]))
    assert sizes.sum() == 2 * keys[1]
    assert (np.unique(sizes, return_counts=True)[1] % 2 == 0).all(), sizes


@on_hopper
def test_a_workspace_too_small_for_shares_is_still_enough(arch, eager_splits, rng):
    operands = Heads(4).packed(rng, [9], [1500])
    size = Prepared("attention_varlen", *operands, num_splits=1).plan.workspace_bytes
    check("attention_varlen", *operands, workspace=guarded((size,), "uint8"))


@on_hopper
def test_offsets_that_run_backwards_stay_inside_the_workspace(arch, eager_splits, rng):
    q, k, v, _, _ = Heads().packed(rng, [200], [900])
    call = Prepared("attention_varlen", q, k, v, ints(0, 200, 0, 200), ints(0, 900, 0, 900))
    assert call.plan.kernels[-1].startswith("large_combine")
    call.run()  # The emulator and the guard bytes would catch a stray access.


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 300, 6000], ids=["decode", "shares", "table"])
@pytest.mark.parametrize("cache_dtype", ["bfloat16", FP8])
def test_one_graph_replays_any_mix(torch, tokens, cache_dtype):
    q = torch.randn(tokens, 8, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 4096, 16, 2, 128, device="cuda", dtype=torch.bfloat16)
    k, v = (x.to(getattr(torch, cache_dtype)) for x in (k, v))
    table = torch.randint(4096, (8, 2048), device="cuda", dtype=torch.int32)
    starts, lengths = (torch.zeros(n, device="cuda", dtype=torch.int32) for n in (9, 8))

    def call(**options):
        paging = {"page_table": table, "seqused_k": lengths, "causal": True}
        return aot_attention.attention_varlen(q, k, v, starts, None, **paging, **options)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    for queries, keys in [
        ([1, 1, 1, 1], [32768, 5, 700, 9000]),
        ([tokens, 0, 0, 0], [20000, 0, 0, 0]),
        ([tokens // 4, tokens // 2, 1, 0], [30000, tokens, 1, 4000]),
    ]:
        starts.copy_(torch.tensor(offsets(*queries, 0, 0, 0, 0)))
        lengths.copy_(torch.tensor([*keys, 0, 0, 0, 0]))
        graph.replay()
        assert torch.equal(out, call())
        torch.testing.assert_close(out, call(num_splits=1), rtol=2**-6, atol=2**-9)
