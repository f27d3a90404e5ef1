"""Masks, segments and dropout through the JAX adapter."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import aot_attention.jax as adapter
from aot_attention import InvalidArgument, reference
from aot_attention.jax._calls import _compiled

from .calls import half, single
from .test_jax import close
from .test_jax_sharding import BOTH, collectives, mesh, placed  # noqa: F401

pytestmark = pytest.mark.usefixtures("xla")
SEED = 2**64 - 5
WORDS = np.uint32([2**32 - 5, 2**32 - 1])


def with_gradients(function, q, k, v, **options):
    out, pull_back = jax.vjp(partial(function, **options), q, k, v)
    return out, *pull_back(jnp.ones_like(out))


def by_reference(q, k, v, **options):
    out = reference.attention(q, k, v, **options)
    return out, *reference.attention_backward(np.ones_like(out), q, k, v, None, None, **options)[:3]


def test_masks_and_dropout_reach_both_passes(rng):
    arrays = {name: half(1, 70, 2, 64) for name in "qkv"} | {"seed": WORDS}
    arrays["key_ranges"] = np.sort(rng.integers(0, 80, (70, 2), np.int32))
    arrays["block_mask"] = np.array([[True, True], [False, True]])
    options = {"chunk": 50, "mask_block": 64, "dropout": 0.25}
    actual = jax.jit(partial(with_gradients, adapter.attention, **options))(**arrays)
    close(actual, by_reference(**arrays, **options), 4e-2)


def test_float32_is_accurate_in_both_passes():
    q, k, v = single(3, 1, 20, 2, 64)
    actual = with_gradients(adapter.dot_product_attention, q, k, v, is_causal=True)
    close(actual, by_reference(q, k, v, causal=True), 2e-5)


def test_every_kind_of_seed_shares_one_program():
    q, key = half(1, 9, 1, 64), jax.random.key(0)
    call = partial(adapter.attention, q, q, q, dropout=0.5)
    call(seed=0)
    programs = _compiled._cache_size()
    for seed in (1, SEED, np.int64(7), WORDS):
        close(call(seed=seed), reference.attention(q, q, q, dropout=0.5, seed=seed))
    assert _compiled._cache_size() == programs
    close(jax.jit(lambda seed: call(seed=seed))(7), call(seed=7), 0)
    close(call(seed=key), call(seed=jax.random.bits(key, (2,))), 0)
    with pytest.raises(InvalidArgument, match="needs a seed"):
        call()
    with pytest.raises(InvalidArgument, match=r"seed must have shape \(2,\)"):
        call(seed=jax.random.split(key))


def test_vmap_drops_as_each_call_does():
    stack, keys = half(2, 1, 9, 1, 64), jax.random.split(jax.random.key(0))

    def call(q, seed):
        return adapter.attention(q, q, q, dropout=0.5, seed=seed)

    close(jax.vmap(call)(stack, keys), np.stack(list(map(call, stack, keys))), 0)
    close(jax.vmap(call, (0, None))(stack, keys[0]), np.stack([call(q, keys[0]) for q in stack]), 0)


@pytest.mark.parametrize("spec", [BOTH, P(None, None, ("model", "data"))], ids=["both", "heads"])
def test_shards_drop_what_the_whole_call_does(mesh, spec):  # noqa: F811
    host = {"q": half(2, 9, 8, 64), "k": half(2, 9, 4, 64), "v": half(2, 9, 4, 64)}
    arrays = placed(mesh, host, dict.fromkeys("qkv", spec))
    call = jax.jit(partial(with_gradients, adapter.attention, dropout=0.5, seed=SEED))
    with jax.set_mesh(mesh):
        assert not collectives(call, **arrays)
        close(call(**arrays), by_reference(**host, dropout=0.5, seed=SEED), 6e-2)


def test_a_segment_is_a_run_of_equal_ids():
    ranges = adapter.segment_ranges([[0, 0, 5, 2, 2, 0], [1] * 6])
    assert ranges.tolist() == [[[0, 2], [0, 2], [2, 3], [3, 5], [3, 5], [5, 6]], [[0, 6]] * 6]
    with pytest.raises(InvalidArgument, match="must be integers"):
        adapter.segment_ranges([0.5])


@pytest.mark.parametrize("function", [adapter.dot_product_attention, adapter.flax_attention])
def test_segments_keep_apart(function):
    q, ids = half(2, 9, 2, 64), np.stack([np.arange(9) // 4, np.arange(9) // 7])
    same = ids[:, None, :, None] == ids[:, None, None, :]
    expected = reference.attention(q, q, q, bias=same, causal=True)
    close(function(q, q, q, is_causal=True, segment_ids=ids), expected)
    with pytest.raises(InvalidArgument, match="segment_ids has 9 tokens"):
        function(q, q[:, :4], q[:, :4], segment_ids=ids)
