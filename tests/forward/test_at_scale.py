"""Sizes, repetition and concurrency that only a GPU can run. Results are judged on samples."""

from functools import partial

import numpy as np
import pytest

import aot_attention
from aot_attention import attention_varlen
from checking import Result, ints, judge

pytestmark = pytest.mark.gpu


@pytest.fixture
def randn(torch):
    return lambda *shape: torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.fixture
def vector(torch):
    return lambda *values: torch.tensor(values, dtype=torch.int32, device="cuda")


def host(tensor):
    return tensor.float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def judge_sample(out, lse, q, k, v, **options):
    """For parts of the tensors that make a call of `attention` in themselves."""
    judge(Result(host(out), host(lse)), "attention", host(q), host(k), host(v), **options)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 8), (2, 65536)])
@pytest.mark.parametrize("ragged", [False, True])
def test_more_than_a_grid_axis_holds(arch, torch, randn, batch, heads, ragged):
    q, k, v = (randn(batch, 4, heads, 64) for _ in "qkv")
    used = torch.full((batch,), 4, dtype=torch.int32, device="cuda") if ragged else None
    out, lse = aot_attention.attention(q, k, v, causal=True, seqused_k=used, return_lse=True)
    assert torch.equal(out[:, 0], v[:, 0])
    judge_sample(out[-2:, :, -8:], lse[-2:, -8:], *(x[-2:, :, -8:] for x in (q, k, v)), causal=True)


@pytest.mark.parametrize("shift", [0, 1], ids=["in place", "through a workspace as large"])
def test_queries_and_output_past_2_to_the_31(arch, randn, shift):
    tokens = 2**20 + 77
    q = randn(shift + tokens * 16 * 128)[shift:].view(1, tokens, 16, 128)
    k, v = randn(1, 40, 16, 128), randn(1, 40, 16, 128)
    out, lse = aot_attention.attention(q, k, v, return_lse=True)
    rows = slice(tokens % 9973 - 1, None, 9973)  # ends at the last row
    judge_sample(out[:, rows], lse[..., rows], q[:, rows], k, v)


def test_keys_values_and_bias_with_strides_past_2_to_the_31(arch, torch, randn):
    far = 2**31 + 2**20
    storage = torch.empty(far + 2**20, dtype=torch.bfloat16, device="cuda")
    k, v, bias = (
        storage.as_strided((2, 200, 1, 128), (far, 128, 128, 1), start).copy_(randn(2, 200, 1, 128))
        for start in (0, 2**16, 2**17)
    )
    q, bias = randn(2, 128, 1, 128), bias.permute(0, 2, 3, 1)
    out, lse = aot_attention.attention(q, k, v, bias=bias, return_lse=True)
    judge_sample(out, lse, q, k, v, bias=host(bias))


def test_a_dense_bias_past_2_to_the_31(arch, torch, randn):
    length = 2**15 + 2**14
    q, k, v = (randn(1, length, 1, 64) for _ in "qkv")
    bias = torch.zeros(length, length, dtype=torch.bfloat16, device="cuda")
    bias[-9:] = 3 * randn(9, length)
    out, lse = aot_attention.attention(q, k, v, bias=bias, return_lse=True)
    judge_sample(out[:, -9:], lse[..., -9:], q[:, -9:], k, v, bias=host(bias[-9:]))


@pytest.mark.parametrize("page_size", [None, 4, 256])
def test_packed_and_paged_keys_past_2_to_the_31(arch, torch, randn, vector, page_size):
    tokens = 2**24 + 1024
    k = torch.empty(tokens, 1, 128, dtype=torch.bfloat16, device="cuda")
    q, keys = randn(9, 2, 128), k[-256:].copy_(randn(256, 1, 128))
    starts, table = vector(tokens - 256, tokens), None
    if page_size:
        k = k.view(-1, page_size, 1, 128)
        table = vector(*range(len(k) - 256 // page_size, len(k)))[None]
    out, lse = aot_attention.attention_varlen(
        q, k, k, vector(0, 9), starts, page_table=table, return_lse=True
    )
    judge_sample(out[None], lse[None], q[None], keys[None], keys[None])


def test_splits_with_a_workspace_past_2_to_the_32(arch, torch, randn, vector):
    """Every request reads the same pages, so each must have the bits of one that runs alone."""
    batch, tokens = 3100, 16
    q, k, v = randn(tokens, 8, 128), randn(384, 256, 1, 128), randn(384, 256, 1, 128)
    pages = vector(*range(384))

    def call(function, count):
        arguments = (q.repeat(count, 1, 1), k, v, vector(*range(0, count * tokens + 1, tokens)))
        where = {"page_table": pages.repeat(count, 1), "seqused_k": vector(*[384 * 256] * count)}
        return function(*arguments, None, **where, num_splits=24)

    assert call(partial(aot_attention.explain, attention_varlen), batch).workspace_bytes > 2**32
    alone = call(attention_varlen, 1)
    assert torch.equal(call(attention_varlen, batch), alone.repeat(batch, 1, 1))


def test_a_long_sequence_needs_no_memory_for_its_scores(arch, torch, randn):
    q, k, v = (randn(1, 2**16, 1, 64) for _ in "qkv")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = aot_attention.attention(q, k, v, causal=True, return_lse=True)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + lse.nbytes + 2**20
    judge_sample(out[:, -9:], lse[..., -9:], q[:, -9:], k, v, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kind", ["plain", "causal", "packed"])
def test_hundreds_of_calls_on_two_streams_give_the_same_bits(arch, torch, randn, vector, dim, kind):
    q, k, v = randn(4, 700, 16, dim), randn(4, 700, 4, dim), randn(4, 700, 4, dim)
    starts = vector(0, 1, 900, 1100, 2800)

    def call():
        if kind != "packed":
            return aot_attention.attention(q, k, v, causal=kind == "causal", return_lse=True)
        packed = (array.flatten(0, 1) for array in (q, k, v))
        return aot_attention.attention_varlen(*packed, starts, starts, causal=True, return_lse=True)

    first_out, first_lse = call()
    torch.cuda.synchronize()
    streams, differences = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams * 100:
        with torch.cuda.stream(stream):
            out, lse = call()
            differences += [(out != first_out).any(), (lse != first_lse).any()]
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()


def test_a_graph_replays_with_lengths_written_just_before_the_call(arch, torch, randn, vector):
    q, k, v = (randn(2, 300, 2, 64) for _ in "qkv")
    halves, used = vector(1, 1), vector(0, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.add(halves, halves, out=used)
        out, lse = aot_attention.attention(q, k, v, seqused_k=used, causal=True, return_lse=True)
    for lengths in (np.array([300, 2]), np.array([0, 258])):
        halves.copy_(vector(*(lengths // 2).tolist()))
        graph.replay()
        judge_sample(out, lse, q, k, v, seqused_k=ints(*lengths), causal=True)


@pytest.mark.parametrize("side", [64, 128])
def test_a_graph_replays_with_new_masks_and_seeds(arch, torch, randn, vector, side):
    """It has more tiles than are ordered, and each must be written exactly as it is unordered."""
    q, k, v = (randn(5, 4096, 32, 128) for _ in "qkv")
    blocks = torch.ones(5, 32, 4096 // side, 4096 // side, dtype=torch.bool, device="cuda")
    ranges, seed = torch.zeros(4096, 2, dtype=torch.int32, device="cuda"), vector(0, 0)
    options = {"block_mask": blocks, "mask_block": side, "key_ranges": ranges, "seed": seed}
    call = partial(aot_attention.attention, q, k, v, dropout=0.1, return_lse=True, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = call()
    for share in (0.1, 0.6):
        blocks.copy_(torch.rand(blocks.shape, device="cuda") < share)
        ranges.copy_(torch.randint(4096, (4096, 2), device="cuda").sort().values)
        seed += 1
        out.fill_(np.nan)
        graph.replay()
        assert torch.equal(
            out, call(workspace=torch.empty(16, dtype=torch.uint8, device="cuda"))[0]
        )
        arrays = {"block_mask": blocks[:1, :1, :1], "key_ranges": ranges[:side], "seed": seed}
        sample = options | {name: array.cpu().numpy() for name, array in arrays.items()}
        operands = q[:1, :side, :1], k[:1, :, :1], v[:1, :, :1]
        judge_sample(out[:1, :side, :1], lse[:1, :1, :side], *operands, dropout=0.1, **sample)
