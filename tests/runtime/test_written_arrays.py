"""Results, the workspace, and the arrays that a call may write."""

import itertools

import numpy as np
import pytest
from probing import Probe, Sliceable, launch, zeros

from aot_attention import DeviceArray, InvalidArgument
from aot_attention._plan import Address
from device_views import DeviceView

S = np.s_


def test_results_come_back_in_order_and_given_ones_as_they_were(probe, driver):
    probe.results = ("unlisted", "out", "extra")
    probe.steps = lambda call: [launch(call, x=Address("unlisted"), out=Address("extra"))]
    out = zeros(3)
    unlisted, returned, extra = probe(zeros(8), out=out)
    assert returned is out
    assert (type(extra), extra.shape, extra.dtype) == (DeviceArray, (4,), "float32")
    seen = driver.launches[0].arguments
    assert (seen["x"], seen["out"]) == (unlisted._address, extra._address)


def test_a_read_only_array_is_refused_even_with_a_cached_plan(probe, driver):
    x, host = zeros(8), np.zeros(8, np.float16)
    probe(DeviceView(host, read_only=True), out=x)
    probe(x, out=DeviceView(host))
    with pytest.raises(InvalidArgument, match="out is read-only"):
        probe(x, out=DeviceView(host, read_only=True))
    assert len(driver.launches) == 2


def test_overlap_is_refused_even_with_a_cached_plan(probe, driver):
    buffer = Sliceable(64)
    probe(buffer[:16], out=buffer[16:32], extra=buffer[32:48])
    with pytest.raises(InvalidArgument, match="out is written, but overlaps x"):
        probe(buffer[:16], out=buffer[8:24], extra=buffer[32:48])
    with pytest.raises(InvalidArgument, match="out is written, but overlaps extra"):
        probe(buffer[:16], out=buffer[16:32], extra=buffer[24:40])
    with pytest.raises(InvalidArgument, match="extra is written, but overlaps x"):
        probe(buffer[:16], out=buffer[16:32], extra=buffer[:16])
    assert (len(probe.planned), len(driver.launches)) == (1, 1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (S[:, :, 0], S[:, :, 1]),
        (S[..., :48], S[..., 48:]),
        (S[..., ::2], S[..., 1::2]),
        (S[:, ::2], S[::-1, 1::4]),
        (S[:, :0], S[:]),
    ],
)
def test_interleaved_slices_are_accepted(probe, driver, first, second):
    buffer = Sliceable(3, 1000, 2, 4, 64)
    probe(buffer[first], out=buffer[second])
    probe(zeros(8), out=buffer[first], extra=buffer[second])
    assert len(driver.launches) == 2


def test_slices_of_a_huge_cache_are_told_apart(probe):
    storage = zeros(8)
    shape, strides = (2**22, 16, 8, 128), (2**15, 2**11, 2**7, 1)
    k, v, shifted = (storage._as_strided(shape, strides, start) for start in (0, 2**10, 2**10 + 1))
    probe(k, out=v)
    with pytest.raises(InvalidArgument, match="overlaps x"):
        probe(k, out=shifted)


def test_in_place_allows_the_very_same_view_alone(probe):
    rotate, buffer = Probe(in_place=(("out", "x"),)), Sliceable(4, 8)
    out = buffer[:3]
    assert rotate(buffer[:3], out=out) is out
    for other in (buffer[1:], buffer[2::-1], buffer[:3, :4]):
        with pytest.raises(InvalidArgument, match="overlaps x: pass the very same view"):
            rotate(other, out=out)
    with pytest.raises(InvalidArgument, match="overlaps y"):
        rotate(zeros(3, 8), y=out, out=out)


def test_overlap_agrees_with_listing_every_byte(probe):
    rng, storage = np.random.default_rng(0), zeros(8)
    probe.steps = lambda call: []

    def draw():
        rank, item = rng.integers(0, 4), int(rng.choice([1, 2, 4]))
        shape, strides = rng.integers(1, 5, rank).tolist(), rng.integers(-9, 10, rank).tolist()
        offset = int(rng.integers(0, 6))
        starts = [offset + np.dot(index, strides) for index in np.ndindex(*shape)]
        places = [start * item + byte for start, byte in itertools.product(starts, range(item))]
        return storage._as_dtype(f"uint{8 * item}")._as_strided(shape, strides, offset), places

    outcomes = []
    for _ in range(1500):
        (x, read), (out, written) = draw(), draw()
        wanted = "overlaps x" if set(read) & set(written) else "fine"
        wanted = "overlap one another" if len(set(written)) < len(written) else wanted
        try:
            probe(x, out=out)
            outcome = "fine"
        except InvalidArgument as error:
            outcome = str(error)
        assert wanted in outcome, (x.shape, x._strides, out.shape, out._strides)
        outcomes.append(wanted)
    assert min(map(outcomes.count, ("fine", "overlaps x", "overlap one another"))) > 100


def test_a_broadcast_array_may_be_read_but_not_written(probe):
    stretched = zeros(8)._as_strided((2, 8), (0, 1))
    probe(stretched)
    with pytest.raises(InvalidArgument, match="out is written, but its elements overlap"):
        probe(zeros(8), out=stretched)


def test_empty_arrays_may_have_null_pointers(probe, driver):
    probe(zeros(0, 8), out=zeros(0, 8), workspace=zeros(0))
    assert [driver.launches[0].arguments[name] for name in ("x", "out")] == [0, 0]


def test_the_callers_workspace_is_used_whatever_its_dtype(probe, driver):
    probe.workspace_bytes = 64
    probe.steps = lambda call: [launch(call, x=Address("workspace", 32))]
    x, out = zeros(8), zeros(8)
    transposed = zeros(32)._as_strided((8, 1, 4), (1, 99, 8))
    for workspace in (zeros(8, dtype="int64"), zeros(100, dtype="uint8"), transposed):
        driver.forget_calls()
        probe(x, out=out, workspace=workspace)
        assert driver.launches[0].arguments["x"] == workspace._address + 32
        assert not any(name.startswith("cuMemAlloc") for name in driver.names())


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (S[:31], "has 62 bytes, but this call needs 64"),
        (S[::2], "must be dense"),
        (S[39::-1], "must be dense"),
        (S[1:], "must start at a multiple of 16 bytes"),
    ],
)
def test_an_unfit_workspace_is_refused(probe, driver, index, message):
    probe.workspace_bytes = 64
    with pytest.raises(InvalidArgument, match=f"workspace {message}"):
        probe(zeros(8), workspace=Sliceable(128)[index])
    assert not driver.launches
