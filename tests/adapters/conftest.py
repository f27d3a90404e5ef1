import os
import sys
from importlib import metadata

import pytest

from .host_memory import jax_on_stand_in, torch_on_stand_in

collect_ignore_glob = []
if sys.version_info < (3, 11):  # no JAX that the adapter supports runs there
    collect_ignore_glob += ["test_jax*"]
if metadata.version("torch").startswith("2.4."):  # which has neither DTensor nor FlexAttention
    collect_ignore_glob += ["test_torch_shards.py", "test_flex_masks.py"]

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
def active(device, monkeypatch):
    """`activate`, for which the emulator's tensors pass as a GPU's."""
    pytest.importorskip("torch", minversion="2.9")
    from aot_attention.torch import _activation

    if device == "cpu":
        monkeypatch.setattr(_activation, "_gpu_of", lambda tensor: 0)
    return _activation.activate


@pytest.fixture
def install(monkeypatch):
    """`compat.install`, undone after the test."""
    from transformers import modeling_flash_attention_utils
    from transformers.utils import import_utils

    from aot_attention.compat._install import _REMEMBERED, PACKAGES, install

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name in PACKAGES:
        monkeypatch.setitem(getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", {}), name, [])
    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", None)
    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
    for name, function in vars(import_utils).items():
        if name.startswith(_REMEMBERED) and hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture
def xla(testbed):
    """Makes the kernels run on arrays of JAX's default backend."""
    pytest.importorskip("jax")
    if testbed.driver is None:
        yield
        return
    with jax_on_stand_in(testbed.driver):
        yield
