"""Every MLA variant in the kernel index, with ragged edges, cut requests and whole ones."""

import numpy as np
import pytest

from checking import FP8, check
from plugins.testbed import TESTBED

from .operands import Batch

FAMILIES = ("mla_hopper", "mla_ampere", "mla_thin_fp8")


def pytest_generate_tests(metafunc):
    kernels = metafunc.config.stash[TESTBED].catalog.kernels
    cases = [pytest.param(k, id=k.name) for k in kernels if k.family in FAMILIES]
    metafunc.parametrize("kernel", cases)


@pytest.fixture
def arch(kernel, testbed):
    """The Ampere kernels get no more shared memory than sm_86 has."""
    with testbed.running_as({"sm_80": "sm_86"}.get(kernel.arch, kernel.arch)):
        yield


def test_variant(small_gpu, kernel, rng):
    rows = kernel.size("tile_rows") * kernel.config.get("cluster", 1)
    dtype, widths = kernel.config["dtype"], (kernel.size("latent_dim"), 64)
    batch = Batch.random(rng, [70, 2100, 1, 131], rows // 2 - 1, 2, dtype, widths=widths)
    has_row_scales = kernel.family == "mla_thin_fp8" or (kernel.config["gathers"] and rows > 64)
    is_half = kernel.config.get("half_latents")
    arrays, options = batch.call(page_size=2 if kernel.config["gathers"] else 32, causal=True)
    if has_row_scales or is_half:
        arrays[2] = arrays[2].astype(FP8)
    if has_row_scales and not is_half:
        options["latent_scale"] = np.full((*arrays[2].shape[:2], 4), 0.5, np.float32)
    result = check("mla_decode", *arrays, **options)
    assert [launched.family for launched in result.kernels] == [kernel.family, "mla_combine"]
    assert result.kernels[0].name == kernel.name
