"""flax's layers with `flax_attention`, beside the same layers with their own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from aot_attention import InvalidArgument, Unsupported, reference
from aot_attention.jax import flax_attention

from .calls import half, single
from .test_jax import close

# flax uses JAX's private modules, so it cannot always be imported beside the newest JAX.
linen, nnx = (
    pytest.importorskip(f"flax.{name}", exc_type=ImportError) for name in ("linen", "nnx")
)
pytestmark = pytest.mark.usefixtures("xla")
KEYS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}


def linen_layer(x, **settings):
    layer = linen.MultiHeadDotProductAttention(2, **settings)
    state = layer.init(KEYS, x, deterministic=True)

    def call(x, **options):
        out, changed = layer.apply(state, x, mutable=["cache"], rngs=KEYS, **options)
        state.update(changed)
        return out

    return call


def nnx_layer(x, decode=False, **settings):
    layer = nnx.MultiHeadAttention(2, x.shape[-1], decode=decode, rngs=nnx.Rngs(0), **settings)
    if decode:
        layer.init_cache(x.shape, settings["dtype"])
    return layer


EACH_KIND = pytest.mark.parametrize("make", [linen_layer, nnx_layer])


@EACH_KIND
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_masks_and_batch_axes(make, batch):
    x = single(*batch, 9, 128)
    used = single(*batch, 9) + (np.arange(9) == 0) * 9 > 0
    mask = linen.combine_masks(
        linen.make_causal_mask(used), linen.make_attention_mask(used | 1, used)
    )
    ours = make(x, dtype=jnp.bfloat16, attention_fn=flax_attention)
    close(ours(x, mask=mask), make(x, dtype=jnp.bfloat16)(x, mask=mask), 4e-2)


@EACH_KIND
def test_decoding_gives_the_causal_result(make):
    x = single(2, 4, 128)
    layer = make(x, dtype=jnp.bfloat16, decode=True, attention_fn=flax_attention)
    decoded = np.concatenate([layer(x[:, i : i + 1]) for i in range(4)], 1)
    close(decoded, make(x, dtype=jnp.bfloat16)(x, mask=linen.make_causal_mask(x[..., 0])), 4e-2)


@EACH_KIND
def test_a_default_layer_trains_in_float32(make):
    x = single(2, 9, 128)

    def gradient(layer):
        return jax.grad(lambda x: jnp.square(layer(x)).sum())(x)

    with jax.default_matmul_precision("highest"):
        close(gradient(make(x, attention_fn=flax_attention)), gradient(make(x)), 1e-4)


@EACH_KIND
def test_dropout_follows_the_layers_settings(make):
    x, settings = single(2, 9, 128), {"dtype": jnp.bfloat16, "dropout_rate": 0.5}
    expected = make(x, **settings)(x, deterministic=True)
    settings["attention_fn"] = flax_attention
    close(make(x, **settings)(x, deterministic=True), expected, 4e-2)
    dropped = make(x, **settings, broadcast_dropout=False)(x, deterministic=False)
    assert np.abs(np.float32(dropped - expected)).max() > 0.3
    with pytest.warns(UserWarning, match="broadcast_dropout=False"):
        close(make(x, **settings)(x, deterministic=False), dropped, 0)


def test_dropout_with_a_bias_that_part_of_the_batch_shares():
    q, bias, rng = half(2, 3, 9, 2, 64), single(2, 1, 2, 9, 9), jax.random.key(2)
    out = flax_attention(q, q, q, bias, None, False, rng, 0.25, is_causal=True)
    flat, seed = q.reshape(6, 9, 2, 64), jax.random.bits(rng, (2,))
    options = {"bias": bias[:, 0].repeat(3, 0), "causal": True, "dropout": 0.25, "seed": seed}
    close(out, reference.attention(flat, flat, flat, **options).reshape(q.shape))


@EACH_KIND
def test_what_the_kernels_cannot_give_is_refused(make):
    x, q = single(1, 9, 128), half(2, 9, 2, 64)
    with pytest.raises(Unsupported, match="sow_weights"):
        make(x, dtype=jnp.bfloat16, attention_fn=flax_attention)(x, sow_weights=True)
    with pytest.raises(InvalidArgument, match="dropout_rng"):
        flax_attention(q, q, q, dropout_rate=0.1)
    with pytest.raises(InvalidArgument, match="same leading axes"):
        flax_attention(q, q[0], q[0])
