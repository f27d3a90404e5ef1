"""Jagged tensors, which run as packed calls."""

from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import aot_attention.torch as adapter
from aot_attention import Error, InvalidArgument, Unsupported

from .tensors import close, needs_torch, random


def jagged(values, *offsets):
    return torch.nested.nested_tensor_from_jagged(values, values.new_tensor(offsets).long())


def heads_first(function, *tensors, **options):
    return function(*[t.transpose(1, 2) for t in tensors], **options).transpose(1, 2)


@pytest.mark.parametrize("is_compiled", [False, True])
@needs_torch("2.5")  # for enable_gqa
def test_sdpa_gives_each_sequences_result_and_gradients(device, is_compiled):
    flat = [random(device, *shape).requires_grad_() for shape in ((12, 4, 64), (20, 2, 128))]
    q, kv = jagged(flat[0], 0, 3, 12), jagged(flat[1], 0, 15, 20)
    options = {"is_causal": True, "enable_gqa": True, "scale": 0.1}

    def call(q, kv):
        return heads_first(adapter.scaled_dot_product_attention, q, *kv.chunk(2, -1), **options)

    out = (torch.compile(call, fullgraph=True, backend="aot_eager") if is_compiled else call)(q, kv)
    assert out.shape == q.shape  # so that it can be added to a residual
    parts = zip(flat[0].float()[None].split([3, 9], 1), flat[1].float()[None].split([15, 5], 1))  # noqa: B905
    expected = torch.cat([heads_first(sdpa, x, *y.chunk(2, -1), **options)[0] for x, y in parts])
    close(out.values(), expected)
    gradients = [
        torch.autograd.grad(x.float().square().sum(), flat) for x in (out.values(), expected)
    ]
    for ours, theirs in zip(*gradients, strict=True):
        close(ours, theirs, 6e-2)


def test_jagged_queries_see_ordinary_keys_and_give_a_packed_lse(device):
    q, k = jagged(random(device, 12, 2, 64), 0, 3, 12), random(device, 2, 7, 2, 64)
    out, lse = adapter.attention(q, k, k, causal=True, return_lse=True)
    call = partial(adapter.attention, causal=True, return_lse=True)
    outs, lses = zip(*[call(x[None], y[None], y[None]) for x, y in zip(q.unbind(), k)])  # noqa: B905
    close(out.values(), torch.cat(outs, 1)[0])
    close(lse, torch.cat(lses, 2)[0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_cannot_be_packed_is_refused(device):
    values, dense = random(device, 12, 2, 64), random(device, 2, 6, 2, 64)
    q, other = jagged(values, 0, 3, 12), jagged(values, 0, 4, 12)
    with pytest.raises(InvalidArgument, match="same tensor of offsets"):
        adapter.attention(q, q, other)
    with pytest.raises(Unsupported, match="cannot have bias"):
        adapter.attention(q, q, q, bias=values)
    with pytest.raises(InvalidArgument, match="only seqlen may be jagged"):
        adapter.attention(*[q.transpose(1, 2)] * 3)
    with pytest.raises(Unsupported, match="gaps between its sequences"):
        gappy = torch.nested.nested_tensor_from_jagged(values, q.offsets(), q.offsets().diff() - 1)
        adapter.attention(gappy, q, q)
    with pytest.raises(Unsupported, match="query must be a jagged"):
        heads_first(adapter.scaled_dot_product_attention, dense, q, q)
    with pytest.raises(Unsupported, match=r"layout=torch\.jagged"):
        adapter.scaled_dot_product_attention(*[torch.nested.nested_tensor(list(dense))] * 3)
    if device == "cuda":  # The emulator's own view of a tensor would fail first.
        with pytest.raises(Error, match=r"^k "):
            adapter.attention(dense, q, q)
