"""Sizes, repetition and concurrency that only a GPU can run. Results are judged on samples."""

import pytest

import aot_attention
from checking import Result, ints, judge

from .operands import SCALE, WIDTH, halves

pytestmark = pytest.mark.gpu


@pytest.fixture
def randn(torch):
    return lambda *shape: torch.randn((*shape, WIDTH), dtype=torch.bfloat16, device="cuda")


@pytest.fixture
def vector(torch):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device="cuda")


def decode(q, cache, **options):
    return aot_attention.mla_decode(
        *halves(q), *halves(cache), scale=SCALE, return_lse=True, **options
    )


def host(tensor):
    return tensor.float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def judge_sample(out, lse, q, cache, **options):
    arrays = *halves(host(q)), *halves(host(cache))
    judge(Result(host(out), host(lse)), "mla_decode", *arrays, scale=SCALE, **options)


def test_a_huge_batch_with_arrays_past_2_to_the_31(arch, torch, randn):
    q, cache = randn(2**16 + 3, 1, 64), randn(2**16 + 3, 4)
    lengths = torch.full((len(q),), 3, dtype=torch.int32, device="cuda")
    out, lse = decode(q, cache, cache_seqlens=lengths)
    judge_sample(out[-4:], lse[-4:], q[-4:], cache[-4:, :3])


@pytest.mark.parametrize("page_size", [None, 1, 64])
def test_a_cache_past_2_to_the_31(arch, torch, randn, page_size):
    cache = torch.empty(2**13 + 1, 512, WIDTH, dtype=torch.bfloat16, device="cuda")
    q, keys = randn(2, 1, 128), cache[:: 2**13].copy_(randn(2, 512))
    if page_size:
        pages = cache.view(-1, page_size, WIDTH)
        table = torch.arange(len(pages), dtype=torch.int32, device="cuda").view(len(cache), -1)
        out, lse = decode(q, pages, page_table=table[:: 2**13])
    else:
        out, lse = decode(q, keys)
    judge_sample(out, lse, q, keys)


def test_a_workspace_past_2_to_the_32(arch, randn):
    q, cache = randn(1030, 4, 128), randn(1030, 256)
    out, lse = decode(q, cache, num_splits=4)  # 4 MiB a request
    judge_sample(out[-1:], lse[-1:], q[-1:], cache[-1:])


@pytest.mark.parametrize("heads", [8, 32, 128])
def test_hundreds_of_calls_on_two_streams_give_the_same_bits(arch, torch, randn, vector, heads):
    q, cache = randn(40, 2, heads), randn(40, 3000)
    options = {"cache_seqlens": vector(*[3000, 1, 777, 0, 1500] * 8), "causal": True}
    first_out, first_lse = decode(q, cache, **options)
    torch.cuda.synchronize()
    streams, differences = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams * 100:
        with torch.cuda.stream(stream):
            out, lse = decode(q, cache, **options)
            differences += [(out != first_out).any(), (lse != first_lse).any()]
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()
    sample = (array[-5:] for array in (first_out, first_lse, q, cache))
    judge_sample(*sample, cache_seqlens=ints(3000, 1, 777, 0, 1500), causal=True)


@pytest.mark.parametrize("heads", [16, 64, 128])
@pytest.mark.parametrize("has_row_scales", [False, True])
def test_many_fp8_requests_give_the_same_bits(arch, torch, randn, heads, has_row_scales):
    """The emulator lands a copy only when it is awaited. Here later ones may land first."""
    q, cache = randn(150, 1, heads), randn(150, 700).to(torch.float8_e4m3fn)
    scales = torch.ones((150, 700, 4), device="cuda") if has_row_scales else None
    (out, lse), *others = [decode(q, cache, latent_scale=scales) for _ in range(10)]
    assert all(torch.equal(out, other) for other, _ in others)
    judge_sample(*(array[-2:] for array in (out, lse, q, cache)))


def test_a_graph_replays_with_lengths_written_just_before_the_call(arch, torch, randn, vector):
    q, cache = randn(2, 1, 16), randn(2, 20000)
    half_lengths, lengths = vector(1, 1), vector(0, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.add(half_lengths, half_lengths, out=lengths)
        out, lse = decode(q, cache, cache_seqlens=lengths)
    for wanted in (ints(20000, 2), ints(0, 258)):
        half_lengths.copy_(vector(*(wanted // 2).tolist()))
        graph.replay()
        judge_sample(out, lse, q, cache, cache_seqlens=wanted)
