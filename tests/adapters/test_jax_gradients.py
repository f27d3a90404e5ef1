"""`jax.grad`, against that of plain float32 attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import aot_attention.jax as adapter
from aot_attention import Unsupported
from checking import normal, offsets

from .calls import CASES, half, single
from .test_jax_sharding import BOTH, collectives, mesh, placed  # noqa: F401

pytestmark = pytest.mark.usefixtures("xla")
OPERANDS = CASES["plain"].arrays()
_rng = np.random.default_rng(2)  # What the shared one gives depends on which tests were collected.
EVERY = OPERANDS | {
    "bias": normal(_rng, (1, 4, 20, 37), "float32"),
    "sinks": normal(_rng, 4, "float32"),
}
ours = partial(adapter.attention, return_lse=True)


def plain(q, k, v, bias=0.0, sinks=None):
    q, k, v = (jnp.repeat(jnp.float32(x), q.shape[2] // x.shape[2], 2) for x in (q, k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    lse = jax.nn.logsumexp(scores, -1)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks[:, None])
    return jnp.einsum("bhqk,bkhd->bqhd", jnp.exp(scores - lse[..., None]), v), lse


def gradient_of(function):
    def loss(arrays):
        results = jax.tree.leaves(function(**arrays))
        rng = np.random.default_rng(1)
        # In bfloat16, so that both sides get the very same gradients of their results.
        return sum((r * np.float32(normal(rng, r.shape, "bfloat16"))).sum() for r in results)

    return jax.jit(jax.grad(loss))


def assert_close(actual, expected):
    for name, theirs in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (theirs.shape, theirs.dtype)
        error = np.abs(np.float32(actual[name]) - np.float32(theirs)).max()
        assert error <= 2e-2 * np.abs(np.float32(theirs)).max(), name


def test_every_gradient_with_one_through_the_lse():
    expected = gradient_of(plain)(EVERY)
    assert_close(gradient_of(ours)(EVERY), expected)
    rematerialised = jax.checkpoint(lambda arrays: ours(**arrays))
    assert_close(gradient_of(lambda **arrays: rematerialised(arrays))(EVERY), expected)


def test_the_output_alone_eagerly():
    q, k, v = OPERANDS.values()
    actual = jax.grad(lambda q: adapter.dot_product_attention(q, k, v).astype("float32").sum())(q)
    assert_close({"q": actual}, {"q": jax.grad(lambda q: plain(q, k, v)[0].sum())(q)})


def test_packed_sequences():
    def packed(**arrays):
        flat = [arrays[name].reshape(-1, *arrays[name].shape[2:]) for name in "qkv"]
        out = adapter.attention_varlen(*flat, offsets(20, 20), offsets(37, 37))
        return out.reshape(arrays["q"].shape)

    expected = gradient_of(lambda **arrays: plain(**arrays)[0])(OPERANDS)
    assert_close(gradient_of(packed)(OPERANDS), expected)


def test_selected_blocks():
    blocks = np.broadcast_to(np.int32([2, 0]), (2, 20, 2, 2))
    options = {"block_indices": blocks, "block_size": 16, "causal": False, "return_lse": True}
    bias = np.where(np.arange(37) // 16 == 1, -np.inf, 0).astype(np.float32)
    actual = gradient_of(partial(adapter.selected_attention, **options))(OPERANDS)
    assert_close(actual, gradient_of(partial(plain, bias=bias))(OPERANDS))


@pytest.mark.parametrize("batch", [1, 2])
def test_vmap_inside_and_outside_grad(batch):
    arrays = {name: array[:batch] for name, array in OPERANDS.items()} | {"bias": EVERY["bias"]}
    stacked = {**arrays, "q": half(3, *arrays["q"].shape)}
    axes = ({name: 0 if name == "q" else None for name in arrays},)

    def inside(function):
        return gradient_of(lambda **given: jax.vmap(lambda a: function(**a), axes)(given))

    assert_close(inside(ours)(stacked), inside(plain)(stacked))
    assert_close(*(jax.vmap(gradient_of(function), axes)(stacked) for function in (ours, plain)))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_shared_arrays_gradients_are_summed_over_the_shards(mesh, kv_heads):  # noqa: F811
    host = EVERY | {name: OPERANDS[name][:, :, :kv_heads] for name in "kv"}
    keys = BOTH if kv_heads > 1 else P("data")
    arrays = placed(
        mesh, host, {"q": BOTH, "k": keys, "v": keys, "bias": P(None, "model"), "sinks": P("model")}
    )
    expected = gradient_of(plain)(host)
    with jax.set_mesh(mesh):
        assert collectives(gradient_of(ours), arrays) <= {"all-reduce"}
        assert_close(gradient_of(ours)(arrays), expected)


@pytest.mark.parametrize("gather", [jnp.stack, list])
def test_merged_parts_and_rotary(gather):
    cos, sin = single(37, 32), single(37, 32)

    def in_parts(q, k, v):
        q = adapter.apply_rotary(q, cos, sin, offsets=3)
        parts = [ours(q, k[:, keys], v[:, keys]) for keys in (slice(0, 11), slice(11, 37))]
        return adapter.merge_states(*map(gather, zip(*parts, strict=True)))

    def whole(q, k, v):
        (first, second), c, s = jnp.split(q, 2, -1), cos[3:23, None], sin[3:23, None]
        return plain(jnp.concatenate([first * c - second * s, second * c + first * s], -1), k, v)

    assert_close(gradient_of(in_parts)(OPERANDS), gradient_of(whole)(OPERANDS))


def test_a_gradient_that_does_not_exist_is_an_error():
    q, k, v = OPERANDS.values()
    with pytest.raises(Unsupported, match="attention_with_kvcache has no backward pass"):
        gradient_of(partial(adapter.attention_with_kvcache, k_cache=k, v_cache=v))({"q": q})
    with pytest.raises(Unsupported, match="none for alibi_slopes"):
        gradient_of(partial(ours, q, k, v))({"alibi_slopes": single(4)})


def count_launches(jaxpr):
    inner = [x for equation in jaxpr.eqns for x in equation.params.values() if hasattr(x, "eqns")]
    own = sum(equation.primitive.name == "ffi_call" for equation in jaxpr.eqns)
    return own + sum(map(count_launches, inner))


@pytest.mark.parametrize(("name", "launches"), [("another", 3), ("aot_attention", 2)])
def test_a_checkpoint_that_saves_our_name_does_not_attend_again(name, launches):
    def layer(q):
        return adapter.attention(q, q, q).astype("float32").var()

    policy = jax.checkpoint_policies.save_only_these_names(name)
    q, call = half(1, 9, 2, 64), jax.jit(jax.value_and_grad(jax.checkpoint(layer, policy=policy)))
    assert count_launches(call.trace(q).jaxpr) == launches
    np.testing.assert_array_equal(np.float32(call(q)[1]), np.float32(jax.grad(layer)(q)))
