"""Every forward variant in the kernel index, with ragged edges and several key blocks."""

import pytest

from aot_attention._launch import driver as _driver
from checking import FP8, Prepared, ints, judge, normal, output_dtype
from plugins.testbed import TESTBED, preferring

from .operands import Heads, factors, slopes

FAMILIES = ("forward_hopper", "forward_ampere", "forward_mma")


def pytest_generate_tests(metafunc):
    kernels = metafunc.config.stash[TESTBED].catalog.kernels
    if "page_size" in metafunc.fixturenames:  # No paged call takes a small tile.
        kernels = [k for k in kernels if k.family == FAMILIES[0] and k.size("tile_rows") > 64]
    cases = [pytest.param(k, id=k.name) for k in kernels if k.family in FAMILIES]
    metafunc.parametrize("kernel", cases)


@pytest.fixture
def arch(kernel, testbed):
    if kernel.shared_bytes > testbed.card.shared_bytes:
        pytest.skip(f"it does not fit {testbed.card.name}")
    with testbed.running_as(kernel.arch), preferring(kernel):
        yield kernel.arch


def check_variant(rng, kernel, *, batch, heads, tiles, causal):
    config = kernel.config
    kv_dtype = FP8 if config.get("fp8_cache") else None
    dims = min(config["head_dim"], 576), min(config["value_dim"], 512)
    shape = Heads(heads, heads, *dims, config["dtype"], kv_dtype)
    queries = tiles * config["tile_rows"] - 3
    keys = queries + 2 * config["tile_keys"] + 16
    q, k, v = shape.batched(rng, queries, keys, batch)
    options = {"causal": causal}
    if config.get("modifiers"):
        bias = normal(rng, (queries, keys), output_dtype(q))
        options |= {"softcap": 5.0, "alibi_slopes": slopes(rng, heads), "bias": bias}
    if config.get("patterns"):
        blocks = rng.random((heads, -(-queries // 64), -(-keys // 64))) < 0.7
        options |= {"key_ranges": ints(5, keys - 9), "block_mask": blocks, "mask_block": 64}
    if config.get("dropout"):
        options |= {"dropout": 0.25, "seed": 11}
    if k.dtype == FP8:
        options |= {"k_scale": factors(rng, batch, heads), "v_scale": 0.7}
    call = Prepared("attention", q, k, v, **options)
    assert kernel.name in call.plan.kernels
    judge(call.run(), "attention", q, k, v, **options)


def test_variant(arch, kernel, rng):
    check_variant(rng, kernel, batch=1, heads=1, tiles=1, causal=False)


def test_variant_on_many_tiles(arch, kernel, rng):
    """Two multiprocessors must take several tiles each, so every pipeline wraps around."""
    with _driver.override(multiprocessors=2):
        check_variant(rng, kernel, batch=2, heads=2, tiles=2, causal=True)


@pytest.mark.parametrize("page_size", [3, 16], ids=["gathered", "in boxes"])
def test_variant_on_pages(arch, kernel, rng, page_size):
    """The middle blocks are whole, and are gathered in a way of their own."""
    config = kernel.config
    kv_dtype = FP8 if config.get("fp8_cache") else None
    shape = Heads(2, 2, config["head_dim"], config["value_dim"], config["dtype"], kv_dtype)
    keys = 3 * config["tile_keys"] + 7
    operands, table = shape.paged(rng, [9], [keys], page_size)
    options = {"page_table": table, "causal": True, "num_splits": 2}
    if config.get("modifiers"):
        options["softcap"] = 5.0
    if config.get("patterns"):
        options["key_ranges"] = ints(5, keys)
    if config.get("dropout"):
        options |= {"dropout": 0.25, "seed": 11}
    call = Prepared("attention_varlen", *operands, **options)
    assert kernel.name in call.plan.kernels
    judge(call.run(), "attention_varlen", *operands, **options)
