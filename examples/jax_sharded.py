"""Attention and its gradient, with the batch sharded. Run: python examples/jax_sharded.py"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from aot_attention.jax import attention


def loss(q: Any, k: Any, v: Any) -> Any:
    return jnp.square(attention(q, k, v, causal=True).astype(jnp.float32)).mean()


def main() -> None:
    devices = jax.device_count()
    with jax.set_mesh(jax.make_mesh((devices,), ("batch",))):
        qkv = jax.random.normal(jax.random.key(0), (3, devices, 128, 4, 64), jnp.bfloat16)
        q, k, v = (jax.device_put(array, PartitionSpec("batch")) for array in qkv)
        value, gradient = jax.jit(jax.value_and_grad(loss))(q, k, v)
    print(f"loss {value:.4f} on {devices} devices; q's gradient is sharded as q is:")
    print(gradient.sharding.is_equivalent_to(q.sharding, q.ndim))


if __name__ == "__main__":
    main()
