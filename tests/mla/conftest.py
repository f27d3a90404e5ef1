import pytest

from aot_attention._launch import driver as _driver


@pytest.fixture
def small_gpu(arch):
    """Few multiprocessors, so that short requests are cut and a block takes several pieces."""
    with _driver.override(multiprocessors=4):
        yield


@pytest.fixture(autouse=True)
def _cut_short_requests(short_fixed_splits):
    """tests/test_fixed_splits.py has the usual least length."""
