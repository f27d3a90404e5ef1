"""Autograd through the operators, against autograd through plain float32 attention."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import aot_attention
import aot_attention.torch as adapter
from aot_attention import Unsupported, _native
from aot_attention._arrays.frameworks import GradientRefused
from aot_attention._launch import binding
from aot_attention.compat import flash_attn, flash_attn_3
from aot_attention.torch._heads_first import attend_heads_first
from aot_attention.torch._operator import OPERATORS, Operator
from aot_attention.torch._schema import Schema

from .tensors import needs_torch, random


def plain(q, k, v, bias=0.0, sinks=None, causal=False):
    """Returns the output and the LSE."""
    q, k, v = (t.float().repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (q, k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    if causal:
        is_later = torch.ones_like(scores, dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        scores = scores.masked_fill(is_later, -torch.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks[:, None])
    return torch.einsum("bhqk,bkhd->bqhd", (scores - lse[..., None]).exp(), v), lse


def operands(device, batch=2, queries=20, keys=37):
    shapes = [(batch, queries, 4, 64), (batch, keys, 2, 64), (batch, keys, 2, 64)]
    return [random(device, *shape).requires_grad_() for shape in shapes]


def gradients(results, inputs):
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(r.shape, generator=generator).bfloat16().to(r.device) for r in results]
    return torch.autograd.grad(
        sum((r.float() * w).sum() for r, w in zip(results, weights, strict=True)), inputs
    )


def assert_same_gradients(actual, expected, inputs):
    for ours, theirs in zip(gradients(actual, inputs), gradients(expected, inputs), strict=True):
        assert (ours.float() - theirs.float()).abs().max() <= 2e-2 * theirs.abs().max()


WAYS = {
    "eager": lambda function: function,
    "checkpointed": lambda function: partial(checkpoint, function, use_reentrant=False),
    "compiled": partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager"),
    "compiled_checkpoint": lambda function: torch.compile(
        lambda *inputs: checkpoint(function, *inputs, use_reentrant=False),
        fullgraph=True,
        backend="aot_eager",
    ),
}


@pytest.mark.parametrize("way", [*WAYS, pytest.param("inductor", marks=pytest.mark.gpu)])
def test_every_gradient_with_one_through_the_lse(device, way):
    extra = [random(device, *shape, dtype=torch.float32) for shape in [(4, 20, 37), (4,)]]
    inputs = [*operands(device), *(tensor.requires_grad_() for tensor in extra)]

    def call(q, k, v, bias, sinks):
        return adapter.attention(q, k, v, bias=bias, sinks=sinks, causal=True, return_lse=True)

    wrapped = WAYS.get(way, partial(torch.compile, fullgraph=True))(call)
    assert_same_gradients(wrapped(*inputs), plain(*inputs, causal=True), inputs)


def test_either_result_alone_and_a_broadcast_cotangent(device):
    q, k, v = inputs = operands(device)
    assert_same_gradients(adapter.attention(*inputs), plain(*inputs)[0], inputs)
    assert_same_gradients(adapter.attention(*inputs, return_lse=True)[1], plain(*inputs)[1], (q, k))
    assert_same_gradients(adapter.attention(*inputs).sum(), plain(*inputs)[0].sum(), (q, v))


def test_opcheck_with_gradients(device):
    operator = OPERATORS["attention"]
    for return_lse in (True, False):  # without the LSE, the backward pass computes it again
        arguments = operator.schema.bind(operands(device), {"return_lse": return_lse})
        flat = operator.schema.flatten(arguments, deterministic=True)
        torch.library.opcheck(operator.op, flat)
        assert_same_gradients(operator.op(*flat)[0], plain(*flat[:3])[0], flat[:3])


def test_packed_sequences_through_the_compatible_functions(device):
    inputs = operands(device)
    offsets = [torch.arange(3, dtype=torch.int32, device=device) * n for n in (20, 37)]
    for library in (flash_attn, flash_attn_3):
        flat = [tensor.flatten(0, 1) for tensor in inputs]
        function = WAYS["compiled" if library is flash_attn else "eager"](
            library.flash_attn_varlen_func
        )
        out = function(*flat, *offsets, 20, 37, causal=True, deterministic=True)
        assert_same_gradients(out, plain(*inputs, causal=True)[0].flatten(0, 1), inputs)


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_selected_blocks(device, way):
    inputs = operands(device)
    blocks = torch.tensor([2, 0], dtype=torch.int32, device=device).expand(2, 20, 2, 2)
    bias = torch.where(torch.arange(37, device=device) // 16 == 1, -torch.inf, 0.0)

    def call(q, k, v):
        return adapter.selected_attention(q, k, v, blocks, block_size=16, return_lse=True)

    assert_same_gradients(WAYS[way](call)(*inputs), plain(*inputs, bias, causal=True), inputs)


def test_scaled_dot_product_attention(device):
    inputs = operands(device, queries=37)
    transposed = [tensor.transpose(1, 2) for tensor in inputs]
    out = adapter.scaled_dot_product_attention(*transposed, is_causal=True, enable_gqa=True)
    assert_same_gradients(out, plain(*inputs, causal=True)[0].transpose(1, 2), inputs)


def test_the_backward_pass_is_told_what_is_wanted(device, monkeypatch):
    seen, run_bound = [], binding.run_bound

    def recording(*call):
        operation, arrays, options, *_ = _native.match_arguments(*call)
        if operation.name == "attention_backward":
            named = dict(zip(operation.options, options, strict=True))
            has_bias = arrays[operation.arrays.index("bias")] is not None
            seen.append((named["deterministic"], has_bias and named["return_grad_bias"]))
        return run_bound(*call)

    monkeypatch.setattr(binding, "run_bound", recording)
    inputs = operands(device)
    gradients(adapter.attention(*inputs, bias=random(device, 37)), inputs)
    gradients(flash_attn.flash_attn_func(*inputs, deterministic=True), inputs)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    gradients(adapter.attention(*inputs, bias=random(device, 37).requires_grad_()), inputs)
    assert seen == [(False, False), (True, False), (True, True)]
    gradients(sdpa(*inputs), inputs)
    assert seen[-1][0]


def sdpa(q, k, v):
    transposed = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return adapter.scaled_dot_product_attention(*transposed, enable_gqa=True).transpose(1, 2)


ENTRIES = {
    "attention": adapter.attention,
    "by_keyword": lambda q, k, v: adapter.attention(v=v, k=k, q=q, out=None, q_scale=1.0),
    "sdpa": sdpa,
    "compat": partial(flash_attn.flash_attn_func, deterministic=True),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_eager_autograd_needs_no_operator_and_no_exception(device, monkeypatch, entry):
    monkeypatch.delattr(Operator, "call")
    monkeypatch.delattr(Schema, "flatten")
    monkeypatch.setattr(GradientRefused, "__init__", None)
    q, k, v = operands(device, batch=1)
    q, k = q.detach(), torch.nn.Parameter(k)
    assert_same_gradients(ENTRIES[entry](q, k, v), plain(q, k, v)[0], (k, v))


@pytest.mark.parametrize("entry", ["attention", "sdpa"])
def test_an_eager_node_keeps_autograds_checks(device, entry):
    q, k, v = operands(device, batch=1, queries=3, keys=5)
    (first,) = torch.autograd.grad(ENTRIES[entry](q, k, v).sum(), q, create_graph=True)
    with pytest.raises(Unsupported, match="attention_backward has no backward pass"):
        torch.autograd.grad(first.sum() + q.sum(), q)
    for place in range(2):
        changed = [k.clone()]
        changed.append(ENTRIES[entry](q, changed[0], v))
        changed[place].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            changed[1].sum().backward()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_checkpoint_may_be_run_again_by_the_other_path(device, entry):
    inputs = operands(device, batch=1, queries=3, keys=5)
    with FlopCounterMode(display=False):
        out = checkpoint(ENTRIES[entry], *inputs, use_reentrant=False)
    assert_same_gradients(out, plain(*inputs)[0], inputs)


@needs_torch("2.6")
@pytest.mark.parametrize("entry", ["attention", "sdpa"])
def test_selective_checkpointing_and_compiled_autograd(device, entry):
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    inputs = operands(device, batch=1, queries=3, keys=5)
    contexts = partial(create_selective_checkpoint_contexts, [OPERATORS["attention"].op])
    out = checkpoint(ENTRIES[entry], *inputs, use_reentrant=False, context_fn=contexts)
    assert_same_gradients(out, plain(*inputs)[0], inputs)
    out, expected = ENTRIES[entry](*inputs), gradients(ENTRIES[entry](*inputs), inputs)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        assert gradients(out, inputs)[2].equal(expected[2])


def test_new_lengths_and_layouts_of_heads_first_tensors(device):
    """Later lengths reuse the first one's way of planning. Gradients lie as their inputs do."""
    for length, dim in [(9, 64), (10, 64), (12, 64), (1, 64), (7, 20)]:
        q = random(device, 2, 2, length, dim).requires_grad_()
        k = random(device, length + 3, 2, 2, dim).permute(1, 2, 0, 3).requires_grad_()
        v = random(device, 2, length + 3, 2, dim).transpose(1, 2).requires_grad_()
        out = adapter.scaled_dot_product_attention(q, k, v)
        expected = plain(*(tensor.transpose(1, 2) for tensor in (q, k, v)))[0].transpose(1, 2)
        assert out.transpose(1, 2).is_contiguous()
        found = torch.autograd.grad(out, (k, v), torch.ones_like(out), retain_graph=True)
        assert [gradient.stride() for gradient in found] == [k.stride(), v.stride()]
        assert_same_gradients(out, expected, (q, k, v))


def test_autocast_casts_float32_alone(device):
    inputs = [tensor.detach().float().requires_grad_() for tensor in operands(device, batch=1)]
    halves = [tensor.detach().half() for tensor in inputs]
    with torch.autocast(device, torch.bfloat16):
        eager = adapter.attention(*inputs[:2], v=inputs[2])
        assert WAYS["compiled"](adapter.attention)(*inputs).equal(eager)
        assert adapter.attention(*halves).dtype == torch.float16
    assert eager.dtype == torch.bfloat16
    assert_same_gradients(eager, plain(*inputs)[0], inputs)


@pytest.mark.parametrize("gather", [torch.stack, list])
def test_merged_parts_differentiate_as_the_whole_does(device, gather):
    q, k, v = inputs = operands(device)
    parts = [
        adapter.attention(q, k[:, keys], v[:, keys], return_lse=True)
        for keys in (slice(0, 11), slice(11, 37))
    ]
    parts.append((torch.full_like(q, torch.nan), torch.full_like(parts[0][1], -torch.inf)))
    merged = adapter.merge_states(*map(gather, zip(*parts, strict=True)))
    assert_same_gradients(merged, plain(*inputs), inputs)


def test_separate_parts_merge_in_place_eagerly_and_compiled(device):
    def merge(first, second, lses):
        return adapter.merge_states([first, second], lses.unbind(), out=first)[1]

    outs, lses = random(device, 2, 5, 4, 64), random(device, 2, 4, 5).float()
    expected, expected_lse = adapter.merge_states(outs, lses)
    for function in (merge, torch.compile(merge, fullgraph=True, backend="aot_eager")):
        first = outs[0].clone()
        assert torch.equal(function(first, outs[1], lses), expected_lse)
        assert torch.equal(first, expected)
        assert first._version


def test_merging_only_empty_parts_gives_zero_gradients(device):
    outs = random(device, 2, 5, 4, 64).requires_grad_()
    lses = torch.full((2, 4, 5), -torch.inf, device=device, requires_grad=True)
    for gradient in gradients(adapter.merge_states(outs, lses)[0], (outs, lses)):
        assert not gradient.any()


def test_rotary(device):
    x, cos, sin = random(device, 2, 5, 3, 64).requires_grad_(), *random(device, 2, 9, 16)
    first, second, rest = x.float().split([16, 16, 32], -1)
    c, s = cos[3:8, None], sin[3:8, None]
    expected = torch.cat([first * c - second * s, second * c + first * s, rest], -1)
    copy = x.clone()
    assert_same_gradients(adapter.apply_rotary(copy, cos, sin, offsets=3, out=copy), expected, (x,))


def test_a_gradient_that_does_not_exist_is_an_error(device):
    q, k, v = operands(device)
    out = adapter.attention_with_kvcache(q, k, v)  # inference needs no torch.no_grad()
    with pytest.raises(Unsupported, match="attention_with_kvcache has no backward pass"):
        out.sum().backward()
    slopes = torch.ones(4, device=device, requires_grad=True)
    with pytest.raises(Unsupported, match="none for alibi_slopes"):
        adapter.attention(q, k, v, alibi_slopes=slopes).sum().backward()
    (first,) = torch.autograd.grad(adapter.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(Unsupported, match="attention_backward has no backward pass"):
        first.sum().backward()
    lengths = torch.zeros(2, dtype=torch.int32, device=device)
    with pytest.raises(Unsupported, match="k requires grad, and append_kv has no backward"):
        adapter.append_kv(k, v, torch.zeros_like(k), torch.zeros_like(v), cache_seqlens=lengths)
    with pytest.raises(Unsupported, match=r"q requires grad.*aot_attention\.torch"):
        aot_attention.attention(q, k, v)


def test_a_models_gradients_have_their_tokens_outside_whatever_its_cache_did(device):
    q = random(device, 1, 2, 9, 64).requires_grad_()
    out = attend_heads_first(q, q, q.clone(), {}, order=None)
    with torch.no_grad():
        gradients = out.grad_fn.apply(torch.ones_like(out))[1:]
    assert len(gradients) == 3
    for gradient in gradients:
        assert gradient.transpose(1, 2).is_contiguous()
