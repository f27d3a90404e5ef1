"""Sharded arrays stay where they are. With no GPU, four CPU devices stand for four cards."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import aot_attention.jax as adapter
from aot_attention import reference

from .calls import CASES, half, listed, single
from .test_jax import close

pytestmark = pytest.mark.usefixtures("xla")
BOTH = P("data", None, "model")
HEADS = P(None, None, "model")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def mesh(request):
    side = 2 if jax.device_count() >= 4 else 1
    devices = np.array(jax.devices()[: side * side]).reshape(side, side)
    return Mesh(devices, ("data", "model"), axis_types=(request.param,) * 2)


def placed(mesh, arrays, specs):
    return {
        name: jax.device_put(array, NamedSharding(mesh, specs.get(name, P())))
        for name, array in arrays.items()
    }


def collectives(function, *args, **kwargs):
    text = function.lower(*args, **kwargs).compile().as_text()
    return set(re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", text))


@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("plain", dict.fromkeys("qkv", BOTH)),
        ("every_option", dict.fromkeys("qkv", BOTH)),
        ("varlen", dict.fromkeys("qkv", P(None, "model"))),
        ("decode", {"q": BOTH, "k_cache": HEADS, "v_cache": HEADS}),
        ("append", dict.fromkeys(["k", "v", "k_cache", "v_cache"], HEADS)),
        ("mla", {"q_latent": BOTH, "latent_cache": P("data"), "rope_cache": P("data")}),
    ],
)
def test_batch_and_heads_are_left_in_place(mesh, name, specs):
    case = CASES[name]
    call = jax.jit(partial(case.of(adapter), **case.options()))
    arrays = placed(mesh, case.arrays(), specs)
    assert not collectives(call, **arrays)
    results = call(**arrays)
    first, out = arrays[next(iter(specs))], listed(results)[0]
    assert out.sharding.is_equivalent_to(first.sharding, out.ndim)
    close(results, call(**case.arrays()))


def test_one_kv_head_serves_every_shard_of_the_query_heads(mesh):
    host = {"q": half(2, 9, 4, 64), "k": half(2, 9, 1, 64), "v": half(2, 9, 1, 64)}
    arrays = placed(mesh, host, {"q": BOTH, "k": P("data"), "v": P("data")})
    assert not collectives(jax.jit(adapter.attention), **arrays)
    close(adapter.attention(**arrays), reference.attention(**host))


@pytest.mark.parametrize("spec", [P(None, "data", None, "model"), P(None, None, ("data", "model"))])
def test_other_shardings_are_gathered(mesh, spec):
    host = {"q": half(1, 8, 4, 64), "k": half(1, 8, 2, 64), "v": half(1, 8, 2, 64)}
    out = adapter.attention(**placed(mesh, host, {"q": spec}), causal=True)
    close(out, reference.attention(**host, causal=True))


def test_sequences_that_append_to_one_pool_are_not_divided(mesh):
    case = CASES["append"]
    arrays = placed(mesh, case.arrays(), {"k": P("data"), "v": P("data")})
    case.assert_as_the_plain_api(adapter.append_kv(**arrays, **case.options()), np.asarray)


def test_a_sharding_that_only_a_constraint_gives():
    mesh = Mesh(np.array(jax.devices()[:2]), ("data",))
    host = CASES["plain"].arrays()

    def call(arrays):
        sharded = jax.lax.with_sharding_constraint(arrays, NamedSharding(mesh, P("data")))
        return adapter.attention(**sharded)

    close(jax.jit(call)(host), reference.attention(**host))


def test_shard_map(mesh):
    host = {**CASES["plain"].arrays(), "bias": single(20, 37)}
    specs = {**dict.fromkeys("qkv", BOTH), "bias": P()}

    def local(arrays):
        out = adapter.attention(**arrays)
        assert jax.typeof(out) == jax.typeof(arrays["q"])  # it varies between devices as q does
        return out

    call = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=BOTH)
    close(call(placed(mesh, host, specs)), reference.attention(**host))
