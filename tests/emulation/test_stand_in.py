"""The stand-in driver, as cuda-bindings sees it."""

import threading

import numpy as np
import pytest
from cuda.bindings import driver as cuda

from stand_in import A100, H100, Status

from .card import ok


@pytest.fixture
def context(driver):
    ok(cuda.cuInit(0))
    ok(cuda.cuCtxPushCurrent(ok(cuda.cuDevicePrimaryCtxRetain(0))))
    yield
    ok(cuda.cuCtxPopCurrent())


def download(address, size):
    data = np.zeros(size, np.uint8)
    ok(cuda.cuMemcpyDtoH(data, address, size))
    return data.tolist()


def test_devices_can_be_configured(driver, context):
    driver.gpus, driver.version = (H100, A100), 12040
    major = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    assert ok(cuda.cuDriverGetVersion()) == 12040
    assert ok(cuda.cuDeviceGetCount()) == 2
    assert [ok(cuda.cuDeviceGetAttribute(major, device)) for device in (0, 1)] == [9, 8]
    assert cuda.cuDeviceGet(2)[0] == Status.INVALID_DEVICE


def test_memory_starts_poisoned_and_is_bounded(context):
    address = int(ok(cuda.cuMemAlloc(4)))
    ok(cuda.cuMemsetD8Async(address + 1, 7, 2, 0))
    assert download(address, 4) == [255, 7, 7, 255]
    assert cuda.cuMemsetD8(address + 1, 0, 4)[0] == Status.INVALID_VALUE
    ok(cuda.cuMemFree(address))
    assert cuda.cuMemsetD8(address, 0, 1)[0] == Status.INVALID_VALUE


def test_a_new_thread_has_no_context(context):
    statuses = []
    thread = threading.Thread(target=lambda: statuses.append(cuda.cuMemAlloc(4)[0]))
    thread.start()
    thread.join()
    assert statuses == [Status.INVALID_CONTEXT]


def test_captured_work_runs_only_at_replay(context):
    address, stream = ok(cuda.cuMemAlloc(1)), ok(cuda.cuStreamCreate(0))
    ok(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode(0)))
    ok(cuda.cuMemsetD8Async(address, 3, 1, stream))
    assert cuda.cuMemAlloc(4)[0] == Status.STREAM_CAPTURE_UNSUPPORTED
    graph = ok(cuda.cuGraphInstantiate(ok(cuda.cuStreamEndCapture(stream)), 0))
    assert download(address, 1) == [255]
    ok(cuda.cuGraphLaunch(graph, stream))
    assert download(address, 1) == [3]


def test_calls_are_recorded_and_can_be_made_to_fail(driver, context):
    driver.forget_calls()
    driver.failures["cuMemAlloc"] = Status.OUT_OF_MEMORY
    assert cuda.cuMemAlloc(12)[0] == Status.OUT_OF_MEMORY
    [call] = [call for call in driver.calls if call.name == "cuMemAlloc"]
    assert (call.arguments[1], call.device) == (12, 0)


def test_a_subprocess_gets_its_own_hardware(python_on_stand_in):
    code = "from cuda.bindings.driver import *; print(cuInit(0)[0].name, cuDriverGetVersion()[1])"
    result = python_on_stand_in("-c", code, gpus=[], driver_version=12020)
    assert result.stdout.split() == ["CUDA_ERROR_NO_DEVICE", "12020"], result.stderr
