"""Every backward variant in the kernel index, with ragged edges and several tiles to a block."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import normal
from forward.operands import Heads, slopes
from plugins.testbed import TESTBED, preferring

from .gradients import check

FAMILIES = (
    "backward_hopper",
    "backward_two_sweeps",
    "backward_wide",
    "backward_pipelined",
    "backward_ampere",
    "backward_mma",
    "backward_selected",
)


def pytest_generate_tests(metafunc):
    kernels = metafunc.config.stash[TESTBED].catalog.kernels
    cases = [pytest.param(k, id=k.name) for k in kernels if k.family in FAMILIES]
    metafunc.parametrize("kernel", cases)


@pytest.fixture
def arch(kernel, testbed):
    if kernel.shared_bytes > testbed.card.shared_bytes:
        pytest.skip(f"it does not fit {testbed.card.name}")
    with testbed.running_as(kernel.arch), preferring(kernel), _driver.override(multiprocessors=2):
        yield kernel.arch


def test_variant(arch, kernel, rng):
    config = kernel.config
    shape = Heads(2, 1, config["head_dim"], config["value_dim"], config["dtype"])
    queries, keys = 2 * config["tile_rows"] + 13, 3 * config["tile_keys"] + 21
    options = {"causal": True, "deterministic": config["dtype"] == "float16"}
    if kernel.family == "backward_selected":
        options = {"block_indices": rng.integers(-1, 4, (1, queries, 1, 3), "int32")}
    if config["modifiers"]:
        bias = normal(rng, (queries, keys), shape.dtype)
        options |= {"softcap": 5.0, "alibi_slopes": slopes(rng, 2), "bias": bias}
    if config.get("patterns"):
        starts = rng.integers(0, keys // 2, queries, "int32")
        blocks = rng.random((2, -(-queries // 64), -(-keys // 64))) < 0.7
        options |= {"key_ranges": np.stack([starts, starts + keys // 2], 1), "chunk": keys - 30}
        options |= {"block_mask": blocks, "mask_block": 64, "dropout": 0.2, "seed": 3}
    result = check(*shape.batched(rng, queries, keys), **options)
    assert result.main_kernel.name == kernel.name
