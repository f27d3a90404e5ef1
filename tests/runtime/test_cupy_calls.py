"""CuPy arrays on a real GPU, alone and beside other frameworks' arrays."""

import numpy as np
import pytest

import aot_attention
from aot_attention import InvalidArgument, reference

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def host():
    return np.random.default_rng(0).standard_normal((3, 2, 150, 4, 128)).astype(np.float16)


def assert_right(out, q, k, v, **options):
    expected = reference.attention(q, k, v, **options)
    np.testing.assert_allclose(out.astype(np.float64), expected, atol=2e-2)


def keep_busy(cupy, stream):
    """Clears a gigabyte many times: tens of milliseconds, with no kernel to compile."""
    memory = cupy.cuda.alloc(2**30)
    for _ in range(100):
        memory.memset_async(0, 2**30, stream)
    return memory


def test_results_are_cupy_arrays(cupy, host):
    out, lse = aot_attention.attention(*cupy.asarray(host), return_lse=True)
    assert (type(out), out.dtype, type(lse)) == (cupy.ndarray, np.float16, cupy.ndarray)
    assert_right(out.get(), *host)


def test_negative_strides(cupy, host):
    q, k, v = cupy.asarray(host)
    out = aot_attention.attention(q[:, ::-1], k, v[..., ::-1])
    assert_right(out.get(), host[0][:, ::-1], host[1], host[2][..., ::-1])


def test_bfloat16_through_a_view(cupy, host):
    rounded = host.astype(pytest.importorskip("ml_dtypes").bfloat16)
    arrays = [aot_attention.view(cupy.asarray(x.view(np.uint16)), "bfloat16") for x in rounded]
    out = aot_attention.attention(*arrays)
    stored = out if isinstance(out, cupy.ndarray) else out.base
    assert_right(stored.get().view(rounded.dtype), *rounded)


@pytest.mark.parametrize("is_current", [True, False])
def test_the_call_waits_for_a_slow_producer_on_its_stream(cupy, host, is_current):
    q, k, v = cupy.asarray(host)
    late, side = cupy.asarray(np.full_like(host[0], np.nan)), cupy.cuda.Stream(non_blocking=True)
    aot_attention.attention(late, k, v)
    cupy.cuda.Device().synchronize()
    _held = keep_busy(cupy, side)
    late.data.copy_from_device_async(q.data, q.nbytes, side)
    if is_current:
        with side:
            out = aot_attention.attention(late, k, v)
    else:
        out = aot_attention.attention(late, k, v, stream=side)
    side.synchronize()
    assert_right(out.get(), *host)


def test_a_capture_asks_for_the_callers_buffers(cupy, host):
    q, k, v = cupy.asarray(host)
    used, out = cupy.asarray(np.array([1, 1], np.int32)), cupy.empty_like(q)
    size = aot_attention.explain(aot_attention.attention, q, k, v, seqused_k=used).workspace_bytes
    workspace = cupy.empty(size, np.uint8)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(InvalidArgument, match="out=, lse= and workspace="):
                aot_attention.attention(q, k, v, seqused_k=used, out=out)
            aot_attention.attention(q, k, v, seqused_k=used, out=out, workspace=workspace)
        finally:
            graph = stream.end_capture()
        lengths = np.array([150, 41], np.int32)
        used.set(lengths)
        graph.launch(stream)
        assert_right(out.get(), *host, seqused_k=lengths)


def test_another_frameworks_stream_is_waited_for(cupy, host):
    torch = pytest.importorskip("torch")
    q, k, v = cupy.asarray(host)
    source = torch.from_dlpack(k)
    late = torch.full_like(source, torch.nan)
    torch.cuda._sleep(1)
    aot_attention.attention(q, late, v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(source)
        out = aot_attention.attention(q, late, v)
    assert_right(out.get(), *host)
    mixed = aot_attention.attention(source, q, aot_attention.to_device(host[2]))
    assert_right(mixed.cpu().numpy(), host[1], host[0], host[2])


def test_cupy_takes_a_device_array(cupy, host):
    np.testing.assert_array_equal(cupy.from_dlpack(aot_attention.to_device(host)).get(), host)


def test_cupy_takes_a_jax_array(cupy, host, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    arrays = [jax.device_put(x) for x in host]
    assert_right(aot_attention.attention(*map(cupy.from_dlpack, arrays)).get(), *host)
