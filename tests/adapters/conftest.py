import os
import sys

import pytest

from .host_memory import jax_on_stand_in, torch_on_stand_in

if sys.version_info < (3, 11):  # no JAX that the adapter supports runs there
    collect_ignore_glob = ["test_jax*"]

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture
def device(testbed):
    """The torch device whose tensors the kernels run on."""
    import torch

    import aot_attention.torch  # noqa: F401  (imports every function that is to be patched)

    torch.manual_seed(0)
    torch.compiler.reset()
    if testbed.driver is None:
        yield "cuda"
        return
    with torch_on_stand_in(testbed.driver):
        yield "cpu"


@pytest.fixture
def xla(testbed):
    """Makes the kernels run on arrays of JAX's default backend."""
    pytest.importorskip("jax")
    if testbed.driver is None:
        yield
        return
    with jax_on_stand_in(testbed.driver):
        yield
