"""The division of keys among blocks: balance, batch invariance and graph replay."""

import numpy as np
import pytest
from cuda.bindings import driver as cuda

import aot_attention
from aot_attention._launch import driver as _driver
from checking import Prepared, Result, assert_same_bits, check, guarded, ints, judge, run, upload

from .batches import FUNCTION, Batch, families, keys_by_piece


def ok(result):
    assert result[0] == cuda.CUresult.CUDA_SUCCESS, result
    return result[-1]


@pytest.mark.parametrize("multiprocessors", [1, 2, 7, 132])
@pytest.mark.parametrize("num_splits", [None, 3])
def test_many_requests_of_any_length(arch, rng, multiprocessors, num_splits):
    lengths = rng.choice([0, 1, 30, 64, 65, 129, 700], 150, p=[0.2] * 4 + [0.1, 0.07, 0.03])
    with _driver.override(multiprocessors=multiprocessors):
        Batch(tuple(lengths), heads=1, dim=8, page_size=64).check(rng, num_splits=num_splits)


@pytest.mark.parametrize("num_splits", [None, 2, 10, 40, 256])
def test_one_request_in_many_pieces(arch, rng, num_splits):
    Batch((12000, 40), heads=2, dim=8).check(rng, num_splits=num_splits)


def test_one_long_request_among_short_ones_is_shared_evenly(arch, rng):
    (q, k, v), where = Batch((20, 16000, 20, 20), heads=1, dim=8).draw(rng)
    with _driver.override(multiprocessors=8):
        call = Prepared(FUNCTION, np.zeros_like(q), k, v, **where)
        call.run()
    keys = keys_by_piece(call)
    assert keys.sum() == 16000
    assert keys.max() <= 1.1 * 16000 / 8


def test_a_call_without_lengths_is_cut_as_one_with_them(arch, rng):
    (q, k, v), _ = Batch((1024,) * 3, heads=1, dim=8, spare=0).draw(rng)
    pieces = []
    with _driver.override(multiprocessors=13):
        check(FUNCTION, q, k, v)
        for lengths in (None, np.full(3, 1024, "int32")):
            call = Prepared(FUNCTION, np.zeros_like(q), k, v, cache_seqlens=lengths)
            call.run()
            pieces.append(keys_by_piece(call).tolist())
    assert pieces[0] == pieces[1]
    assert sum(pieces[0]) == 3 * 1024


def test_the_workspace_does_not_grow_with_the_batch_or_the_cache(arch):
    def workspace(batch, capacity):
        q = np.broadcast_to(np.zeros(128, "float16"), (batch, 1, 32, 128))
        k = np.broadcast_to(q[0, 0, 0], (batch, capacity, 8, 128))
        lengths = np.zeros(batch, np.int32)
        function = aot_attention.attention_with_kvcache
        return aot_attention.explain(function, q, k, k, cache_seqlens=lengths, device=arch)

    assert workspace(4096, 2**17).workspace_bytes == workspace(64, 4096).workspace_bytes < 2**21


def test_whole_requests_need_no_combine(arch, rng):
    assert families(Batch((900, 40)).check(rng, num_splits=1)) == ["decode"]
    (q, k, v), _ = Batch((60,) * 4, spare=0).draw(rng)
    with _driver.override(multiprocessors=2):
        assert families(check(FUNCTION, q, k, v)) == ["decode"]


@pytest.mark.parametrize("num_splits", [1, 4, 30])
@pytest.mark.parametrize("tokens", [1, 6])
def test_fixed_splits_give_a_request_the_same_bits_in_any_batch(arch, rng, num_splits, tokens):
    (q, k, v), where = Batch((70, 2000, 1300, 5), tokens=tokens, dtype="float16").draw(rng)
    options = {"num_splits": num_splits, "causal": True}
    with _driver.override(multiprocessors=2):
        together = check(FUNCTION, q, k, v, **where, **options)
    for request, length in enumerate(where["cache_seqlens"]):
        own = slice(request, request + 1)
        alone = run(FUNCTION, q[own], k[own, :length], v[own, :length], **options)
        assert_same_bits(alone.out, together.out[own])
        assert_same_bits(alone.lse, together.lse[own])


@pytest.mark.parametrize("num_splits", [None, 4])
def test_a_graph_replays_at_other_lengths(arch, rng, num_splits):
    operands, where = Batch((1500,) * 3, page_size=16, spare=0).draw(rng)
    lengths, shape = upload(ints(1, 1, 1)), operands[0].shape
    out, lse = upload(guarded(shape, "bfloat16")), upload(guarded((3, 4, 1), "float32"))
    given = {**where, "cache_seqlens": lengths, "num_splits": num_splits}
    call = Prepared(FUNCTION, *operands, **given, out=out, lse=lse)
    with _driver.context(0):
        stream = ok(cuda.cuStreamCreate(1))
        ok(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode(0)))
        call.function(*call.args, **call.kwargs, stream=stream)
        graph = ok(cuda.cuStreamEndCapture(stream))
        runnable = ok(cuda.cuGraphInstantiate(graph, 0))
        for now in (ints(1500, 3, 700), ints(0, 0, 0), ints(64, 1499, 1), ints(5, 6, 7)):
            ok(cuda.cuMemcpyHtoD(lengths._address, now, now.nbytes))
            ok(cuda.cuCtxSynchronize())
            ok(cuda.cuGraphLaunch(runnable, stream))
            ok(cuda.cuStreamSynchronize(stream))
            result = Result(out.numpy(), lse.numpy())
            judge(result, FUNCTION, *operands, **{**where, "cache_seqlens": now})
        ok(cuda.cuGraphExecDestroy(runnable))
        ok(cuda.cuGraphDestroy(graph))
        ok(cuda.cuStreamDestroy(stream))
