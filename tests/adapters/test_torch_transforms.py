"""The torch adapter under torch.func and the FLOP counter."""

from functools import partial

import pytest
import torch
from torch.func import grad, vjp, vmap
from torch.utils.flop_counter import FlopCounterMode

import aot_attention.torch as adapter
from aot_attention import Unsupported
from aot_attention.torch._operator import Operator

from .tensors import close, needs_torch, random


@pytest.fixture
def runs(monkeypatch):
    """The names of the operators that have run."""
    names, run = [], Operator._run
    monkeypatch.setattr(Operator, "_run", lambda op, flat: names.append(op.name) or run(op, flat))
    return names


def loss(q, k, bias=None, sinks=None):
    return adapter.attention(q, k, k, bias=bias, sinks=sinks, causal=True).float().square().sum()


def by_autograd(*inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(loss(*inputs), inputs)


def test_grad_and_vjp(device):
    q, k = random(device, 2, 1, 5, 2, 64)
    expected = by_autograd(q, k)
    value, pull_back = vjp(loss, q, k)
    for actual in (grad(loss, (0, 1))(q, k), pull_back(torch.ones_like(value))):
        for pair in zip(actual, expected, strict=True):
            close(*pair)
    with pytest.raises(Unsupported, match="attention_backward has no backward pass"):
        grad(lambda x: grad(loss)(x, k).sum())(q)


@pytest.mark.parametrize(
    ("extra", "backward_runs"),
    [([], 1), ([(2, 1, 5, 5)], 1), ([(1, 1, 5, 5)], 3), ([(2, 1, 5, 5), (2,)], 3)],
)
@needs_torch("2.5")
def test_gradients_for_each_sample(device, runs, extra, backward_runs):
    """A gradient that is summed over the batch, as the sinks' is, needs a run for each sample."""
    q, k = random(device, 2, 3, 5, 2, 64), random(device, 2, 5, 2, 64)
    shared = [k, *(random(device, *shape, dtype=torch.float32) for shape in extra)]
    everything = tuple(range(1 + len(shared)))
    actual = vmap(grad(loss, everything), (1, *[None] * len(shared)))(q, *shared)
    assert runs == ["attention"] + ["attention_backward"] * backward_runs
    for sample in range(3):
        for ours, theirs in zip(actual, by_autograd(q[:, sample], *shared), strict=True):
            close(ours[sample], theirs)


@needs_torch("2.5")
def test_vmap_over_a_broadcast_mask_and_under_autograd(device, runs):
    q, masks = random(device, 2, 5, 2, 64).requires_grad_(), random(device, 3, 1, 1, 5, 5) > -1
    call = partial(adapter.attention, q, q, q)
    out = vmap(lambda mask: call(bias=mask))(masks)
    expected = torch.stack([call(bias=mask) for mask in masks])
    assert out.equal(expected) and runs == ["attention"]
    close(*(torch.autograd.grad(each.sum(), q)[0] for each in (out, expected)), 5e-2)


def test_vmap_loops_over_packed_calls(device):
    q, offsets = random(device, 2, 5, 2, 64), torch.tensor([0, 2, 5], device=device).int()

    def call(x):
        return adapter.attention_varlen(x, x, x, offsets, offsets)

    assert vmap(call)(q).equal(torch.stack([call(x) for x in q]))


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_flops_are_those_of_the_matrix_products(device):
    q, k, v = random(device, 2, 3, 4, 64), random(device, 2, 7, 2, 64), random(device, 2, 7, 2, 32)
    cu_q, cu_k = torch.tensor([[0, 1, 6], [0, 10, 14]], device=device).int()
    lengths, packed = cu_k.diff().clamp(max=7), [t.flatten(0, 1) for t in (q, k, v)]
    pair = 2 * 4 * (64 + 32)  # for one query and one key, in every head
    assert flops(lambda: adapter.attention(q, k, v, causal=True)) == 2 * 3 * 7 * pair
    assert flops(lambda: adapter.attention_varlen(*packed, cu_q, cu_k)) == (10 + 5 * 4) * pair
    decode = partial(adapter.attention_with_kvcache, q, k, k, cache_seqlens=lengths)
    assert flops(decode) == 3 * (7 + 4) * 2 * 4 * 128
    latent, rope = random(device, 1, 2, 512), random(device, 1, 2, 64)
    mla = partial(adapter.mla_decode, latent[None], rope[None], latent, rope, scale=0.1)
    assert flops(mla) == 2 * 2 * 2 * (576 + 512)
    out = adapter.attention(q.requires_grad_(), k, v)
    assert flops(lambda: out.sum().backward()) == 2 * 3 * 7 * 2 * 4 * (3 * 64 + 2 * 32)
