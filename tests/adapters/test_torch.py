"""The torch adapter's operators: eagerly, traced and compiled."""

import inspect
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import aot_attention
import aot_attention.torch as adapter
from aot_attention import InvalidArgument, Unsupported
from aot_attention.torch._operator import OPERATORS, Operator

from .calls import CASES, listed
from .tensors import close, needs_torch, random, to_numpy, to_torch


@pytest.mark.parametrize("name", CASES)
def test_each_function_gives_the_plain_apis_bits_eagerly_and_compiled(device, name):
    case = CASES[name]
    function, options = case.of(adapter), case.options()
    case.assert_is_wrapped_in(adapter)

    def call(arrays):
        return function(**arrays, **options)

    for way in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        case.assert_as_the_plain_api(way(case.arrays(partial(to_torch, device=device))), to_numpy)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(device, name):
    case = CASES[name]
    operator = OPERATORS[case.function.replace(".", "_")]
    arguments = {**case.arrays(partial(to_torch, device=device)), **case.options()}
    flat = operator.schema.flatten(operator.schema.bind((), arguments))
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # torch's check for writes compares the arguments, which it cannot do in FP8.
    torch.library.opcheck(operator.op, flat, test_utils=checks + ["test_schema"] * (name != "fp8"))


def test_every_function_that_launches_is_in_both_adapters():
    jax_adapter = pytest.importorskip("aot_attention.jax")
    public = {name: getattr(aot_attention, name) for name in aot_attention.__all__}
    names = {n for n, f in public.items() if inspect.isfunction(f) and "._api." in f.__module__}
    assert names and names <= set(adapter.__all__) & set(jax_adapter.__all__)
    assert adapter.nsa.__all__ == jax_adapter.nsa.__all__ == aot_attention.nsa.__all__


def test_eager_inference_skips_the_operator(device, monkeypatch):
    monkeypatch.delattr(Operator, "call")
    q = random(device, 1, 5, 2, 64)
    expected = adapter.attention(q, q, q)
    with torch.no_grad():
        assert adapter.attention(q.requires_grad_(), q, v=q).equal(expected)


def test_autograd_sees_an_eager_write(device):
    x, weight = random(device, 2, 4, 2, 64), random(device, 1).requires_grad_()
    lengths = torch.zeros(2, dtype=torch.int32, device=device)
    for write in (
        lambda saved: adapter.attention(x, x, x, out=saved),
        lambda saved: adapter.append_kv(x, x, x.clone(), saved, cache_seqlens=lengths),
    ):
        saved = x.clone()
        loss = (weight * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        with torch.inference_mode():
            write(x.clone())


def test_vmap(device):
    q = random(device, 3, 1, 5, 2, 64)
    out = torch.vmap(lambda x: adapter.attention(x, x, x))(q)
    assert out[:, 0].equal(adapter.attention(*[q[:, 0]] * 3))


def test_one_graph_serves_every_length_and_batch(device):
    def call(q, k, offset, tables):
        q = adapter.apply_rotary(q, tables, tables, offsets=offset)
        return adapter.attention(q, k, k, causal=True, window=(k.shape[1] // 2, 0), return_lse=True)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    counts = set()  # A torch that restarts its first analysis counts that twice.
    for batch, queries, keys in [(3, 5, 9), (2, 70, 130), (5, 11, 7)]:
        q, k = random(device, batch, queries, 4, 64), random(device, batch, keys, 2, 64)
        arguments = q, k, keys + 3, random(device, 300, 16)
        for actual, expected in zip(compiled(*arguments), call(*arguments), strict=True):
            assert actual.equal(expected)
        counts.add(counter.frame_count)
    assert counts in ({1}, {2})


def decode_step(q, new, k_cache, v_cache, lengths):
    adapter.append_kv(new, new, k_cache, v_cache, cache_seqlens=lengths)
    return adapter.attention_with_kvcache(q, k_cache, v_cache, cache_seqlens=lengths + 1) * 2


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_decode_loop_under_inductor_and_cuda_graphs(device, mode):
    caches = [[torch.zeros(2, 64, 2, 64, device=device).bfloat16() for _ in "kv"] for _ in "ab"]
    for cache in caches[0]:
        torch._dynamo.mark_static_address(cache)
    compiled = torch.compile(decode_step, fullgraph=True, mode=mode)
    torch._dynamo.utils.counters.clear()
    for length in range(5):
        q, new = random(device, 2, 1, 4, 64), random(device, 2, 1, 2, 64)
        lengths = torch.full((2,), length, dtype=torch.int32, device=device)
        actual = compiled(q, new, *caches[0], lengths)
        assert actual.equal(decode_step(q, new, *caches[1], lengths))
    assert caches[0][0].equal(caches[1][0])
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@needs_torch("2.5")
def test_export_and_tracing_keep_the_operator(device):
    class Layer(torch.nn.Module):
        def forward(self, q):
            return adapter.attention(q, q, q, causal=True)

    q, longer = random(device, 1, 6, 2, 64), random(device, 1, 11, 2, 64)
    exported = torch.export.export(Layer(), (q,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    for traced in (exported.module(), make_fx(Layer())(q)):
        assert "aot_attention.attention" in traced.code
        assert traced(longer).equal(Layer()(longer))


@pytest.mark.parametrize("name", ["every_option", "varlen", "mla"])
def test_fake_and_meta_tensors_need_no_gpu(name):
    case = CASES[name]
    expected = [r.shape for r in listed(case.of(aot_attention.reference)(**case.arguments))]
    with FakeTensorMode() as mode:
        fakes = case.arrays(lambda a: torch.empty(a.shape, dtype=getattr(torch, a.dtype.name)))
        results = case.of(adapter)(**fakes, **case.options())
    assert [(r.shape, r.fake_mode) for r in results] == [(shape, mode) for shape in expected]
    metas = case.arrays(lambda array: to_torch(array, "meta"))
    assert [r.shape for r in case.of(adapter)(**metas, **case.options())] == expected


def test_destinations_are_written_when_compiled(device):
    q = random(device, 1, 6, 2, 64)
    expected = adapter.attention(q, q, q, return_lse=True)
    out, lse = map(torch.zeros_like, expected)
    call = torch.compile(lambda: adapter.attention(q, q, q, out=out, lse=lse), backend="aot_eager")
    assert call().equal(expected[0]) and out.equal(expected[0]) and lse.equal(expected[1])


def test_what_an_operator_cannot_do_is_refused(device):
    q = random(device, 1, 6, 2, 64).requires_grad_()
    for error, message, options in [
        (Unsupported, "workspace= is for eager calls", {"workspace": q}),
        (Unsupported, "stream= is for eager calls", {"stream": 0}),
        (InvalidArgument, "window must be a pair", {"window": 3}),
        (InvalidArgument, "out must be torch.bfloat16", {"out": q.detach().float()}),
        (InvalidArgument, "sinks must be a tensor", {"sinks": [1.0]}),
        (InvalidArgument, "softcap must be None or above zero", {"softcap": -1.0}),
    ]:
        with pytest.raises(error, match=message):
            adapter.attention(q, q, q, **options)
    with pytest.raises(TypeError, match="unknown or repeated argument casual"):
        adapter.attention(torch.nn.Parameter(q), q, q, casual=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(Unsupported, match="tangent"):
        adapter.attention(torch.autograd.forward_ad.make_dual(q.detach(), q.detach()), q, q)


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "mask", "options"),
    [
        ((2, 4, 20, 64), (2, 4, 37, 64), None, {"is_causal": True, "scale": 0.3}),
        ((2, 4, 20, 64), (2, 2, 37, 64), (20, 37), {"enable_gqa": True}),
        ((2, 4, 20, 64), (1, 1, 37, 64), (2, 1, 1, 37), {}),
        ((2, 1, 20, 64), (2, 3, 37, 64), None, {}),
        ((3, 2, 2, 9, 64), (2, 2, 16, 64), (3, 1, 1, 9, 16), {}),
        ((3, 9, 64), (3, 16, 64), (3, 9, 16), {}),
        ((9, 64), (16, 64), None, {"is_causal": True}),
    ],
)
def test_scaled_dot_product_attention_matches_torchs(device, q_shape, kv_shape, mask, options):
    if "enable_gqa" in options:
        pytest.importorskip("torch", minversion="2.5")
    q, k, v = (random(device, *shape) for shape in (q_shape, kv_shape, kv_shape))
    bias = mask and random(device, *mask, dtype=torch.float32)
    for given in (bias, bias > -1) if mask else (None,):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = functional.scaled_dot_product_attention(
                q.float(), k.float(), v.float(), given, **options
            )
        close(adapter.scaled_dot_product_attention(q, k, v, given, **options), expected)


def test_scaled_dot_product_attention_autocasts_compiles_and_refuses(device):
    q = random(device, 1, 4, 9, 64, dtype=torch.float32)
    compiled = torch.compile(adapter.scaled_dot_product_attention, fullgraph=True, backend="eager")
    with torch.autocast(device, torch.bfloat16):
        out = compiled(q, q, q)
    assert out.dtype == torch.bfloat16
    close(out, functional.scaled_dot_product_attention(q, q, q))
    with pytest.raises(InvalidArgument, match="dropout must be a number from 0 to below 1"):
        adapter.scaled_dot_product_attention(q, q, q, dropout_p=1.5)
    with pytest.raises(InvalidArgument, match="enable_gqa=True"):
        adapter.scaled_dot_product_attention(q, q[:, :2], q[:, :2])


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 17)])
def test_scaled_dot_product_attention_applies_a_causal_bias(device, make, diagonal):
    q, k, v = (random(device, 2, 2, length, 64) for length in (20, 37, 37))
    keep = torch.ones(20, 37, dtype=torch.bool, device=device).tril(diagonal)
    expected = functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), keep)
    close(adapter.scaled_dot_product_attention(q, k, v, make(20, 37)), expected)
    close(adapter.scaled_dot_product_attention(q.requires_grad_(), k, v, make(20, 37)), expected)
    with pytest.raises(InvalidArgument, match="leave out is_causal"):
        adapter.scaled_dot_product_attention(q, k, v, make(20, 37), is_causal=True)


def test_a_causal_bias_is_never_read_as_an_array(device):
    q = random(device, 1, 2, 9, 64)
    with pytest.raises(InvalidArgument, match=r"lengths of query and key are \(9, 9\)"):
        adapter.scaled_dot_product_attention(q, q, q, causal_lower_right(4, 9))
    q = aot_attention.to_device(to_numpy(q))
    with pytest.raises(InvalidArgument, match="CausalBias holds no values"):
        aot_attention.attention(q, q, q, bias=causal_upper_left(2, 2))


def test_scaled_dot_product_attention_takes_a_tensor_as_its_scale(device):
    call = partial(adapter.scaled_dot_product_attention, *[random(device, 1, 2, 9, 64)] * 3)
    assert call(scale=torch.tensor(0.25, device=device)).equal(call(scale=0.25))
