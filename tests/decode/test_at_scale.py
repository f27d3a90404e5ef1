"""Sizes, repetition and concurrency that only a GPU can run, and the example."""

import runpy
from pathlib import Path

import pytest

from aot_attention import append_kv, attention_with_kvcache
from checking import Result, judge

from .batches import FUNCTION

pytestmark = pytest.mark.gpu


@pytest.fixture
def randn(torch):
    return lambda *shape: torch.randn(shape, dtype=torch.float16, device="cuda")


@pytest.fixture
def lengths(torch):
    return lambda end, count: torch.randint(end, (count,), dtype=torch.int32, device="cuda")


def judge_sample(out, lse, *operands, **options):
    """For parts of the tensors that make a call in themselves."""
    out, lse, *operands = (tensor.cpu().numpy() for tensor in (out, lse, *operands))
    options = {name: tensor.cpu().numpy() for name, tensor in options.items()}
    judge(Result(out, lse), FUNCTION, *operands, **options)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 8), (2, 65536)])
def test_more_than_a_grid_axis_holds(arch, torch, randn, lengths, batch, heads):
    q, k, v = randn(batch, 1, heads, 64), randn(batch, 4, heads, 64), randn(batch, 4, heads, 64)
    used = lengths(4, batch) + 1
    out, lse = attention_with_kvcache(q, k, v, cache_seqlens=used, return_lse=True)
    assert torch.equal(out[used == 1, 0], v[used == 1, 0])
    sample = (x[-9:, :, -8:] for x in (q, k, v))
    judge_sample(out[-9:, :, -8:], lse[-9:, -8:], *sample, cache_seqlens=used[-9:])


@pytest.mark.parametrize("page_size", [None, 4, 256])
def test_a_cache_past_2_to_the_31(arch, torch, randn, page_size):
    rows = 2**16 + 2
    cache = torch.empty(rows, 256, 1, 128, dtype=torch.float16, device="cuda")
    q, keys = randn(1, 2, 4, 128), cache[-1:].copy_(randn(1, 256, 1, 128))
    where = {"cache_batch_idx": torch.tensor([rows - 1], dtype=torch.int32, device="cuda")}
    if page_size:
        cache = cache.view(-1, page_size, 1, 128)
        pages = torch.arange(len(cache), dtype=torch.int32, device="cuda")
        where = {"page_table": pages[None, -256 // page_size :]}
    out, lse = attention_with_kvcache(q, cache, cache, **where, return_lse=True)
    judge_sample(out, lse, q, keys, keys)


def test_partial_results_past_2_to_the_32(arch, randn):
    q, k = randn(600, 1, 64, 128), randn(1, 8192, 1, 128)
    caches = [k.expand(600, -1, -1, -1)] * 2
    out, lse = attention_with_kvcache(q, *caches, num_splits=256, return_lse=True)
    judge_sample(out[-1:], lse[-1:], q[-1:], k, k)


@pytest.mark.parametrize("page_size", [1, 16])
def test_repeated_calls_on_two_streams_give_the_same_bits(arch, torch, randn, lengths, page_size):
    q, k, v = randn(23, 2, 8, 128), *(randn(4096 // page_size, page_size, 2, 128) for _ in "kv")
    table = lengths(len(k), 23 * len(k)).view(23, -1)
    calls = [{"cache_seqlens": lengths(end, 23), "page_table": table} for end in (300, 4096)]
    firsts = [attention_with_kvcache(q, k, v, **call, return_lse=True) for call in calls]
    judge_sample(*firsts[1], q, k, v, **calls[1])
    streams, outs = [torch.cuda.Stream() for _ in calls], [[], []]
    torch.cuda.synchronize()
    for _ in range(200):
        for stream, call, own in zip(streams, calls, outs, strict=True):
            with torch.cuda.stream(stream):
                own.append(attention_with_kvcache(q, k, v, **call))
    torch.cuda.synchronize()
    for (first, _), own in zip(firsts, outs, strict=True):
        assert (torch.stack(own) == first).all()


def test_lengths_written_just_before_the_call_are_used(arch, torch, randn, lengths):
    q, k, used = torch.zeros_like(randn(5, 1, 4, 64)), randn(5, 3000, 1, 64), lengths(2000, 5) + 1
    first, lses = used.clone(), []
    for _ in range(100):
        used += 7
        lses.append(attention_with_kvcache(q, k, k, cache_seqlens=used, return_lse=True)[1])
    counted = torch.stack(lses)[:, :, 0, 0].exp().round()
    assert torch.equal(counted, first + 7.0 * torch.arange(1, 101, device="cuda")[:, None])


def test_a_key_appended_just_before_a_call_with_no_lengths_is_used(arch, torch, randn, lengths):
    """Such a call starts to fetch the cache before the append has ended."""
    q, (k, v) = torch.ones_like(randn(2, 1, 4, 64)), (randn(2, 2000, 1, 64) for _ in "kv")
    slots, key, values = lengths(2000, 2), torch.full_like(k[:, :1], 8), randn(100, 2, 1, 1, 64)
    outs = []
    for value in values:
        append_kv(key, value, k, v, cache_seqlens=slots)
        outs.append(attention_with_kvcache(q, k, v))
    assert (torch.stack(outs) == values).all()


def test_the_example(capsys):
    pytest.importorskip("cupy")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/paged_decode.py"), run_name="__main__")
    grown, error = capsys.readouterr().out.splitlines()
    assert grown == "lengths: 940 47 170 88"
    assert float(error.split()[-1]) < 2e-3
