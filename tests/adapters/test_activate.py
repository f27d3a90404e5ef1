"""torch's own scaled_dot_product_attention, sent to the kernels."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import aot_attention.torch as adapter

from .tensors import close, needs_torch, random


def with_gradients(function, *tensors):
    inputs = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*inputs)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return out, *torch.autograd.grad(out, inputs, weights.to(out))


LAYOUTS = {
    "heads_first": lambda device: random(device, 2, 2, 9, 64),
    "tokens_first": lambda device: random(device, 2, 9, 2, 64).transpose(1, 2),
    "sequence_first": lambda device: random(device, 9, 2, 2, 64).permute(1, 2, 0, 3),
    "fused": lambda device: random(device, 2, 9, 3, 2, 64).permute(2, 0, 3, 1, 4)[0],
    "three_axes": lambda device: random(device, 2, 9, 64),
}


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_gradients_and_layouts_are_torchs(device, active, layout, is_masked):
    inputs = [LAYOUTS[layout](device) for _ in "qkv"]
    mask = (random(device, 9, 9) > 0).fill_diagonal_(True) if is_masked else None
    call = partial(sdpa, attn_mask=mask, is_causal=not is_masked, scale=0.1)
    expected, strides = with_gradients(call, *[t.float() for t in inputs]), call(*inputs).stride()
    with active() as activation:
        actual = with_gradients(call, *inputs)
        with torch.inference_mode():
            inferred = call(*inputs)
    assert (activation.served, activation.left) == (2, {})
    assert actual[0].stride() == inferred.stride() == strides and inferred.equal(actual[0])
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize("kv_heads", [2, 1])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads_first", "tokens_first"])
@pytest.mark.parametrize(
    ("dtype", "dim", "tolerance"), [(torch.float32, 64, 2e-5), (torch.bfloat16, 512, 4e-2)]
)
def test_float32_and_wide_heads(device, active, dtype, dim, tolerance, order, kv_heads):
    drawn = [random(device, 1, heads, 9, dim, dtype=dtype) for heads in (2, kv_heads, kv_heads)]
    inputs = [tensor.permute(order).contiguous().permute(order) for tensor in drawn]
    call = partial(sdpa, is_causal=True, enable_gqa=True)
    expected, strides = with_gradients(call, *[t.double() for t in inputs]), call(*inputs).stride()
    with active() as activation:
        actual = with_gradients(call, *inputs)
    assert (activation.served, activation.left) == (1, {})
    assert actual[0].stride()[1:] == strides[1:]
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, tolerance)


def test_grouped_heads_other_widths_and_a_masks_gradient(device, active):
    shapes = (1, 4, 5, 64), (1, 2, 16, 64), (1, 2, 16, 32), (1, 4, 5, 16)
    inputs, call = [random(device, *shape) for shape in shapes], partial(sdpa, enable_gqa=True)
    expected = with_gradients(call, *[tensor.float() for tensor in inputs])
    with active() as activation:
        for ours, theirs in zip(with_gradients(call, *inputs), expected, strict=True):
            close(ours, theirs, 4e-2)
    assert activation.served == 1


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_graph_has_our_kernels_and_torchs_layout(device, active, backend):
    def call(q, k, v):
        return sdpa(q, k, v, is_causal=True).view(-1, *q.shape[2:])

    inputs = [random(device, 2, 2, 9, 64) for _ in "qkv"]
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
    with active() as activation:
        expected = with_gradients(call, *inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trained:
            actual = with_gradients(compiled, *inputs)
        with torch.inference_mode():
            compiled(*inputs)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
                assert compiled(*inputs).equal(expected[0])
        wide = [tensor.double() for tensor in inputs]
        close(compiled(*wide), expected[0])
    assert "aot_attention::attention_backward" in {event.name for event in trained.events()}
    assert "aot_attention::attention" in {event.name for event in run.events()}
    assert len(activation.left) == 1
    for ours, theirs in zip(actual, expected, strict=True):
        close(ours, theirs, 1e-2)


@pytest.mark.parametrize("is_training", [False, True])
def test_multihead_attention(device, active, is_training):
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=device).train(is_training)
    x = random(device, 2, 9, 128)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)

    def call(x):
        return layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    expected = call(x.float())
    with active() as activation, torch.set_grad_enabled(is_training):
        with torch.autocast(device, torch.bfloat16):
            close(call(x.float()), expected)
        layer.bfloat16()
        close(call(x), expected)
    assert activation.served == 2 and torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
)
def test_multihead_attention_with_masks_and_dropout(device, active, backend):
    """With one-hot values and projections that change nothing, the output is the weights."""
    layer = torch.nn.MultiheadAttention(64, 1, dropout=0.5, bias=False, batch_first=True)
    layer.in_proj_weight.data, layer.out_proj.weight.data = (
        torch.eye(64).repeat(3, 1),
        torch.eye(64),
    )
    layer.to(device, torch.bfloat16)
    x, values = random(device, 2, 64, 64) / 2, torch.eye(64).expand(2, -1, -1).to(device).bfloat16()
    future = torch.ones(64, 64, dtype=torch.bool, device=device).triu(1)
    padding = torch.arange(64, device=device) >= torch.tensor([[64], [40]], device=device)

    def call(values):
        masks = {"key_padding_mask": padding, "attn_mask": future}
        return layer(x, x, values, **masks, need_weights=False)[0]

    layer.eval()
    weights = call(values)
    layer.train()
    with active() as activation:
        function = torch.compile(call, fullgraph=True, backend=backend) if backend else call
        out, again = function(values.requires_grad_()), function(values)
        [gradient] = torch.autograd.grad(out.sum(), values)
    assert activation.served and not activation.left and not out.equal(again)
    assert 0.45 < (out != 0).sum() / (weights != 0).sum() < 0.55
    close(out, 2 * weights * (out != 0))
    close(gradient[..., 0], out.sum(1))


def test_what_is_not_served_stays_with_torch_and_is_counted(device, active):
    q, wide = random(device, 1, 2, 9, 64), random(device, 1, 1, 3, 1024)

    def in_math():
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(q, q, q)

    def drop_all():
        # cuDNN raises for this rate, but leaves float32 to the math back end.
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
            return sdpa(*[q.float()] * 3, dropout_p=1.0)

    calls = {
        "dropout": drop_all,
        "float64": lambda: sdpa(*[q.double()] * 3),
        "1024": lambda: sdpa(wide, wide, wide),
        "fused kernels off": in_math,
        "torch.func": lambda: torch.func.grad(lambda x: sdpa(x, q, q).sum())(q),
    }
    for reason, call in calls.items():
        torch.manual_seed(0)
        expected = call()
        with active() as activation:
            torch.manual_seed(0)
            assert call().equal(expected)
        assert "0 served, 1 left with torch" in str(activation) and reason in str(activation)
    with active(), pytest.raises(RuntimeError, match="same dtype"):
        sdpa(q, q.half(), q)


@needs_torch("2.9")
def test_host_tensors_stay_with_torch():
    q = random("cpu", 1, 2, 9, 64)
    with adapter.activate() as activation:
        sdpa(q, q, q)
    assert activation.left == {"the tensors are on cpu, not on a CUDA GPU": 1}


def test_activations_nest_and_end(device, active):
    q, tag = random(device, 1, 1, 3, 64), torch.compiler.config.cache_key_tag
    with active() as outer:
        inner = active()
        sdpa(q, q, q)
        inner.remove()
        inner.remove()
        sdpa(q, q, q)
        assert torch.compiler.config.cache_key_tag != tag
    out = sdpa(q.requires_grad_(), q, q)
    assert (inner.served, outer.served) == (1, 2) and "ScaledDotProduct" in out.grad_fn.name()
    assert torch.compiler.config.cache_key_tag == tag


def test_a_result_is_freed_with_no_backward_pass(device, active):
    q = random(device, 1, 2, 3, 64).requires_grad_()
    with active():
        storage = weakref.ref(sdpa(q, q, q).untyped_storage())
    gc.collect()
    assert storage() is None
