"""Masks and dropout through the torch adapter."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.func import vmap
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import aot_attention.torch as adapter
from aot_attention import InvalidArgument, reference
from aot_attention.torch._seeds import draw_seed

from .tensors import close, needs_torch, random, to_numpy

RATE = 0.25


def with_gradients(function, *tensors):
    inputs = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, torch.ones_like(out))


def by_reference(q, k, v, **options):
    arrays = [to_numpy(tensor) for tensor in (q, k, v)]
    options = {n: x.cpu().numpy() if torch.is_tensor(x) else x for n, x in options.items()}
    out = reference.attention(*arrays, **options)
    gradients = reference.attention_backward(np.ones_like(out), *arrays, None, None, **options)
    return [torch.from_numpy(array) for array in (out, *gradients[:3])]


def assert_all_close(actual, expected):
    for ours, right in zip(actual, expected, strict=True):
        close(ours.cpu(), right.cpu(), 4e-2)


def heads_first(function, **options):
    def call(*tensors):
        return function(*[t.transpose(1, 2) for t in tensors], **options).transpose(1, 2)

    return call


def packed(q, k, v, **options):
    offsets = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]
    flat = [tensor.flatten(0, 1) for tensor in (q, k, v)]
    return adapter.attention_varlen(*flat, offsets, offsets, **options).view_as(q)


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_masks_reach_both_passes(device, wrap):
    inputs = random(device, 3, 1, 70, 2, 64).unbind()
    options = {
        "chunk": 50,
        "key_ranges": torch.randint(80, (70, 2), device=device).sort().values.int(),
        "block_mask": torch.tensor([[True, True], [False, True]], device=device),
        "mask_block": 64,
    }
    actual = with_gradients(partial(wrap(adapter.attention), **options), *inputs)
    assert_all_close(actual, by_reference(*inputs, **options))


@needs_torch("2.5")
def test_a_compiled_call_takes_any_integer_seed(device):
    q, call = random(device, 1, 9, 1, 64), compiled(adapter.attention)
    for seed in (1, 2, 2**63 + 5, 2**64 - 1):
        options = {"dropout": RATE, "seed": seed}
        assert call(q, q, q, **options).equal(adapter.attention(q, q, q, **options))


_DROPPING = partial(adapter.attention, dropout=RATE)
_SDPA = heads_first(adapter.scaled_dot_product_attention, dropout_p=RATE)
WAYS = {
    "attention": _DROPPING,
    "packed": partial(packed, dropout=RATE),
    "our_sdpa": _SDPA,
    "checkpointed": partial(checkpoint, _DROPPING, use_reentrant=False),
    "checkpointed_sdpa": partial(checkpoint, _SDPA, use_reentrant=False),
    "compiled": lambda *tensors: compiled(_DROPPING)(*tensors),
    "compiled_sdpa": lambda *tensors: compiled(_SDPA)(*tensors),
}


@pytest.mark.parametrize("way", [*WAYS, "activated"])
def test_both_passes_use_the_seed_that_torchs_generator_gives(device, active, way):
    inputs = random(device, 3, 2, 9, 2, 64).unbind()
    torch.manual_seed(3)
    seeds = [draw_seed(inputs[0]) for _ in range(2)]
    assert not seeds[0].equal(seeds[1])
    torch.manual_seed(3)
    with active():
        for seed in seeds:
            actual = with_gradients(WAYS.get(way, heads_first(sdpa, dropout_p=RATE)), *inputs)
            assert_all_close(actual, by_reference(*inputs, dropout=RATE, seed=seed))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_checkpoint_drops_alike_in_both_passes(device, backend):
    """With the identity for v, the output is the weights, and dV is the sums of their columns."""
    q, v = random(device, 1, 64, 1, 64), torch.eye(64, device=device).bfloat16()[None, :, None]
    call = compiled(lambda v: checkpoint(_DROPPING, q * 0, q, v, use_reentrant=False), backend)
    runs = [with_gradients(call, v) for _ in range(2)]
    assert not runs[0][0].equal(runs[1][0])
    for out, grad_v in runs:
        close(grad_v[0, :, 0, 0], out[0, :, 0].float().sum(0), 1e-2)


@pytest.mark.gpu
def test_a_graph_draws_a_new_seed_at_each_replay(device):
    inputs, graph = random(device, 3, 1, 70, 2, 64).unbind(), torch.cuda.CUDAGraph()
    with_gradients(_DROPPING, *inputs)
    with torch.cuda.graph(graph):
        captured = with_gradients(_DROPPING, *inputs)
    torch.manual_seed(3)
    seeds = [draw_seed(inputs[0]) for _ in range(2)]
    torch.manual_seed(3)
    for seed in seeds:
        graph.replay()
        assert_all_close(captured, by_reference(*inputs, dropout=RATE, seed=seed))


def test_vmap_obeys_its_randomness(device):
    q = random(device, 1, 9, 1, 64).expand(2, -1, -1, -1, -1)
    assert torch.equal(*vmap(_DROPPING, randomness="same")(q, q, q))
    assert not torch.equal(*vmap(_DROPPING, randomness="different")(q, q, q))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(_DROPPING)(q, q, q)


def test_a_seed_is_drawn_only_where_it_is_needed_and_safe(device):
    q = random(device, 1, 9, 1, 64)
    torch.manual_seed(3)
    first = draw_seed(q)
    torch.manual_seed(3)
    adapter.attention(q, q, q, dropout=0.0)
    assert draw_seed(q).equal(first)
    with pytest.raises(InvalidArgument, match="not on stream="):
        _DROPPING(q, q, q, stream=0)
    with pytest.raises(InvalidArgument, match="needs a seed"):
        adapter.attention_backward(q, q, q, q, q, q[..., 0].mT.float(), dropout=RATE)
