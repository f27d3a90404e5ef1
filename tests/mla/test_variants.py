"""Every MLA variant in the kernel index, with ragged edges, cut requests and whole ones."""

import pytest

from checking import FP8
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
    if kernel.family == "mla_thin_fp8" or (kernel.config["gathers"] and rows > 64):
        batch = batch._replace(keys=[keys.astype(FP8) for keys in batch.keys])
    result = batch.check(page_size=2 if kernel.config["gathers"] else 32, causal=True)
    assert [launched.family for launched in result.kernels] == [kernel.family, "mla_combine"]
    assert result.kernels[0].name == kernel.name
