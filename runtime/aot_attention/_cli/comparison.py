"""Runs a public function on the GPU and on the reference, and compares the two."""

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .._device_array import DeviceArray, to_device

# Of the largest expected value: two steps of a 16-bit result. A float32 result is an LSE.
_TOLERANCES = {"float16": 2.0**-9, "bfloat16": 2.0**-6, "float32": 1e-3}


class Random(NamedTuple):
    """Stands for an array of normally distributed values."""

    shape: tuple[int, ...]
    dtype: str


class Case(NamedTuple):
    title: str
    function_name: str
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module("aot_attention"), self.function_name)


class Verdict(NamedTuple):
    error: float  # the largest, in the result that comes nearest to its limit
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"largest error {self.error:.1e}, limit {self.limit:.1e}"


def compare(case: Case) -> Verdict:
    generator = np.random.default_rng(0)

    def upload(value: Any) -> Any:
        if isinstance(value, Random):
            return to_device(generator.standard_normal(value.shape, np.float32), value.dtype)
        return to_device(value) if isinstance(value, np.ndarray) else value

    arguments = [upload(value) for value in case.arguments]
    options = {name: upload(value) for name, value in case.options.items()}
    # The reference goes first, because the call may write to its arguments.
    expected = getattr(reference, case.function_name)(*arguments, **options)
    actual = case.function(*arguments, **options)
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    verdicts = [_judge(*pair) for pair in pairs]
    return max(verdicts, key=lambda verdict: (not verdict.passed, verdict.error / verdict.limit))


def _judge(actual: DeviceArray, expected: NDArray[np.float64]) -> Verdict:
    values = actual.numpy()
    differing = values != expected  # equal infinities are not subtracted
    error = np.abs(values[differing] - expected[differing]).max(initial=0)
    largest = np.abs(expected[np.isfinite(expected)]).max()
    return Verdict(float(error), _TOLERANCES[actual.dtype] * float(largest))
