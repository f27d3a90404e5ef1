"""Arrays that have `__cuda_array_interface__` alone, as numba's do, and DeviceArray's own."""

import numpy as np
import pytest
from probing import zeros

import aot_attention
from aot_attention import DeviceArray, InvalidArgument, Unsupported, reference, to_device, view
from aot_attention._arrays.device_array import allocate


class Bare:
    def __init__(self, array, **changes):
        self.array, self.shape = array, array.shape
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def test_attention_reads_and_writes_them(rng):
    host = rng.standard_normal((1, 9, 2, 64)).astype(np.float16)
    q, out = Bare(to_device(host), strides=None), to_device(np.zeros_like(host))
    halves = view(Bare(view(q.array, "uint16")), "float16")
    assert type(aot_attention.attention(q, q, q)) is DeviceArray
    aot_attention.attention(q, halves, q, out=Bare(out))
    np.testing.assert_allclose(out.numpy(), reference.attention(host, host, host), atol=5e-3)
    assert aot_attention.explain(aot_attention.attention, q, q, q).kernels
    with pytest.raises(InvalidArgument, match="out is read-only"):
        aot_attention.attention(q, q, q, out=Bare(out, data=(out._address, True)))


def test_their_layout_and_stream_are_obeyed(probe, driver):
    array, own = zeros(24)._as_strided((3, 4), (8, 2), 1), driver.new_stream()

    def waits(theirs, ours):
        driver.forget_calls()
        probe(Bare(array, stream=theirs, data=(array._address, True)), stream=ours)
        return driver.names().count("cuStreamWaitEvent")

    assert [waits(None, own), waits(1, None), waits(own, own)] == [0, 0, 0]
    assert [waits(own, None), waits(1, own)] == [1, 1]
    assert probe.planned[0].arrays["x"] == ((3, 4), (8, 2), "float16", 2)
    assert driver.launches[-1].arguments["x"] == array._address


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"typestr": "<V2"}, InvalidArgument, "aot_attention.view"),
        ({"typestr": ">f2"}, InvalidArgument, "no native number"),
        ({"strides": (3,)}, InvalidArgument, "not whole elements"),
        ({"data": (8, False)}, InvalidArgument, "does not point to GPU memory"),
        ({"mask": object()}, Unsupported, "masked array"),
    ],
)
def test_what_cannot_be_read_is_refused(probe, changes, error, message):
    with pytest.raises(error, match=message):
        probe(Bare(zeros(8), **changes))


def test_a_device_array_describes_itself(driver):
    for dtype in ("bool", "uint8", "int32", "float16", "complex128"):
        host = np.zeros((2, 3), dtype)
        array = to_device(host)
        assert array.__cuda_array_interface__ == {
            "shape": (2, 3), "typestr": host.dtype.str, "strides": host.strides,
            "data": (array._address, False), "stream": 1, "version": 3,
        }  # fmt: skip
    assert not hasattr(to_device(host.real, "bfloat16"), "__cuda_array_interface__")
    array = allocate((2,), "float32", 0, driver.new_stream())
    driver.forget_calls()
    assert array.__cuda_array_interface__["stream"] == 1 and "cuCtxSynchronize" in driver.names()


@pytest.mark.gpu
def test_numba_takes_and_gives_the_interface(rng):
    cuda = pytest.importorskip("numba.cuda")
    host, stream = rng.standard_normal((1, 18, 2, 64)).astype(np.float16), cuda.stream()
    whole = cuda.to_device(host, stream=stream)
    q, given = whole[:, ::2], cuda.device_array((1, 9, 2, 64), np.float16, stream=stream)
    expected = reference.attention(host[:, ::2], host, host)
    made = cuda.as_cuda_array(aot_attention.attention(q, whole, whole))
    aot_attention.attention(Bare(q), Bare(whole), Bare(whole), out=Bare(given), stream=stream)
    for out in (made.copy_to_host(), given.copy_to_host(stream=stream)):
        stream.synchronize()
        np.testing.assert_allclose(out, expected, atol=5e-3)


@pytest.mark.gpu
def test_cupy_takes_and_gives_the_interface(rng):
    cupy = pytest.importorskip("cupy")
    host = rng.standard_normal((1, 9, 2, 64)).astype(np.float16)
    q = Bare(cupy.asarray(host))
    out = cupy.asarray(aot_attention.attention(q, q, q))
    np.testing.assert_allclose(out.get(), reference.attention(host, host, host), atol=5e-3)
