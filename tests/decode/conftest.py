import numpy as np
import pytest

from aot_attention import _driver


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _as_many_multiprocessors_as_an_h100():
    """The stand-in has three, which would leave most requests uncut."""
    with _driver.override(multiprocessors=132):
        yield
