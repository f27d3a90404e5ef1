import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    """With a GPU. It hands its memory back after the test, since other workers share the card."""
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    module.manual_seed(0)
    yield module
    module.cuda.empty_cache()
