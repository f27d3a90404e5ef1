"""The JAX adapter: eagerly, and under jit and vmap."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import aot_attention
import aot_attention.jax as adapter
from aot_attention import InvalidArgument, Unsupported, _native, reference
from aot_attention.jax import _ffi
from checking import assert_close, ints, offsets

from .calls import CASES, half, listed, single

pytestmark = pytest.mark.usefixtures("xla")


def close(actual, expected, tolerance=2e-2):
    for a, e in zip(listed(actual), listed(expected), strict=True):
        assert a.shape == e.shape
        np.testing.assert_allclose(np.float32(a), np.float32(e), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_each_function_under_jit_gives_the_plain_apis_bits(name):
    case = CASES[name]
    case.assert_is_wrapped_in(adapter)
    call = jax.jit(partial(case.of(adapter), **case.options()))
    case.assert_as_the_plain_api(call(**case.arrays(jnp.asarray)), np.asarray)


def test_the_plain_api_takes_jax_arrays_and_the_adapter_takes_numpys():
    case = CASES["every_option"]
    arguments = {**case.arguments, "k": jnp.asarray(case.arguments["k"])}
    for results in (aot_attention.attention(**arguments), adapter.attention(**case.arguments)):
        assert all(isinstance(result, jax.Array) for result in results)
        case.assert_as_the_plain_api(results, np.asarray)


def test_a_loop_in_one_program_replays_with_new_lengths():
    q, k, v = CASES["plain"].arrays().values()
    lengths = ints(37, 2, 5, 30, 0, 11, 20, 20).reshape(4, 2)
    loop = jax.jit(partial(jax.lax.map, lambda used: adapter.attention(q, k, v, seqused_k=used)))
    for given in (lengths, lengths[::-1], lengths // 2):
        close(loop(given), np.stack([reference.attention(q, k, v, seqused_k=n) for n in given]))


def test_append_leaves_its_argument_unless_it_is_donated():
    case = CASES["append"]
    arrays = case.arrays(jnp.array)
    adapter.append_kv(**arrays)[0].block_until_ready()
    np.testing.assert_array_equal(arrays["k_cache"], case.arguments["k_cache"])

    append = jax.jit(lambda kc, vc, **rest: adapter.append_kv(k_cache=kc, v_cache=vc, **rest),
                     donate_argnums=(0, 1))  # fmt: skip
    arrays = case.arrays(jnp.array)  # one that NumPy has viewed cannot be donated on the CPU
    caches = arrays.pop("k_cache"), arrays.pop("v_cache")
    address = caches[0].unsafe_buffer_pointer()
    assert append(*caches, **arrays)[0].unsafe_buffer_pointer() == address


def test_append_keeps_the_cache_when_xla_drops_the_aliasing(monkeypatch):
    real = jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *args, input_output_aliases: real(*args))
    case = CASES["append"]
    case = case._replace(arguments={**case.arguments, "k_scale": 3.0})  # traced anew
    case.assert_as_the_plain_api(adapter.append_kv(**case.arguments), np.asarray)


def test_a_scan_over_layers_updates_stacked_caches():
    case = CASES["append"]
    layers = {name: np.stack([array, array[::-1]]) for name, array in case.arrays().items()}
    results = jax.lax.map(lambda layer: adapter.append_kv(**layer), layers)
    for i in range(2):
        expected = adapter.append_kv(**{name: array[i] for name, array in layers.items()})
        close(tuple(result[i] for result in results), expected, tolerance=0)


def test_empty_arrays():
    q, k = jnp.ones((2, 3, 2, 64), "bfloat16"), jnp.ones((2, 0, 2, 64), "bfloat16")
    assert adapter.attention(k, q, q).shape == k.shape
    assert not adapter.attention(q, k, k).any()


@pytest.mark.parametrize(
    ("name", "mapped", "is_one_launch"),
    [
        ("plain", "q k v", True),
        ("every_option", "q", True),
        ("every_option", "v seqused_k v_scale", True),
        ("every_option", "sinks", False),
        ("every_option", "bias", False),
        ("varlen", "q k", False),
        ("decode", "q cache_seqlens", True),
        ("decode", "k_cache", False),
        ("append", "k", False),
        ("merge", "outs lses", True),
        ("mla", "q_rope", False),
    ],
)
def test_vmap_equals_a_loop(name, mapped, is_one_launch):
    case = CASES[name]
    arrays = case.arrays()
    pairs = {key: [arrays[key], arrays[key][::-1]] for key in mapped.split()}

    def call(given):
        return case.of(adapter)(**{**arrays, **given}, **case.options())

    stacked = {key: np.stack(pair, axis=1) for key, pair in pairs.items()}
    function = jax.jit(jax.vmap(call, in_axes=1))
    assert ("while" not in function.lower(stacked).as_text()) == is_one_launch
    steps = [listed(call({key: pair[i] for key, pair in pairs.items()})) for i in range(2)]
    close(function(stacked), tuple(np.stack(results) for results in zip(*steps, strict=True)))


def test_nested_vmap():
    q, k = half(2, 3, 1, 5, 2, 64), half(3, 1, 9, 2, 64)
    out = jax.vmap(jax.vmap(lambda q, k: adapter.attention(q, k, k)), in_axes=(0, None))(q, k)
    close(out[:, :, 0], np.stack([reference.attention(x[:, 0], k[:, 0], k[:, 0]) for x in q]))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3, "return_residual": True},
        {"bias": half(1, 4, 20, 37), "mask": single(2, 1, 20, 37) > -1},
        {"mask": single(20, 37) > -1, "local_window_size": 7},
        {"local_window_size": (30, 2), "bias": single(37).astype("float16")},
        {"query_seq_lengths": ints(20, 3), "key_value_seq_lengths": ints(5, 37), "is_causal": True},
    ],
    ids="-".join,
)
def test_dot_product_attention_matches_jaxs(options):
    arrays = CASES["plain"].arrays().values()
    expected = jax.nn.dot_product_attention(*map(np.float32, arrays), **options)
    close(adapter.dot_product_attention(*arrays, **options), expected)


def test_dot_product_attention_has_jaxs_signature_and_takes_no_batch():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    shared = parameters(adapter.dot_product_attention)[:-5]  # less segment_ids and flax's four
    assert shared == parameters(jax.nn.dot_product_attention)
    q, k, v = (array[0] for array in CASES["plain"].arrays().values())
    expected = reference.attention(q[None], k[None], v[None])[0]
    assert_close(np.asarray(adapter.dot_product_attention(q, k, v)), expected, "bfloat16", 1e-2)


def test_bad_arguments_are_named():
    q = jnp.ones((1, 4, 2, 64), "bfloat16")
    for error, message, options in [
        (Unsupported, "leave out out=", {"out": q}),
        (Unsupported, "leave out stream=", {"stream": 0}),
        (InvalidArgument, "seqused_k must have shape", {"seqused_k": offsets(1, 2)}),
        (InvalidArgument, "bias must be a JAX or NumPy array", {"bias": [0.0]}),
        (InvalidArgument, "softcap must be None or above zero", {"softcap": 0.0}),
        (InvalidArgument, "static under jit", {"causal": jnp.array(True)}),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            adapter.attention(q, q, q, **options)
    with pytest.raises(InvalidArgument, match=r"softcap .* cannot be traced"):
        jax.jit(lambda softcap: adapter.attention(q, q, q, softcap=softcap))(0.5)


@pytest.mark.parametrize("q_scale", [None, 0.5, np.float32([[0.5], [2.0]])], ids=type)
def test_a_traced_scale(q_scale):
    arrays, scales = CASES["plain"].arrays(), np.float32([0.2, -0.1, 0.0])
    options = {"q_scale": q_scale, "causal": True}
    call = jax.jit(lambda scale: adapter.attention(**arrays, scale=scale, **options))
    expected = np.stack([reference.attention(**arrays, scale=s, **options) for s in scales])
    close(np.stack([call(scale) for scale in scales]), expected)
    close(jax.vmap(call)(scales), expected)


def test_a_traced_scale_passes_gradients_on_and_has_none_itself():
    q, k, v = CASES["plain"].arrays().values()

    def loss(q, scale):
        return adapter.dot_product_attention(q, k, v, scale=scale).astype("float32").sum()

    close(jax.jit(jax.grad(loss))(q, 0.2), jax.grad(partial(loss, scale=0.2))(q))
    with pytest.raises(Unsupported, match="scale has no gradient"):
        jax.grad(loss, 1)(q, 0.2)
    with pytest.raises(InvalidArgument, match="scale must be one real number"):
        jax.jit(loss)(q, np.ones(2))


def test_flax_linen_loses_no_setting_silently():
    from flax import linen

    x, keys = half(2, 9, 128), {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    layer = linen.MultiHeadDotProductAttention(2, dtype=jnp.bfloat16, dropout_rate=0.5)
    ours = layer.clone(attention_fn=adapter.dot_product_attention)
    weights = layer.init(keys, x, deterministic=True)
    with pytest.raises(Unsupported, match=r"dropout_rate is 0\.5"):
        ours.apply(weights, x, deterministic=False, rngs=keys)
    with pytest.raises(Unsupported, match="qk_attn_weights_einsum"):
        einsums = ("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls")
        custom = ours.clone(**dict.fromkeys(einsums, lambda: jnp.einsum))
        custom.apply(weights, x, deterministic=True)

    mask = linen.make_causal_mask(x[..., 0])
    with pytest.raises(InvalidArgument, match="pass mask != 0"):
        ours.apply(weights, x, mask=mask, deterministic=True)
    expected = layer.apply(weights, x, mask=mask, deterministic=True)
    close(ours.apply(weights, x, mask=mask != 0, deterministic=True), expected, 4e-2)


def test_the_handler_refuses_buffers_of_other_sizes_than_its_plan(monkeypatch):
    monkeypatch.setattr(_ffi, "_size", lambda buffer: 2)
    q = jnp.ones((1, 3, 3, 64), "bfloat16")
    with pytest.raises(Exception, match="buffer 0 has 1152 bytes, but the plan is for 2"):
        adapter.attention(q, q, q).block_until_ready()


def test_the_handler_refuses_host_arrays():
    jax.ffi.register_ffi_target("on_the_host", _native.xla_handler(), platform="cpu")
    array = jax.device_put(np.ones(4, np.float32), jax.devices("cpu")[0])
    with pytest.raises(Exception, match="the arrays are in host memory"):
        jax.ffi.ffi_call("on_the_host", array)(array).block_until_ready()
