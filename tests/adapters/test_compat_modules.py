"""The rest of `flash_attn` and `flash_attn_3`: padding, rotary layers and the private passes."""

from functools import partial

import pytest
import torch

from aot_attention import InvalidArgument
from aot_attention.compat.flash_attn import bert_padding
from aot_attention.compat.flash_attn import flash_attn_interface as interface
from aot_attention.compat.flash_attn.layers import rotary
from aot_attention.compat.flash_attn_3 import flash_attn_interface as interface_3

from .tensors import close, random


def test_padding_is_taken_out_and_put_back():
    x = torch.arange(12.0).view(2, 3, 2).requires_grad_()
    mask, unused = torch.tensor([[[0, 1, 1], [1, 0, 0]], [[0, 0, 0], [0, 1, 0]]])
    packed, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest) == ([1, 2, 3], [0, 2, 3], 2)
    assert offsets.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(packed, indices, 2, 3)
    assert padded.equal(x * mask[..., None])
    assert torch.autograd.grad(padded.sum(), x)[0].equal(mask[..., None].expand_as(x).float())
    _, indices, offsets, _, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), offsets.tolist(), used.tolist()) == ([1, 2, 3, 4], [0, 2, 4], [2, 1])
    lengths = torch.tensor([[1, 2, 0], [2, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 3, 4], [0, 1, 3, 5], 2)


def turned(x, positions, dim, interleaved=False, gain=1.0):
    """Each pair as a complex number, times a point on the unit circle."""
    angles = positions[..., None] * 10000 ** -(torch.arange(0, dim, 2, device=x.device) / dim)
    columns = torch.arange(dim, device=x.device)
    a, b = (columns[::2], columns[1::2]) if interleaved else columns.chunk(2)
    out = x.float().clone()
    z = torch.complex(out[..., a], out[..., b]) * (gain * (1j * angles).exp()).unsqueeze(-2)
    out[..., a], out[..., b] = z.real, z.imag
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_layer_and_its_gradient(device, interleaved, dtype):
    layer = rotary.RotaryEmbedding(32, interleaved=interleaved, device=device)
    qkv = random(device, 2, 5, 3, 2, 64, dtype=dtype).requires_grad_()
    offsets = torch.tensor([0, 7], device=device)
    positions = offsets[:, None] + torch.arange(5, device=device)
    q, k = (turned(qkv[:, :, i], positions, 32, interleaved) for i in range(2))
    expected, given = torch.stack([q, k, qkv[:, :, 2].float()], 2), qkv.clone()
    assert layer(given, seqlen_offset=offsets) is given
    close(given, expected)
    weights = torch.randn_like(given)
    close(*(torch.autograd.grad(y, qkv, weights.to(y))[0] for y in (given, expected)))
    grouped = layer(qkv.detach().clone().flatten(2, 3), seqlen_offset=offsets, num_heads_q=2)
    assert grouped.equal(given.flatten(2, 3))

    cu_seqlens = torch.tensor([0, 5, 10], device=device).int()
    tables, packed = (layer._cos_cached, layer._sin_cached), qkv[:, :, 0].flatten(0, 1)
    out = rotary.apply_rotary_emb(packed, *tables, interleaved, False, offsets, cu_seqlens, 5)
    close(out, q.flatten(0, 1))
    back = rotary.apply_rotary(out, *tables, offsets, cu_seqlens, 5, interleaved, conjugate=True)
    close(back, packed, 4e-2)
    half = rotary.rotate_half(torch.arange(4.0), interleaved)
    assert half.tolist() == ([-1, 0, -3, 2] if interleaved else [-2, -3, 0, 1])


def test_xpos_scales_queries_and_keys_oppositely(device):
    q, kv = random(device, 1, 6, 2, 32), random(device, 1, 6, 2, 1, 32)
    positions = torch.arange(6, device=device)
    decay = (torch.arange(0, 32, 2, device=device) + 0.4 * 32) / (1.4 * 32)
    gain = decay ** ((positions[:, None] - 3) / 8)
    results = rotary.RotaryEmbedding(32, scale_base=8, device=device)(q.clone(), kv.clone())
    close(results[0], turned(q, positions, 32, gain=gain))
    close(results[1][:, :, 0], turned(kv[:, :, 0], positions, 32, gain=1 / gain))
    assert results[1][:, :, 1].equal(kv[:, :, 1])


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_private_passes_agree_with_autograd(device, is_packed, rate):
    """The first queries see no key, so the backward pass is given an LSE of +inf."""
    inputs = [random(device, 1, n, 2, 64).requires_grad_() for n in (9, 6, 6)]
    torch.manual_seed(1)
    expected = interface.flash_attn_func(*inputs, rate, softmax_scale=0.2, causal=True)
    grad_out = torch.randn_like(expected)
    wanted = torch.autograd.grad(expected, inputs, grad_out)
    forward, backward = interface._wrapped_flash_attn_forward, interface._flash_attn_backward
    packing, extra, scores = [], {}, (0.2, True, -1, -1, 0.0, None)
    if is_packed:
        forward, backward = (
            interface._flash_attn_varlen_forward,
            interface._flash_attn_varlen_backward,
        )
        packing = [*torch.tensor([[0, 9], [0, 6]], device=device).int(), 9, 6]
        inputs, grad_out, extra = [t[0] for t in inputs], grad_out[0], {"zero_tensors": True}
    torch.manual_seed(1)
    out, lse, _, state = forward(*inputs, *packing, rate, *scores, False, **extra)
    assert out.view_as(expected).equal(expected) and lse[..., :3].isposinf().all()
    gradients = [torch.full_like(tensor, torch.nan) for tensor in inputs]
    arguments = grad_out, *inputs, out, lse, *gradients, *packing
    backward(*arguments, rate, *scores, False, state, **extra)
    for ours, theirs in zip(gradients, wanted, strict=True):
        close(ours.view_as(theirs), theirs, 1e-2)
    with pytest.raises(InvalidArgument, match="rng_state must be"):
        backward(*arguments, 0.1, *scores, False)


@pytest.mark.parametrize("is_packed", [False, True])
def test_version_3s_private_passes_agree_with_autograd(device, is_packed):
    inputs = [random(device, 2, 9, 2, 64).requires_grad_() for _ in "qkv"]
    scores, used = {"softmax_scale": 0.2, "softcap": 3.0}, None
    function, packing = interface_3.flash_attn_func, {}
    if is_packed:
        inputs, function = [t.flatten(0, 1) for t in inputs], interface_3.flash_attn_varlen_func
        offsets = torch.tensor([0, 9, 18], device=device).int()
        packing, used = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}, offsets.diff() - 2
        function = partial(function, seqused_q=used, **packing)
    expected = function(*inputs, causal=True, window_size=(4, -1), **scores)
    grad_out = torch.randn_like(expected)
    scores |= {"window_size_left": 4, **packing}
    out, lse, *_ = interface_3._flash_attn_forward(*inputs, causal=True, seqused_q=used, **scores)
    assert out.equal(expected) and not out.requires_grad
    gradients = {name: torch.full_like(out, torch.nan) for name in ("dq", "dk", "dv")}
    interface_3._flash_attn_backward(
        grad_out, *inputs, out, lse, is_causal=True, sequed_q=used, **gradients, **scores
    )
    wanted = torch.autograd.grad(expected, inputs, grad_out)
    for ours, theirs in zip(gradients.values(), wanted, strict=True):
        close(ours, theirs, 1e-2)


def test_version_3s_private_forward_appends_to_a_cache(device):
    q, new, cache = (random(device, 1, n, 2, 64) for n in (2, 2, 9))
    length = torch.tensor([4], device=device).int()
    keys = torch.cat([cache[:, :4], new], 1)
    out = interface_3._flash_attn_forward(q, cache, cache.clone(), new, new, seqused_k=length)[0]
    close(out, interface_3.flash_attn_func(q, keys, keys))
    with pytest.raises(InvalidArgument, match="none of a cache's arguments"):
        interface_3._flash_attn_forward(q, q, q, new, cu_seqlens_q=length, cu_seqlens_k=length)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (partial(rotary.apply_rotary_emb, inplace=True), (2, 5, 2, 32)),
        (rotary.apply_rotary_emb_qkv_, (2, 5, 3, 2, 32)),
        (rotary.apply_rotary_emb_kv_, (2, 5, 2, 2, 32)),
    ],
    ids=["x", "qkv", "kv"],
)
def test_a_leaf_is_rotated_in_place_as_any_other_tensor(device, function, shape, compiled):
    leaf, tables = random(device, *shape).requires_grad_(), random(device, 2, 5, 8).unbind()
    other, grad = leaf.detach().clone().requires_grad_(), random(device, *shape)
    expected = function(other * 1, *tables)
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    out = function(leaf, *tables)
    assert out.equal(expected) and leaf.equal(expected)
    assert torch.autograd.grad(out, leaf, grad)[0].equal(
        torch.autograd.grad(expected, other, grad)[0]
    )
