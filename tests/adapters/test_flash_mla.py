"""FlashMLA's interface, against attention written out in torch."""

import math

import pytest

torch = pytest.importorskip("torch")

import aot_attention.torch as adapter  # noqa: E402
from aot_attention import InvalidArgument, Unsupported  # noqa: E402
from aot_attention.compat import flash_mla  # noqa: E402

from .tensors import close  # noqa: E402

FP8, SCALE = torch.float8_e4m3fn, 576**-0.5
decode = flash_mla.flash_mla_with_kvcache


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device).bfloat16()


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32, device=device)


def attend(q, rows, sink=-math.inf):
    """For (..., heads, dim) and (keys, dim): the output, the largest score and the LSE."""
    scores = q.float() @ rows.float().T * SCALE
    lse = scores.logsumexp(-1)
    out = scores.softmax(-1) @ rows.float()[:, :512] * torch.sigmoid(lse - sink)[..., None]
    return out, scores.amax(-1), lse


def quantised(rows):
    """Rows as `store_kv` packs them into 656 bytes, in pages of 4, and their values."""
    cache = torch.zeros((len(rows) // 4, 4, 1, 656), dtype=torch.uint8, device=rows.device)
    latent, scales, rope = cache.split([512, 16, 128], -1)
    latent, scales, rope = latent.view(FP8), scales.view(torch.float32), rope.view(torch.bfloat16)
    slots = torch.arange(len(rows), device=rows.device)
    adapter.store_kv(*rows[:, None].split(512, -1), latent, rope, slots, k_scale_cache=scales)
    values = torch.cat([latent.float() * scales.repeat_interleave(128, -1), rope], -1).view(-1, 576)
    assert (values - rows).norm() < 0.04 * rows.float().norm()
    return cache, values


def test_several_kv_heads(randn, ints):
    q, cache = randn(1, 2, 6, 576), randn(2, 64, 3, 576)
    out, lse = decode(q, cache, ints([[1, 2**31 - 9]]), ints([40]), 512, None)
    for head in range(6):
        expected, _, expected_lse = attend(q[0, :, head], cache[1, :40, head // 2])
        close(out[0, :, head], expected, 2e-2)
        close(lse[0, head], expected_lse, 1e-3)


def test_fp8_queries_and_cache(randn, ints, device):
    q, cache = randn(1, 1, 4, 576).to(FP8), randn(1, 64, 1, 576).to(FP8)
    descale_q, descale_k = torch.tensor([[2.0], [0.7]], device=device)
    plan, _ = flash_mla.get_mla_metadata()
    plan.tile_scheduler_metadata, _ = flash_mla.get_mla_decoding_metadata(ints([50]), 4, 1)
    options = {"is_fp8_kvcache": True, "descale_q": descale_q, "descale_k": descale_k}
    out, _ = decode(q, cache, ints([[0]]), ints([50]), 512, plan, **options)
    close(out, attend(q.float() * 2, cache[0, :50, 0].float() * 0.7)[0], 2e-2)


def test_sparse_decode_with_an_extra_cache(randn, ints, device):
    q, (cache, rows) = randn(2, 2, 3, 576), quantised(randn(12, 576))
    extra_cache, extra_rows = quantised(randn(4, 576))
    sink = torch.tensor([1.0, -math.inf, math.inf], device=device)
    out, lse = decode(
        q, cache, None, None, 512, None, is_fp8_kvcache=True, attn_sink=sink,
        indices=ints([[[7, -1, 2, 9], [0, 1, 11, 3]]] * 2), topk_length=ints([3, 0]),
        extra_k_cache=extra_cache, extra_indices_in_kvcache=ints([[[3], [-1]], [[-1], [-1]]]),
    )  # fmt: skip
    for token, keys in enumerate([torch.cat([rows[[7, 2]], extra_rows[3:]]), rows[[0, 1, 11]]]):
        expected, _, expected_lse = attend(q[0, token], keys, sink)
        close(out[0, token], expected, 2e-2)
        close(lse[0, :, token], expected_lse, 1e-3)
    assert not out[1].any() and lse[1].isposinf().all()


@pytest.mark.parametrize("dim", [576, 512])
def test_sparse_prefill(randn, ints, device, dim):
    q, kv, sink = randn(2, 3, dim), randn(20, 1, dim), torch.tensor([0.0, 1, 2], device=device)
    arguments = q, kv, ints([[[4, 20, 19, 4, 0]], [[-1] * 5]]), SCALE, 512, sink, ints([4, 5])
    results = flash_mla.flash_mla_sparse_fwd(*arguments)
    expected = attend(q[0], kv[[4, 19, 4], 0], sink)
    for actual, wanted, tolerance in zip(results, expected, (2e-2, 1e-4, 1e-3), strict=True):
        close(actual[0], wanted, tolerance)
    assert not results[0][1].any() and results[1][1].isneginf().all()
    assert results[2][1].isposinf().all()
    in_base_2 = flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=True)
    for actual, natural in zip(in_base_2[1:], results[1:], strict=True):
        close(actual[0], natural[0] / math.log(2), 1e-5)
    assert flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=False)[1:] == (None, None)


def test_dense_prefill(randn, ints):
    q, k, v, offsets = randn(9, 2, 192), randn(9, 2, 192), randn(9, 2, 128), ints([0, 4, 9])
    out, lse = flash_mla.flash_attn_varlen_func(q, k, v, offsets, offsets, 5, 5, causal=True)
    expected = adapter.attention_varlen(q, k, v, offsets, offsets, causal=True, return_lse=True)
    assert torch.equal(out, expected[0]) and torch.equal(lse.T, expected[1])


def test_refusals(randn, ints):
    q, cache, indices = randn(1, 1, 4, 576), randn(1, 4, 1, 576), ints([[[0]]])
    with pytest.raises(InvalidArgument, match="is_fp8_kvcache is set, but k_cache is"):
        decode(q, cache, None, None, 512, None, is_fp8_kvcache=True)
    with pytest.raises(InvalidArgument, match="need indices"):
        decode(q, cache, None, None, 512, None, topk_length=ints([1]))
    with pytest.raises(Unsupported, match="causal must be False"):
        decode(q, cache, None, None, 512, None, causal=True, indices=indices)
    with pytest.raises(Unsupported, match="rows have 528 elements"):
        decode(q, cache[..., :528].to(FP8), None, None, 512, None, indices=indices)
