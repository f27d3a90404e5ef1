"""Torch tensors on a real GPU: allocation, streams, threads, graphs and gradients."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import aot_attention
from aot_attention import DeviceArray, InvalidArgument, Unsupported, _native
from aot_attention._arrays.frameworks import describe_type

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
SLOW_CYCLES = 100_000_000  # about 50 ms


def operands(length=200, batch=2):
    generator = torch.Generator("cuda").manual_seed(length)
    shape = (3, batch, length, 4, 128)
    return torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16).unbind()


def assert_right(out, q, k, v):
    heads_first = [tensor.double().transpose(1, 2) for tensor in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)
    torch.testing.assert_close(out.double(), expected, atol=2e-2, rtol=0)


class Foreign:
    """A producer that the package has never heard of."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_results_are_dense_tensors_from_torchs_allocator():
    q, k, v = operands()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    before = torch.cuda.memory_allocated()
    out, lse = aot_attention.attention(q, k, v, return_lse=True)
    assert torch.cuda.memory_allocated() >= before + out.nbytes + lse.nbytes
    assert (type(out), out.dtype, out.is_contiguous()) == (torch.Tensor, torch.bfloat16, True)
    assert (lse.dtype, lse.shape) == (torch.float32, (2, 4, 200))
    assert_right(out, q, k, v)


def test_out_may_be_a_slice_beside_the_inputs():
    q, k, v = operands()
    stacked = torch.stack([q, k, v, torch.full_like(q, torch.nan)], dim=2)
    *inputs, out = stacked.unbind(2)
    assert aot_attention.attention(*inputs, out=out) is out
    assert_right(out, q, k, v)
    with pytest.raises(InvalidArgument, match="out is written, but overlaps v"):
        aot_attention.attention(*inputs, out=inputs[2])


@pytest.mark.parametrize("given_as", ["current", "object", "handle"])
def test_the_call_waits_for_a_slow_producer_on_its_stream(given_as):
    q, k, v = operands()
    late, side = torch.full_like(q, torch.nan), torch.cuda.Stream()
    aot_attention.attention(late, k, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        late.copy_(q)
        if given_as == "current":
            out = aot_attention.attention(late, k, v)
    if given_as != "current":
        stream = side if given_as == "object" else side.cuda_stream
        out = aot_attention.attention(late, k, v, stream=stream)
    side.synchronize()
    assert_right(out, q, k, v)
    (segment,) = (
        segment
        for segment in torch.cuda.memory_snapshot()
        if 0 <= out.data_ptr() - segment["address"] < segment["total_size"]
    )
    assert segment["stream"] == side.cuda_stream


def test_a_warm_call_does_not_wait_for_the_gpu():
    q, k, v = operands()
    used = torch.tensor([200, 77], device="cuda", dtype=torch.int32)
    aot_attention.attention(q, k, v, seqused_k=used)
    torch.cuda._sleep(10 * SLOW_CYCLES)
    aot_attention.attention(q, k, v, seqused_k=used)
    assert not torch.cuda.current_stream().query()


def test_two_streams_interleaved_give_the_serial_results():
    problems = [[tensor * factor for tensor in operands(900)] for factor in (1, -1)]
    used = torch.tensor([900, 333], device="cuda", dtype=torch.int32)
    serial = [aot_attention.attention(*problem, seqused_k=used) for problem in problems]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    outs = [
        aot_attention.attention(*problems[i % 2], seqused_k=used, stream=streams[i % 2])
        for i in range(100)
    ]
    torch.cuda.synchronize()
    assert all(torch.equal(out, serial[i % 2]) for i, out in enumerate(outs))


def test_new_threads_have_no_context_and_work():
    problems = [operands(length) for length in range(60, 68)]
    outs = [torch.empty_like(problem[0]) for problem in problems]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x, out: aot_attention.attention(*x, out=out), problems, outs))
    for problem, out in zip(problems, outs, strict=True):
        assert_right(out, *problem)


def test_a_graph_replays_with_new_values_and_lengths():
    q, k, v = operands()
    used = torch.tensor([1, 1], device="cuda", dtype=torch.int32)
    graph = torch.cuda.CUDAGraph()
    _native.forget_plans()
    with torch.cuda.graph(graph):
        out = aot_attention.attention(q, k, v, seqused_k=used)
    for length in (200, 35):
        q.neg_()
        used.fill_(length)
        graph.replay()
        assert_right(out, q, k[:, :length], v[:, :length])


def test_a_gradient_is_never_dropped_silently():
    q, k, v = operands()
    weight = torch.nn.Parameter(k.clone())
    for _ in range(2):
        with pytest.raises(Unsupported, match=r"k requires grad.*aot_attention\.torch.*detach"):
            aot_attention.attention(q, weight, v)
        with torch.no_grad():
            assert_right(aot_attention.attention(q, weight, v), q, k, v)
    with torch.inference_mode():
        assert_right(aot_attention.attention(weight, k, v), k, k, v)


def test_tensors_with_no_gpu_memory_are_refused_by_name():
    q, k, v = operands()
    with pytest.raises(InvalidArgument, match=r"v is in host memory.*to_device"):
        aot_attention.attention(q, k, v.cpu().pin_memory())
    with pytest.raises(InvalidArgument, match=r"^k "):
        aot_attention.attention(q, k.to_sparse(), v)


def test_a_lazily_negated_tensor_is_refused():
    sinks = torch.ones(4, device="cuda", dtype=torch.complex64).conj().imag
    with pytest.raises(InvalidArgument, match=r"sinks\.resolve_neg"):
        aot_attention.attention(*operands(), sinks=sinks)
    q, k, v = operands()
    with pytest.raises(InvalidArgument, match=r"v\.resolve_neg"):
        aot_attention.attention(q, k, torch._neg_view(v))


@pytest.mark.parametrize("change", [{}, {"_sees_one_gpu": False}, {"_empty_on_current_gpu": None}])
def test_every_way_to_allocate_gives_an_ordinary_tensor(monkeypatch, change):
    q, k, v = operands()
    for name, value in change.items():
        monkeypatch.setattr(describe_type(torch.Tensor)[1], name, value)
    _native.forget_plans()
    out, side = aot_attention.attention(q, k, v), torch.cuda.Stream()
    assert_right(out, q, k, v)
    assert not out.is_inference()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
    out.record_stream(side)
    address = out.data_ptr()
    del out
    assert aot_attention.attention(q, k, v).data_ptr() != address


def test_a_torch_from_before_the_exchange_api():
    older = type("Older", (torch.Tensor,), {"__dlpack_c_exchange_api__": None})
    q, k, v = operands()
    with torch.no_grad():
        out = aot_attention.attention(q.as_subclass(older).requires_grad_(), k, v)
    assert_right(out, q, k, v)
    cache = k.to(torch.float8_e4m3fn)
    old_cache = cache.as_subclass(older)
    decode = aot_attention.attention_with_kvcache
    assert decode(q[:, :1], old_cache, old_cache).equal(decode(q[:, :1], cache, cache))


def test_a_tensor_beside_another_librarys_first_array_is_waited_for():
    q, k, v = operands()
    first, late = (
        aot_attention.to_device(q.float().cpu(), "bfloat16"),
        torch.full_like(k, torch.nan),
    )
    aot_attention.attention(first, late, v).numpy()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        late.copy_(k)
        out = aot_attention.attention(first, late, v)
        assert_right(torch.from_dlpack(out), q, k, v)


def test_an_unknown_producer_is_waited_for_and_gets_a_device_array():
    q, k, v = operands()
    late = torch.full_like(q, torch.nan)
    aot_attention.attention(*map(Foreign, (late, k, v))).numpy()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        late.copy_(q)
        out = aot_attention.attention(*map(Foreign, (late, k, v)))
        assert type(out) is DeviceArray
        assert_right(torch.from_dlpack(out), q, k, v)


def test_a_view_allocates_from_its_bases_framework():
    q, k, v = operands()
    viewed = aot_attention.view(q.view(torch.int16), "bfloat16")
    out = aot_attention.attention(viewed, k, v)
    assert out.dtype == torch.bfloat16
    assert_right(out, q, k, v)
    assert torch.equal(torch.from_dlpack(viewed), q)


def test_an_empty_batch_has_null_pointers():
    q, k, v = operands(batch=0)
    assert aot_attention.attention(q, k, v).shape == q.shape
