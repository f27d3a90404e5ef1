"""Scalar instructions in the emulator, against NumPy and against the hardware."""

import numpy as np
import pytest

from ptx_emulator import Module

from . import instruction_table as table
from .card import run_on_card

every_case = pytest.mark.parametrize("case", table.CASES, ids=lambda case: case.text)


@pytest.fixture(autouse=True)
def _quiet_arithmetic():
    with np.errstate(all="ignore"):
        yield


def blank_result(case):
    dtype, count = table.element(case.types.split()[0])
    return np.zeros(table.COUNT * count, dtype)


def emulate(case, operands):
    result = blank_result(case)
    Module(table.kernel(case)).kernel().launch(1, table.COUNT, [result, *operands])
    return result


def assert_same(actual, expected, error):
    """All NaNs count as one value, and the two zeros as two."""
    if actual.dtype.kind in "iu":
        return np.testing.assert_array_equal(actual, expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=error, atol=0)
    np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)))


@every_case
def test_against_numpy(case):
    operands = table.operands(case)
    last_bit = 2**-23 if case.error else 0
    assert_same(emulate(case, operands), table.expected(case, operands), last_bit)


@pytest.mark.gpu
@every_case
def test_against_the_hardware(case, testbed):
    if testbed.card.capability < (9, 0):
        pytest.skip("the instructions are sm_90's")
    operands, result = table.operands(case), blank_result(case)
    run_on_card(table.kernel(case), "one", table.COUNT, [result, *operands])
    assert_same(emulate(case, operands), result, case.error)
