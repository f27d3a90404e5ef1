"""Runs a public function on the GPU and on the reference, and compares the two."""

import importlib
import zlib
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .._arrays.device_array import DeviceArray, to_device

# Of the largest expected value: two steps of a 16-bit result. A float32 result is an LSE.
TOLERANCES = {"float16": 2.0**-9, "bfloat16": 2.0**-6, "float32": 1e-3}


class Random(NamedTuple):
    """Stands for an array of normally distributed values."""

    shape: tuple[int, ...]
    dtype: str
    deviation: float = 1.0


class Case(NamedTuple):
    title: str
    function_name: str  # such as "attention" or "nsa.mean_pool"
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    tolerance: float = 0.0  # for a call that rounds more than its results' dtypes do
    # For a call that takes another's results: from the uploaded arguments and options to its own.
    derive: Callable[..., tuple[Any, ...]] | None = None

    @property
    def function(self) -> Any:
        return attrgetter(self.function_name)(importlib.import_module("aot_attention"))

    def on_device(self) -> "Case":
        """Each case has values of its own, so a result left in memory by another cannot pass."""
        generator = np.random.default_rng(zlib.crc32(self.title.encode()))

        def upload(value: Any) -> Any:
            if isinstance(value, list):
                return [upload(member) for member in value]
            if isinstance(value, Random):
                values = generator.standard_normal(value.shape, np.float32)
                return to_device(values * value.deviation, value.dtype)
            return to_device(value) if isinstance(value, np.ndarray) else value

        arguments = tuple(map(upload, self.arguments))
        options = {name: upload(value) for name, value in self.options.items()}
        if self.derive:
            arguments = tuple(map(upload, self.derive(*arguments, **options)))
        return self._replace(arguments=arguments, options=options, derive=None)


class Verdict(NamedTuple):
    error: float  # the largest, in the result that comes nearest to its limit
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"largest error {self.error:.1e}, limit {self.limit:.1e}"


def compare(case: Case) -> Verdict:
    case = case.on_device()
    # The reference goes first, because the call may write to its arguments.
    expected = attrgetter(case.function_name)(reference)(*case.arguments, **case.options)
    actual = case.function(*case.arguments, **case.options)
    if not isinstance(actual, tuple):
        actual, expected = (actual,), (expected,)
    pairs = zip(actual, expected, strict=True)
    verdicts = [
        _judge(result, right, case.tolerance) for result, right in pairs if right is not None
    ]
    return max(verdicts, key=lambda v: (not v.passed, v.error / v.limit if v.limit else 0.0))


def _judge(actual: DeviceArray, expected: NDArray[Any], tolerance: float) -> Verdict:
    """Block indices and FP8 caches must be exact."""
    values = actual.numpy()
    differing = values != expected  # equal infinities are not subtracted
    error = np.abs(values[differing] - expected[differing]).max(initial=0)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = max(tolerance, TOLERANCES.get(actual.dtype, 0.0))
    return Verdict(float(error), tolerance * float(largest))
