"""Split-KV by the forward kernels' split table, which the GPU fills from the real lengths."""

import numpy as np
import pytest

from aot_attention._launch import driver
from aot_attention._planning import serving
from aot_attention._planning.forward import splits as planner
from checking import FP8, Prepared, assert_same_bits, check, guarded, ints, judge, offsets, run

from .operands import Heads, factors, slopes


@pytest.fixture(autouse=True)
def _only_the_table(monkeypatch):
    """Batches this small would go to the decode kernel, or be cut into shares."""
    monkeypatch.setattr(serving, "_plan_short_requests", lambda *_: 0)
    monkeypatch.setattr(planner, "_find_shares", lambda *_: None)


def run_and_count(name, *args, **kwargs):
    """The result, and the splits of each sequence that has any, read back from the split table."""
    call = Prepared(name, *args, **kwargs)
    result, last = call.run(), call.plan._steps[-1]
    if last.kernel.family != "forward_combine":
        return result, {}
    start, records = last.arguments["split_table"].offset, last.arguments["records"]
    table = call.kwargs["workspace"].numpy()[start:][32 : 32 * (1 + records)]
    rows = table.view(np.int32).reshape(records, 8)
    return result, {int(row[4]): int(row[1]) for row in rows if row[1] > 1}


def check_and_count(name, *args, **kwargs):
    result, splits = run_and_count(name, *args, **kwargs)
    judge(result, name, *args, **kwargs)
    return splits


def plan_splits(queries, keys, heads=4, kv_heads=1, **options):
    """The splits on 132 multiprocessors."""
    q = np.zeros((sum(queries), heads, 64), "bfloat16")
    cache = np.zeros((1, 1024, kv_heads, 64), "bfloat16")
    table = np.zeros((len(keys), max(keys) // 1024 + 1), np.int32)
    lengths = {"seqused_k": ints(*keys), "page_table": table, "causal": True}
    arrays = q, cache, cache, offsets(*queries), None
    with driver.override(multiprocessors=132):
        return run_and_count("attention_varlen", *arrays, **lengths, **options)[1]


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (700, 2)}, {"chunk": 900}], ids=str
)
def test_a_mixed_batch(arch, eager_splits, rng, page_size, options):
    operands, table = Heads(3).paged(rng, [1, 70, 0, 3, 1], [1500, 900, 40, 5, 0], page_size)
    extras = {"sinks": np.array([1, -np.inf, 3], np.float32), "v_scale": factors(rng, 5, 1)}
    splits = check_and_count("attention_varlen", *operands, page_table=table, **extras, **options)
    assert splits.keys() == {0, 1}


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (Heads(4, 2, 128, dtype="float16"), {"softcap": 5.0}),
        (Heads(2, dim=72, value_dim=40), {"pack_gqa": False}),
        (Heads(2, dim=256), {}),
        (Heads(2, dim=128, kv_dtype=FP8), {"k_scale": 0.5}),
    ],
)
def test_other_heads_and_options(arch, eager_splits, rng, shape, options):
    operands, table = shape.paged(rng, [5, 1], [700, 300], 8)
    options = {**options, "page_table": table, "alibi_slopes": slopes(rng, shape.heads)}
    assert check_and_count("attention_varlen", *operands, **options)


def test_more_splits_than_a_round_of_the_combine_takes(arch, eager_splits, rng):
    operands = Heads().packed(rng, [1], [128 * 160])
    with driver.override(multiprocessors=160):
        splits = check_and_count("attention_varlen", *operands, num_splits=256)
    assert splits[0] > 9 * 16


def test_a_long_sequence_in_the_second_run_of_the_table(arch, eager_splits, rng):
    queries, keys = [0] * 530 + [2, 1, 1], [0] * 530 + [1200, 3, 700]
    assert 530 in check_and_count("attention_varlen", *Heads().packed(rng, queries, keys))


def test_a_cache_with_many_queries(arch, eager_splits, rng):
    options = {"cache_seqlens": ints(1100, 300), "cache_leftpad": ints(5, 290), "causal": True}
    operands = Heads(2).batched(rng, 40, 1100, batch=2)
    assert check_and_count("attention_with_kvcache", *operands, **options).keys() == {0}


def test_dense_attention_with_few_queries_has_the_same_bits_in_any_batch(arch, rng):
    q, k, v = Heads().batched(rng, 3, 2100, batch=3)
    bias = rng.random((3, 2100)) < 0.5
    assert check_and_count("attention", q, k, v, bias=bias) == {0: 2, 1: 2, 2: 2}
    among, alone = run("attention", q, k, v), run("attention", q[2:], k[2:], v[2:])
    assert_same_bits(among.out[2:], alone.out)


def test_the_splits_follow_the_batch(arch):
    assert plan_splits([1], [20000])[0] > 30
    assert plan_splits([1] * 9, [300] * 8 + [20000]).keys() >= {8}
    assert plan_splits([128], [128]) == {}


def test_a_fixed_number_is_only_a_bound(arch):
    assert plan_splits([1, 1, 1], [5000, 900, 2100], num_splits=3) == {0: 3, 2: 2}


@pytest.mark.parametrize("num_splits", [None, 4])
@pytest.mark.parametrize("share", [0.0, 0.6])
def test_a_smaller_workspace_gives_fewer_splits(arch, eager_splits, rng, num_splits, share):
    operands = Heads(4).packed(rng, [9], [1500])
    full, least = (Prepared("attention_varlen", *operands, num_splits=n) for n in (num_splits, 1))
    size = max(int(share * full.plan.workspace_bytes), least.plan.workspace_bytes)
    options = {"num_splits": num_splits, "workspace": guarded((size,), "uint8")}
    assert bool(check_and_count("attention_varlen", *operands, **options)) == bool(share)


def test_a_dense_call_needs_no_workspace(arch, rng):
    check("attention", *Heads().batched(rng, 3, 2100), workspace=guarded((16,), "uint8"))


def test_offsets_that_run_backwards_stay_inside_the_workspace(arch, eager_splits, rng):
    q, k, v, _, _ = Heads().packed(rng, [20], [900])
    starts = ints(0, 20, 0, 20, 0, 20), ints(0, 900, 0, 900, 0, 900)
    for num_splits in (None, 4):
        call = Prepared("attention_varlen", q, k, v, *starts, num_splits=num_splits)
        assert call.plan.kernels[-1].startswith("forward_combine")
        call.run()  # The emulator and the guard bytes would catch a stray access.
