"""Between NumPy's arrays and torch's."""

import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)
import numpy as np
import pytest
import torch


def to_torch(array, device):
    if array.dtype.kind in "bi":
        return torch.tensor(array, device=device)
    return torch.tensor(np.float32(array), device=device).to(getattr(torch, array.dtype.name))


def to_numpy(tensor):
    return tensor.detach().double().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def random(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def close(actual, expected, tolerance=2e-2):
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")
