"""Sizes that only a GPU can run, and the races that only a GPU can show."""

import numpy as np
import pytest

from aot_attention import nsa, selected_attention
from checking import Prepared, assert_same_bits, check, ints, normal

from .batches import Batch, check_choice, check_whole

pytestmark = pytest.mark.gpu


def test_a_long_context(arch, rng):
    batch = Batch((100,), (65536,), kv_heads=2)
    (q, k, v), _ = batch.draw(rng)
    check("selected_attention", q, k, v, batch.draw_indices(rng, slots=16))
    (k_compressed, _), _ = batch.draw_compressed(rng, 32, 16)
    check_choice(q, k_compressed, seqused_k=ints(65536))
    check_whole(rng, Batch((24,), (32768,)))


@pytest.mark.parametrize("tokens", [1, 700])
def test_repeated_calls_give_the_same_bits(arch, rng, tokens):
    batch = Batch((tokens,), (4096, 900), "paged", group=8, kv_heads=2)
    operands, where = batch.draw(rng)
    prepared = Prepared("selected_attention", *operands, batch.draw_indices(rng, 16), **where)
    first = prepared.run()
    for _ in range(100):
        assert_same_bits(prepared.run().out, first.out)


def test_the_whole_operator_repeats_in_a_graph_with_new_lengths(arch, torch):
    q, k, v, gates = (
        torch.randn(2, rows, heads, width, device="cuda", dtype=torch.bfloat16)
        for rows, heads, width in ((300, 32, 128), (9000, 2, 128), (9000, 2, 128), (300, 32, 3))
    )
    lengths = torch.tensor([400, 1], device="cuda", dtype=torch.int32)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = nsa.attention(q, k, v, gates, seqused_k=lengths)
    lengths.copy_(torch.tensor([9000, 5001]))
    expected = nsa.attention(q, k, v, gates, seqused_k=lengths)
    for _ in range(200):
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected)


def test_a_batch_past_the_limit_of_a_grid_axis(arch, rng):
    q, k = (normal(rng, (65537, 1, 1, 8), "float16") for _ in "qk")
    result = Prepared("selected_attention", q, k, k, np.zeros((65537, 1, 1, 1), np.int32)).run()
    assert_same_bits(result.out, k)


def test_offsets_past_32_bits(arch, torch):
    storage = torch.empty(2**31 + 2**20, device="cuda", dtype=torch.bfloat16)
    far = [
        storage.as_strided((2, 200, 2, 64), (2**31, 128, 64, 1), place * 2**16)
        for place in range(4)
    ]
    q, k, v = (array.copy_(torch.randn_like(array)).contiguous() for array in far[:3])
    indices = torch.randint(0, 4, (2, 200, 2, 3), device="cuda", dtype=torch.int32)
    gates = torch.rand(2, 200, 2, 3, device="cuda")
    for function, extra in ((selected_attention, indices), (nsa.attention, gates)):
        assert torch.equal(function(*far[:3], extra, out=far[3]), function(q, k, v, extra))
