"""These tests run in a process of their own, since importing vLLM changes torch's settings."""

import os
import sys
from unittest import mock

import pytest
import torch

from adapters.conftest import device  # noqa: F401
from benchmarks.vllm_engine import OFFLINE

os.environ.update(OFFLINE, HF_HUB_OFFLINE="1")
for name in ("llguidance", "xgrammar"):  # compiled, and vLLM's scheduler names their types
    sys.modules[name] = mock.MagicMock(__spec__=mock.Mock())
if not torch.cuda.is_available():
    from . import without_binaries  # noqa: F401


@pytest.fixture
def runner(device, arch, tmp_path):  # noqa: F811
    """Makes `Runner`s, whose layers have the device and the dtype that vLLM's loader gives them."""
    from vllm.utils.torch_utils import set_default_torch_dtype

    from .runner import Runner

    with set_default_torch_dtype(torch.bfloat16), torch.inference_mode():
        yield lambda *arguments, **named: Runner(device, tmp_path, *arguments, **named)
