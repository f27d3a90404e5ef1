"""What differs between the libraries that arrays come from: export, streams and allocation.

A library is imported here only after one of its arrays has been passed in.
"""

import sys
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .. import _native
from .._errors import Error, InvalidArgument, Unsupported, _CannotAllocate
from .._plan import WORKSPACE
from .._versions import check_version
from .cuda_array_interface import as_capsule, gpu_holding, has_only_the_interface, order_after
from .device_array import DeviceArray, allocate
from .dtypes import PACKED, Layout, is_number_type, item_bytes
from .reinterpreted import Reinterpreted

GPU_DEVICE_TYPES = (2, 13)  # DLPack's CUDA and CUDA managed memory
_HOST_DEVICE_TYPES = (1, 3)
_LEGACY_STREAM, _NO_ORDERING = 1, -1  # as __dlpack__ names them
_ARRAY, _NUMBER, _VIEW, _JAX = range(4)  # Producer::Role in runtime/native/python/arrays.h


class GradientRefused(Unsupported):
    """The torch adapter catches this, and leaves the call to its operator."""


Sizes: TypeAlias = tuple[int, ...]
Request: TypeAlias = tuple[Sizes, Sizes, Any]  # a shape, its strides, and an allocator's dtype


class Allocator(NamedTuple):
    """How to make one result, or the workspace, of any size."""

    dtype: Any
    on_stream: Callable[[Request, int], Any]
    on_current: Callable[[Sizes, Sizes, Any], Any] | None = None  # faster, for the current stream


class Framework:
    """Any DLPack producer. It works on the default stream, and its results are DeviceArrays."""

    def current_stream(self, array: Any) -> int:
        return 0

    def export(self, name: str, array: Any, stream: int | None, is_ordered: bool) -> Any:
        """A capsule for use on `stream`. `is_ordered`: the caller sees to the order of work."""
        try:
            return self._capsule(name, array, stream or _LEGACY_STREAM, is_ordered)
        except Error:
            raise
        except Exception as error:
            raise InvalidArgument(f"{name} cannot be exported through DLPack: {error}") from error

    def _capsule(self, name: str, array: Any, stream: int, is_ordered: bool) -> Any:
        if not hasattr(array, "__dlpack__"):
            if hasattr(array, "__cuda_array_interface__"):
                return as_capsule(name, array, stream)
            raise InvalidArgument(
                f"{name} must be a GPU array with __dlpack__, not {type(array).__name__}. "
                "aot_attention.to_device copies a NumPy array to the GPU."
            )
        device_type, ordinal = array.__dlpack_device__()
        if device_type not in GPU_DEVICE_TYPES:
            self.refuse_device(name, device_type)
        # Its stream is unknown, so it is asked to order its work. A capture cannot wait for that.
        is_captured = stream > _LEGACY_STREAM and _native.is_capturing(ordinal, stream)
        return dlpack_capsule(array, _NO_ORDERING if is_captured else stream)

    def refuse_device(self, name: str, device_type: int) -> NoReturn:
        place = (
            "in host memory"
            if device_type in _HOST_DEVICE_TYPES
            else f"not on a CUDA GPU (DLPack device type {int(device_type)})"
        )
        raise InvalidArgument(
            f"{name} is {place}. Copy it to the GPU with aot_attention.to_device or with its own "
            "library; aot_attention.reference computes on the CPU."
        )

    def allocator(self, name: str, dtype: str, ordinal: int) -> Allocator:
        return Allocator(dtype, partial(_allocate_own, name, ordinal))


class _Own(Framework):
    def _capsule(self, name: str, array: Any, stream: int, is_ordered: bool) -> Any:
        return array.__dlpack__(stream=_NO_ORDERING if is_ordered else stream, max_version=(1, 0))


class _CuPy(Framework):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        check_version(self._cupy)

    def current_stream(self, array: Any) -> int:
        return int(self._cupy.cuda.get_current_stream(array.device.id).ptr)

    def _capsule(self, name: str, array: Any, stream: int, is_ordered: bool) -> Any:
        if is_ordered:
            return dlpack_capsule(array, _NO_ORDERING)
        with array.device:
            return super()._capsule(name, array, stream, is_ordered)

    def allocator(self, name: str, dtype: str, ordinal: int) -> Allocator:
        return Allocator(dtype, partial(self._allocate, name, ordinal, self._dtype(dtype)))

    def _dtype(self, name: str) -> Any:
        """None for one that this CuPy lacks."""
        if not name.startswith(("bfloat", "float8")):
            return self._cupy.dtype(name)
        if name != "bfloat16" or int(self._cupy.__version__.split(".")[0]) < 14:
            return None
        try:
            import ml_dtypes
        except ImportError:
            return None
        return ml_dtypes.bfloat16

    def _allocate(self, name: str, ordinal: int, own: Any, request: Request, stream: int) -> Any:
        _refuse_capture(name, "CuPy's memory pool", ordinal, stream)
        cuda, (shape, _, dtype) = self._cupy.cuda, request
        storage = f"uint{8 * item_bytes(dtype)}" if own is None else own
        if cuda.runtime.getDevice() == ordinal and cuda.get_current_stream().ptr == stream:
            array = self._cupy.empty(shape, storage)
        else:
            with cuda.Device(ordinal), self._wrap_stream(ordinal, stream):
                array = self._cupy.empty(shape, storage)
        return Reinterpreted(array, dtype) if own is None else array

    def _wrap_stream(self, ordinal: int, stream: int) -> Any:
        cuda = self._cupy.cuda
        if not stream:
            return cuda.Stream.null
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(_StreamHandle(stream))
        return cuda.ExternalStream(stream, ordinal)


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _Torch(Framework):
    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        check_version(torch)
        self._dtypes = {getattr(torch, name): packed for name, packed in PACKED.items()}

    def check_gradient(self, name: str) -> None:
        """Called for a tensor that requires grad."""
        if self._torch.is_grad_enabled():
            raise GradientRefused(
                f"{name} requires grad, and this function records none: use the one of the same "
                "name in aot_attention.torch. For inference, call it under torch.no_grad(), or "
                f"pass {name}.detach()."
            )

    def current_stream(self, array: Any) -> int:
        if not array.is_cuda:
            return 0
        return int(self._torch._C._cuda_getCurrentRawStream(array.get_device()))

    def _capsule(self, name: str, array: Any, stream: int, is_ordered: bool) -> Any:
        """For a torch with no exchange API, whose `__dlpack__` takes 14 µs and refuses FP8."""
        if not array.is_cuda or array.dtype not in self._dtypes:
            return super()._capsule(name, array.detach(), stream, is_ordered)
        gpu = array.get_device()
        if not is_ordered:
            order_after(gpu, stream, self.current_stream(array) or _LEGACY_STREAM)
        layout = array.shape, array.stride(), self._dtypes[array.dtype], array.data_ptr()
        return _native.export_array(array, layout, gpu, True)

    def allocator(self, name: str, dtype: str, ordinal: int) -> Allocator:
        own, on_stream = getattr(self._torch, dtype), partial(self._allocate, ordinal)
        empty, direct = partial(self._empty, ordinal), self._empty_on_current_gpu
        if direct is None or self._sees_one_gpu:
            return Allocator(own, on_stream, direct or empty)
        current_gpu = self._torch._C._cuda_getDevice
        return Allocator(
            own,
            on_stream,
            lambda *request: (direct if current_gpu() == ordinal else empty)(*request),
        )

    @cached_property
    def _empty_on_current_gpu(self) -> Any:
        """What torch.compile's code allocates with, if this torch has it.

        It skips the dispatcher: 1.4 µs against empty_strided's 2.8, on an H100's host.
        """
        guards = getattr(getattr(self._torch._C, "_dynamo", None), "guards", None)
        return getattr(guards, "_empty_strided_cuda", None)

    @cached_property
    def _sees_one_gpu(self) -> bool:
        return _native.device_count() == 1

    def _empty(self, ordinal: int, shape: Sizes, strides: Sizes, dtype: Any) -> Any:
        return self._torch.empty_strided(shape, strides, dtype=dtype, device=_torch_device(ordinal))

    def _allocate(self, ordinal: int, request: Request, stream: int) -> Any:
        cuda, device = self._torch.cuda, _torch_device(ordinal)
        wrapped = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        with cuda.stream(wrapped):
            return self._empty(ordinal, *request)


@cache
def _torch_device(ordinal: int) -> Any:
    return sys.modules["torch"].device("cuda", ordinal)


@cache
def _negation_test() -> tuple[int, int]:
    """The address of torch's C++ `is_neg`, and the offset of the at::Tensor in a Python tensor.

    The method `Tensor.is_neg` releases and retakes the GIL, which costs 0.1 µs for each tensor of a
    call. The extension calls that method only in a torch where these are not found, and are zeros.
    """
    import ctypes

    torch = sys.modules["torch"]
    function = getattr(ctypes.CDLL(torch._C.__file__), "_ZN2at6native6is_negERKNS_6TensorE", None)
    # An at::Tensor is one pointer, whose value Python shows as `_cdata`.
    tensor, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    count = torch.Tensor.__base__.__basicsize__ // word
    words = list((ctypes.c_size_t * count).from_address(id(tensor)))
    if function is None or words.count(tensor._cdata) != 1:
        return 0, 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0, words.index(tensor._cdata) * word


def dlpack_capsule(array: Any, stream: int | None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(stream=stream)


def gpu_of(array: Any) -> int | None:
    """The GPU that holds an array which we can export, if one does."""
    if describe_type(type(array))[0] == _JAX:
        return None
    if isinstance(array, Reinterpreted):
        array = array.base
    if has_only_the_interface(array):
        return gpu_holding("an array", array.__cuda_array_interface__)
    try:
        device_type, ordinal = array.__dlpack_device__()
    except (AttributeError, ValueError):  # torch's meta tensors raise the second
        return None
    return int(ordinal) if device_type in GPU_DEVICE_TYPES else None


def peek(name: str, array: Any) -> Layout:
    """The layout of a GPU array, with no work on any stream."""
    if isinstance(array, Reinterpreted):
        shape, strides, _, address = peek(name, array.base)
        return shape, strides, array._packed_dtype, address
    framework = describe_type(type(array))[1]
    return _native.describe_capsule(name, framework.export(name, array, _NO_ORDERING, True))


def _allocate_own(name: str, ordinal: int, request: Request, stream: int) -> DeviceArray:
    _refuse_capture(name, "allocating a DeviceArray", ordinal, stream)
    shape, strides, dtype = request
    array = allocate(shape, dtype, ordinal, stream, is_scratch=name == WORKSPACE)
    array._strides = strides
    return array


def _refuse_capture(name: str, allocator: str, ordinal: int, stream: int) -> None:
    if stream and _native.is_capturing(ordinal, stream):
        raise _CannotAllocate(
            f"the stream is being captured into a graph, where {allocator} is not safe, and the "
            f"call needs an array for {name}. Allocate out=, lse= and workspace= before the "
            "capture; explain(...) gives their sizes."
        )


@cache
def _instance(framework: type[Framework]) -> Framework:
    return framework()


def describe_type(kind: type) -> tuple[int, Framework, Any, bool, tuple[int, int]]:
    """A type's role, framework and DLPack exchange API, whether it is torch's, and its `is_neg`."""
    homes = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("torch", "CausalBias") in homes:
        raise InvalidArgument(
            "torch's CausalBias holds no values: pass causal=True and align= in its place"
        )
    if ("torch", "Tensor") in homes:
        exchange = getattr(kind, "__dlpack_c_exchange_api__", None)
        return _ARRAY, _instance(_Torch), exchange, True, _negation_test()
    role, framework = _ARRAY, Framework
    if homes & {("cupy", "ndarray"), ("cupy", "_ndarray_base")}:
        framework = _CuPy
    elif issubclass(kind, DeviceArray):
        framework = _Own
    elif issubclass(kind, Reinterpreted):
        role = _VIEW
    elif is_number_type(kind):
        role = _NUMBER
    elif any(package in ("jax", "jaxlib") for package, _ in homes):
        role = _JAX
    return role, _instance(framework), None, False, (0, 0)
