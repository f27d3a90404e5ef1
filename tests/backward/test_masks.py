"""Chunks, key ranges, block masks and dropout."""

import numpy as np
import pytest

from aot_attention._launch import driver as _driver
from checking import assert_same_bits, ints, normal
from forward.operands import Heads

from .gradients import Case, check

DIMS = pytest.mark.parametrize("dim", [64, 128, 256])


def ranges_of(*documents):
    """Each query sees its own document."""
    ends = np.cumsum(documents)
    return np.repeat(np.stack([ends - documents, ends], 1), documents, 0).astype(np.int32)


@pytest.mark.parametrize(("queries", "keys"), [(200, 330), (330, 200)])
@pytest.mark.parametrize("causal", [False, True])
def test_chunks(arch, rng, queries, keys, causal):
    check(*Heads().batched(rng, queries, keys), chunk=150, causal=causal)


@DIMS
def test_documents_as_ranges(arch, rng, dim):
    operands, key_ranges = Heads(2, 1, dim).batched(rng, 300, 300), ranges_of(140, 3, 157)
    with _driver.override(multiprocessors=1):
        check(*operands, key_ranges=key_ranges, causal=True, deterministic=dim == 128)


def test_wrong_ranges_are_clamped_and_empty_ones_give_zeros(arch, rng):
    key_ranges = rng.integers(-50, 350, (2, 150, 2), np.int32)
    key_ranges[0, :3] = [(-(2**31), 2**31 - 1), (2**31 - 1, -(2**31)), (5, 5)]
    key_ranges[1, 64:] = 0
    options = {"key_ranges": key_ranges, "sinks": normal(rng, 1, "float32")}
    gradients = check(*Heads().batched(rng, 150, 290, 2), **options).gradients
    assert not gradients.q[0, 1:3].any()
    assert not gradients.q[1, 64:].any()


@pytest.mark.parametrize("deterministic", [False, True])
def test_packed_ranges_count_from_their_own_sequence(arch, rng, deterministic):
    operands = Heads(2, 2, 128).packed(rng, [70, 0, 137], [150, 9, 270])
    key_ranges = np.concatenate([ranges_of(30, 40) * 2, ranges_of(65, 72)[::-1] * 2])
    check(*operands, key_ranges=key_ranges, deterministic=deterministic)


@DIMS
@pytest.mark.parametrize("mask_block", [64, 128])
def test_each_head_of_a_group_has_its_own_blocks(arch, rng, dim, mask_block):
    block_mask = rng.random((2, -(-200 // mask_block), -(-330 // mask_block))) < 0.5
    options = {"block_mask": block_mask, "mask_block": mask_block, "deterministic": dim != 128}
    with _driver.override(multiprocessors=1 + (mask_block == 64)):
        check(*Heads(2, 1, dim).batched(rng, 200, 330), **options)


def test_hidden_blocks_are_not_read(arch, rng):
    """Nor is a bias there."""
    q, k, v = Heads().batched(rng, 256, 384)
    block_mask = np.array([[0, 0, 1], [1, 0, 0]], bool)
    bias = normal(rng, (256, 384), "float32")
    case = Case(q, k, v, block_mask=block_mask, bias=bias, deterministic=True)
    clean = case.run().gradients
    case.judge(clean)
    k[:, 128:256] = v[:, 128:256] = bias[:128, :256] = bias[128:, 128:] = np.nan
    for actual, expected in zip(case.run().gradients[:4], clean, strict=False):
        assert_same_bits(actual, expected)


def test_steps_that_lie_several_scans_apart(arch, rng):
    """A scan tests 32 of a tile's steps."""
    block_mask = np.zeros((36, 3, 1), bool)
    block_mask[0, 0] = block_mask[35, 2] = block_mask[34, 0] = True
    check(*Heads(36, 1, 16).batched(rng, 260, 20), block_mask=block_mask, deterministic=True)


def test_tiles_that_lie_several_scans_apart(arch, rng):
    """A scan tests 32 tiles for the one that comes before in a fixed order."""
    block_mask = np.isin(np.arange(36), (0, 1, 35))
    operands = Heads(1, 1, 16).batched(rng, 20, 35 * 128 + 3)
    with _driver.override(multiprocessors=3):
        check(*operands, block_mask=block_mask, deterministic=True)


@DIMS
def test_dropout(arch, rng, dim):
    check(*Heads(2, 1, dim).batched(rng, 140, 150, 2), dropout=0.3, seed=2**63 + 5, v_scale=0.5)


def test_packed_dropout_with_a_seed_on_the_device(arch, rng):
    operands = Heads(1, 1, 128).packed(rng, [70, 33], [150, 20])
    check(*operands, dropout=0.1, seed=ints(-7, 3), causal=True)


@DIMS
def test_a_dropped_weight_still_has_a_bias_gradient(arch, rng, dim):
    options = {"bias": normal(rng, (70, 140), "float32"), "softcap": 4.0}
    check(*Heads(1, 1, dim).batched(rng, 70, 140), dropout=0.5, seed=1, **options)
