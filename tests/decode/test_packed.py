"""Packed queries against pages: the decode kernel alone, and beside the forward kernel."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import FP8, Prepared, check, guarded, ints, offsets
from forward.operands import Heads, factors, slopes

from .batches import families

ALONE = ["decode", "decode_combine"]


def check_batch(rng, heads, queries, keys, page_size=16, **options):
    operands, table = heads.paged(rng, queries, keys, page_size)
    return check("attention_varlen", *operands, page_table=table, **{"causal": True, **options})


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("multiprocessors", [1, 5, 132])
def test_a_few_decodes_need_no_other_kernel(arch, rng, page_size, multiprocessors):
    options = {"sinks": np.array([1, -np.inf, 3], np.float32), "v_scale": factors(rng, 4, 1)}
    with _driver.override(multiprocessors=multiprocessors):
        result = check_batch(rng, Heads(3), [1, 2, 1, 1], [900, 70, 0, 300], page_size, **options)
    assert families(result) == ALONE[: 1 + (multiprocessors > 1)]


@pytest.mark.parametrize("options", [{}, {"window": (100, 1)}, {"chunk": 50}], ids=str)
def test_one_request_may_hold_all_the_tokens(arch, rng, options):
    """As in a graph that was captured for decodes: the host cannot tell the two apart."""
    queries, keys = [0] * 5 + [15] + [0] * 10, [0] * 5 + [700] + [9] * 10
    result = check_batch(rng, Heads(4), queries, keys, alibi_slopes=slopes(rng, 4), **options)
    assert families(result) == ALONE


def test_rows_outside_every_request_are_zeros(arch, rng):
    (q, k, v, _, key_starts), table = Heads(4).paged(rng, [2, 1, 2, 1], [200, 9, 500, 30], 16)
    result = check("attention_varlen", q, k, v, ints(2, 3, 3, 4, 5), key_starts, page_table=table)
    assert families(result) == ALONE
    assert not result.out[[0, 1, 5]].astype(np.float32).any()


@pytest.mark.parametrize("queries", [[1] * 37 + [70, 0, 3, 5], [8] * 9], ids=["mixed", "drafts"])
def test_an_fp8_cache_is_parted_between_the_kernels(arch, eager_splits, rng, queries):
    keys = rng.integers(0, 200, len(queries)) + queries
    keys[[1, -4]] = 900
    result = check_batch(rng, Heads(4, kv_dtype=FP8), queries, keys, k_scale=0.5)
    assert families(result)[:2] == ALONE
    assert any(family.startswith("forward_") for family in families(result))


def test_many_requests_of_which_most_are_empty(arch, rng):
    queries = (rng.random(1100) < 0.02).astype(int)
    with _driver.override(multiprocessors=7):
        check_batch(
            rng, Heads(1, dim=16, kv_dtype=FP8), queries, rng.integers(0, 90, 1100) * queries
        )


def test_a_workspace_for_the_forward_kernel_alone_is_enough(arch, rng):
    operands, table = Heads(4).paged(rng, [1, 1], [900, 40], 16)
    size = Prepared("attention_varlen", *operands, page_table=table, num_splits=1).plan
    workspace = guarded((size.workspace_bytes,), "uint8")
    result = check("attention_varlen", *operands, page_table=table, workspace=workspace)
    assert "decode" not in families(result)


def test_wrong_offsets_stay_inside_the_arrays(arch, rng):
    (q, k, v, _, _), table = Heads(4).paged(rng, [1] * 6, [300] * 6, 16)
    lengths = {"seqused_k": ints(2**31 - 1, -5, 300, 10**6, 7, 0), "page_table": table}
    for starts in (
        ints(0, 6, 0, 6, 0, 6, 0),
        ints(-9, 2**31 - 1, 3, -1, 4, 99, 2),
        offsets(*[0] * 6),
    ):
        call = Prepared("attention_varlen", q, k, v, starts, None, **lengths)
        assert call.plan.kernels[0].startswith("decode")
        call.run()  # The emulator and the guard bytes would catch a stray access.
