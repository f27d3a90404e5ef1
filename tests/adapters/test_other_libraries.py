"""Libraries that know nothing of us, on our kernels."""

import importlib.util
import sys
from types import ModuleType

import pytest
import torch

from aot_attention.compat import flash_attn

from .tensors import close, random


def test_a_diffusion_transformer_and_its_vae(device, active):
    diffusers = pytest.importorskip("diffusers")
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=32, num_layers=1, sample_size=8
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(64,), latent_channels=4)
    transformer, vae = transformer.to(device).eval(), vae.to(device).eval()
    latents, step = torch.randn(1, 4, 8, 8, device=device), torch.ones(1, device=device).long()

    def results():
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            return transformer(latents, step, step).sample, vae.decode(latents).sample

    expected = results()
    with active() as activation:
        for pair in zip(results(), expected, strict=True):
            close(*pair, 5e-2)
    assert (activation.served, activation.left) == (2, {})


def test_diffusers_cross_attention_with_a_mask(device, active):
    pytest.importorskip("diffusers")
    from diffusers.models.attention_processor import Attention

    layer = Attention(64, cross_attention_dim=32, heads=2).to(device, torch.bfloat16)
    x, text = random(device, 2, 9, 64).requires_grad_(), random(device, 2, 7, 32)
    mask = torch.zeros(2, 1, 7).to(x)
    mask[1, :, 3:] = -10000

    def results():
        out = layer(x, text, attention_mask=mask)
        return out, *torch.autograd.grad(out.square().sum(), x)

    expected = results()
    with active() as activation:
        for pair in zip(results(), expected, strict=True):
            close(*pair, 4e-2)
    assert (activation.served, activation.left) == (1, {})


@pytest.mark.parametrize("name", ["ring_flash_attn", "ring_flash_attn_varlen"])
def test_ring_attention_on_one_rank(device, install, monkeypatch, request, name):
    if importlib.util.find_spec("ring_flash_attn") is None:
        pytest.skip("needs ring-flash-attn")
    install(force=True)
    # Its own adapter for transformers cannot be imported beside transformers 5.
    adapters = ModuleType("adapters")
    adapters.substitute_hf_flash_attn = adapters.update_ring_flash_attn_params = None
    monkeypatch.setitem(sys.modules, "ring_flash_attn.adapters", adapters)
    function = getattr(importlib.import_module("ring_flash_attn"), f"{name}_func")
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    torch.distributed.init_process_group("fake", store=store, rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    ring = importlib.import_module("ring_flash_attn.utils").RingComm
    # The one rank's neighbour is itself.
    monkeypatch.setattr(ring, "send_recv_kv", lambda self, k, v, *buffers: (k, v))
    monkeypatch.setattr(ring, "wait", lambda self: None)

    inputs = [random(device, 1, 12, 2, 64).requires_grad_() for _ in "qkv"]
    expected = flash_attn.flash_attn_func(*inputs, causal=True)
    if name.endswith("varlen"):
        offsets = torch.tensor([0, 12], device=device).int()
        out = function(*[tensor[0] for tensor in inputs], offsets, 12, causal=True)[None]
    else:
        out = function(*inputs, causal=True)
    close(out, expected)
    weights = torch.randn_like(out)
    for pair in zip(
        *(torch.autograd.grad(y, inputs, weights) for y in (out, expected)), strict=True
    ):
        close(*pair)


@pytest.mark.gpu
def test_timm_with_a_mask_and_dropout(device, active):
    layers = pytest.importorskip("timm.layers")
    layer = layers.Attention(128, num_heads=2, attn_drop=0.3).to(device, torch.bfloat16)
    x, mask = random(device, 1, 30, 128), (random(device, 30, 30) > 0).fill_diagonal_(True)
    expected = layer.eval()(x, attn_mask=mask)
    with active() as activation:
        close(layer(x, attn_mask=mask), expected)
        drawn = layer.train()(x.expand(4096, -1, -1), attn_mask=mask)
    assert (activation.served, activation.left) == (2, {}) and not drawn[0].equal(drawn[1])
    close(drawn.float().mean(0, keepdim=True), expected, 5e-2)
