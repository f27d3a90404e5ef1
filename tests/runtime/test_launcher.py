"""What reaches the driver when a plan runs."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from probing import launch, zeros

from aot_attention import DriverError, Error, InvalidArgument, Unsupported, _native
from aot_attention._arrays.device_array import allocate
from aot_attention._launch import driver as _driver
from aot_attention._launch.encoding import encode
from aot_attention._plan import Address, Clear, Plan, Scalar, TensorMap
from stand_in import GPUS, H100, Status


def test_every_kind_of_parameter_arrives(probe, driver):
    values = {"x": Address("x", -32), "count": -(2**31), "stride": 2**40 + 3, "factor": 0.25}
    probe.steps = lambda call: [launch(call, grid=(2**31 - 1, 3, 2), unused=1, **values)]
    x = zeros(8)
    out = probe(x, scale=-1.5)
    (seen,) = driver.launches
    assert (seen.name, seen.grid, seen.block) == ("plain", (2**31 - 1, 3, 2), (96, 1, 1))
    expected = {**values, "map": 0, "x": x._address - 32, "out": out._address, "scale": -1.5}
    assert seen.arguments == expected


@pytest.mark.parametrize(("element_bytes", "swizzle"), [(1, 0), (2, 32), (4, 64), (2, 128)])
@pytest.mark.parametrize("rank", [1, 2, 5])
def test_tensor_maps_follow_the_arrays(probe, driver, rank, element_bytes, swizzle):
    dims, box = (64, 2**31 + 1, 3, 4, 5)[:rank], (32 // element_bytes, 8, 1, 2, 1)[:rank]
    strides = (2**36, 0, 256, 16)[: rank - 1]
    tiled = TensorMap(Address("x", -256), element_bytes, dims, strides, box, swizzle)
    probe.steps = lambda call: [launch(call, map=tiled)]
    for x in [zeros(8), zeros(8)]:
        probe(x)
        seen = driver.launches[-1].arguments["map"]
        wanted = (x._address - 256, f"u{8 * element_bytes}", dims, strides, box, swizzle, False)
        assert bytes(seen) == bytes(type(seen)(*wanted, is_large=rank > 1))
    promotions = [c.arguments[10] for c in driver.calls if c.name == "cuTensorMapEncodeTiled"]
    assert (promotions, len(probe.planned)) == ([2], 1)


def test_only_a_kernel_that_waits_is_launched_early(probe, driver):
    probe.steps = lambda call: [launch(call), launch(call, "waiting", (4, 1, 1), cluster=2)]
    probe(zeros(8))
    seen = [(x.dependent, x.cluster, x.shared_bytes) for x in driver.launches]
    assert seen == [(False, (1, 1, 1), 0), (True, (2, 1, 1), 150_000)]


def test_clears_run_in_order_and_empty_steps_are_dropped(probe, driver):
    probe.steps = lambda call: [
        Clear(Address("out", 4), 6),
        Clear(Address("out"), 0),
        launch(call, "waiting", grid=(0, 1, 1)),
        launch(call),
    ]
    out = zeros(8)
    driver.memory.span(out._address, 16)[:] = 0x3C
    probe(zeros(8), out=out)
    work = [name for name in driver.names() if name.startswith(("cuMemset", "cuLaunch"))]
    assert work == ["cuMemsetD8Async", "cuLaunchKernelEx"]
    assert (out.numpy() == 0).nonzero()[0].tolist() == [2, 3, 4]


def test_a_warm_call_makes_two_driver_calls(probe, driver):
    x, out = zeros(8), zeros(8)
    with _driver.context(0):
        probe(x, out=out)
        driver.forget_calls()
        probe(x, out=out)
        assert driver.names() == ["cuCtxGetCurrent", "cuLaunchKernelEx"]


def test_kernels_load_once_and_only_when_needed(probe, driver):
    before = _driver.launched_kernels()
    probe(zeros(8))
    probe(zeros(9))
    assert driver.names().count("cuLibraryLoadData") == 1
    assert [kernel.name for kernel in _driver.launched_kernels() - before] == ["plain"]


def test_the_encoding_depends_on_no_address(probe):
    probe(zeros(8))
    probe(zeros(9))
    first, second = (
        encode(Plan((launch(call),), {}, 0), {"x": 0, "out": 1}, {}) for call in probe.planned
    )
    assert first == second
    assert bytes.fromhex(launch(probe.planned[0]).kernel.sha256) in first


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ({"count": 2**31}, Unsupported, "count would be 2147483648, which does not fit in i32"),
        ({"stride": -(2**63) - 1}, Unsupported, "stride would be .* i64"),
        ({"count": 1.0}, Error, "count is of type i32"),
        ({"count": Address("x")}, Error, "count is of type i32"),
        ({"x": 4096}, Error, "x is of type address"),
        ({"x": Address("y")}, Error, "x refers to y, which the call lacks"),
        ({"scale": Scalar("scale")}, Error, "scale refers to scale, which the call lacks"),
        ({"grid": (1, 65536, 1)}, Unsupported, r"grid of \(1, 65536, 1\)"),
        ({"map": TensorMap(Address("x"), 2, (8, 8), (), (8, 8), 0)}, Error, "cannot launch plain"),
        ({"map": TensorMap(Address("x", 2), 2, (8,), (), (8,), 0)}, DriverError, "tensor map 0"),
    ],
)
def test_a_fault_in_a_later_step_stops_the_first(probe, driver, fault, kind, message):
    probe.steps = lambda call: [Clear(Address("out"), 4), launch(call), launch(call, **fault)]
    with pytest.raises(kind, match=message):
        probe(zeros(8))
    assert not {"cuLaunchKernelEx", "cuMemsetD8Async"} & set(driver.names())


def test_a_missing_parameter_is_named(probe):
    probe.steps = lambda call: [launch(call)._replace(arguments={"map": 0, "x": 0})]
    with pytest.raises(Error, match="no value for its parameter count"):
        probe(zeros(8))


@pytest.mark.parametrize("damage", ["flipped", "truncated", "deleted"])
def test_a_damaged_cubin_is_never_loaded(probe, probe_folder, driver, damage):
    path = probe_folder / "waiting.cubin"
    image = path.read_bytes()
    path.write_bytes(image[:-1] + b"?" * (damage == "flipped"))
    if damage == "deleted":
        path.unlink()
    probe.steps = lambda call: [launch(call), launch(call, "waiting")]
    with pytest.raises(DriverError, match=r"waiting\.cubin.*Reinstall"):
        probe(zeros(8))
    assert not driver.launches
    path.write_bytes(image)
    probe(zeros(8))
    assert len(driver.launches) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("cuLibraryLoadData", "load the kernel plain"),
        ("cuKernelSetAttribute", "load the kernel plain"),
        ("cuLaunchKernelEx", "launch plain"),
        ("cuMemAlloc", "allocate 16 bytes"),
    ],
)
def test_a_driver_failure_is_reported_and_not_remembered(probe, driver, function, message):
    x, contexts = zeros(8), list(driver.contexts)
    driver.failures[function] = Status.OUT_OF_MEMORY
    with pytest.raises(DriverError, match=f"cannot {message}.*CUDA_ERROR_OUT_OF_MEMORY"):
        probe(x)
    assert driver.contexts == contexts
    driver.failures.clear()
    probe(x)
    assert len(driver.launches) == 1


@pytest.mark.parametrize(
    ("setting", "kind", "message"),
    [
        ({"version": 11080}, DriverError, "supports CUDA 11.8, but these kernels need 12.0"),
        ({"gpus": [GPUS["sm_75"]]}, Unsupported, r"T4\) has compute capability 7.5.*8\.6"),
        ({"gpus": [GPUS["sm_100"]]}, Unsupported, r"10\.0.*extra-archs=sm_100.*selftest"),
        ({"gpus": [GPUS["sm_120"]]}, Unsupported, r"12\.0.*extra-archs=sm_120.*selftest"),
        ({"gpus": [GPUS["sm_87"]]}, Unsupported, r"8\.7.*extra-archs=sm_87.*selftest"),
    ],
)
def test_an_unusable_machine_is_explained(probe, driver, setting, kind, message):
    x = zeros(8)
    with driver.configured(**setting), pytest.raises(kind, match=message):
        probe(x)


def test_a_kernel_that_does_not_fit_the_card_is_refused(probe):
    probe.steps = lambda call: [launch(call, "waiting")]
    with _driver.override(shared_bytes=99 * 1024), pytest.raises(Unsupported, match="150000 bytes"):
        probe(zeros(8))


def test_a_call_runs_on_its_arrays_device(probe, driver):
    driver.gpus = (H100, H100)
    probe.steps = lambda call: [launch(call, "waiting")]
    arrays = [allocate((8,), "float16", device) for device in (0, 1)]
    with _driver.context(0):
        outs = [probe(x) for x in arrays]
        assert _native.current_device() == 0
    assert [seen.device for seen in driver.launches] == [0, 1]
    assert [out.__dlpack_device__() for out in outs] == [(2, 0), (2, 1)]
    with pytest.raises(InvalidArgument, match="x is on GPU 0, but y is on GPU 1"):
        probe(arrays[0], y=arrays[1])


def test_threads_share_the_cache_and_keep_their_own_arguments(probe, driver):
    def work(index):
        x, out = zeros(8 + index % 2), zeros(8)
        for step in range(20):
            probe(x, out=out, scale=float(index), option=step % 5)
        assert not driver.contexts
        return x, out

    with ThreadPoolExecutor(4) as pool:
        arrays = list(pool.map(work, range(4)))
    seen = [tuple(x.arguments[name] for name in ("scale", "x", "out")) for x in driver.launches]
    wanted = [(i, x._address, out._address) for i, (x, out) in enumerate(arrays)]
    assert sorted(seen) == sorted(wanted * 20)


@pytest.mark.parametrize(
    "wrap",
    [
        int,
        np.uint64,
        lambda handle: SimpleNamespace(cuda_stream=handle),
        lambda handle: SimpleNamespace(ptr=handle),
        lambda handle: SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ],
)
def test_all_work_goes_to_the_given_stream(probe, driver, wrap):
    probe.workspace_bytes = 100
    probe.steps = lambda call: [Clear(Address("workspace"), 100), launch(call)]
    x, out, stream = zeros(8), zeros(8), driver.new_stream()
    driver.forget_calls()
    probe(x, out=out, stream=wrap(stream))
    ordered = [(c.name, c.arguments[-1]) for c in driver.calls if c.name.endswith("Async")]
    assert ordered == [(f"cu{name}Async", stream) for name in ("MemAlloc", "MemsetD8", "MemFree")]
    assert driver.launches[0].stream == stream
    assert not any("Synchronize" in name for name in driver.names())


@pytest.mark.parametrize("stream", [-1, 7, 2**64, 1.0, True, "default", SimpleNamespace(ptr=None)])
def test_a_wrong_stream_is_refused(probe, stream):
    with pytest.raises(InvalidArgument, match="stream must be"):
        probe(zeros(8), stream=stream)


def test_a_capture_asks_for_the_callers_buffers(probe, driver):
    from cuda.bindings import driver as cuda

    probe.workspace_bytes = 16
    x, out, workspace, stream = zeros(8), zeros(8), zeros(8), driver.new_stream()
    cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        for given, lacking in [({}, "out"), ({"out": out}, "workspace")]:
            with pytest.raises(InvalidArgument, match=f"captured.*for {lacking}. Allocate out="):
                probe(x, stream=stream, **given)
        probe(x, out=out, workspace=workspace, stream=stream)
    finally:
        cuda.cuStreamEndCapture(stream)
    assert len(driver.launches) == 1


def test_a_planner_learns_how_much_workspace_it_may_have(probe, driver):
    from cuda.bindings import driver as cuda

    probe.spare_bytes = 64
    x, out, stream = zeros(8), zeros(8), driver.new_stream()
    probe(x, out=out, stream=stream)
    probe(x, out=out, workspace=zeros(2, 3, dtype="float32"))
    cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        for _ in range(2):
            assert probe(x, out=out, stream=stream) is out
    finally:
        cuda.cuStreamEndCapture(stream)
    probe(x, out=out, stream=stream)
    assert [call.workspace_limit for call in probe.planned] == [None, 24, 0]
    assert len(driver.launches) == 5
