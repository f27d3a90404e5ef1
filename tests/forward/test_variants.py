"""Every forward variant in the kernel index, with ragged edges and several key blocks."""

import pytest

from aot_attention import _driver
from checking import FP8, check, normal
from plugins.testbed import TESTBED

from .operands import Heads, factors, slopes

FAMILIES = ("forward_hopper", "forward_ampere")


def pytest_generate_tests(metafunc):
    kernels = metafunc.config.stash[TESTBED].catalog.kernels
    cases = [pytest.param(k, id=k.name) for k in kernels if k.family in FAMILIES]
    metafunc.parametrize("kernel", cases)


@pytest.fixture
def arch(kernel, testbed):
    with testbed.running_as(kernel.arch):
        yield kernel.arch


def run_variant(rng, kernel, testbed, queries, keys, *, batch=1, heads=1):
    config = kernel.config
    if kernel.shared_bytes > testbed.card.shared_bytes:
        pytest.skip(f"it does not fit {testbed.card.name}")
    shape = Heads(heads, 1, config["head_dim"], config["value_dim"], config["dtype"])
    shape = shape._replace(kv_dtype=FP8 if config.get("fp8_cache") else None)
    q, k, v = shape.batched(rng, queries, keys, batch)
    options = {"causal": config.get("causal", True)}
    if config.get("modifiers"):
        bias = normal(rng, (queries, keys), "bfloat16" if q.dtype == FP8 else q.dtype)
        options |= {"softcap": 5.0, "alibi_slopes": slopes(rng, heads), "bias": bias}
    if k.dtype == FP8:
        options |= {"k_scale": factors(rng, batch, 1), "v_scale": 0.7}
    # Variants for cards with less shared memory are chosen only on those.
    limit = kernel.shared_bytes if kernel.arch == "sm_80" else None
    with _driver.override(shared_bytes=limit):
        result = check("attention", q, k, v, **options)
    assert kernel.name in [launched.name for launched in result.kernels]


def test_variant(arch, kernel, rng, testbed):
    rows, keys = kernel.size("tile_rows"), kernel.size("tile_keys")
    run_variant(rng, kernel, testbed, rows - 3, max(rows, 2 * keys) + 13)


def test_variant_on_many_tiles(arch, kernel, rng, testbed):
    """Two multiprocessors must take many tiles each, so every pipeline wraps around."""
    with _driver.override(multiprocessors=2):
        run_variant(rng, kernel, testbed, 403, 777, batch=2, heads=2)
