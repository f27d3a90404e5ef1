"""A call for each family of kernels and each way in which it hands shared memory on.

At `size` 1 a call suits the emulator, yet goes round its rings. Larger ones keep a GPU busy.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

import aot_attention
from aot_attention._launch import driver as _driver
from checking import FP8, ints, normal, upload

DTYPE = "bfloat16"


class Call(NamedTuple):
    family: str  # how the name of its main kernel starts
    function: str
    args: tuple
    options: dict

    def bound(self, to_device=upload):
        """A function that makes the call, and returns the arrays that it wrote."""
        args, options = map(to_device, self.args), self.options.items()
        function = getattr(aot_attention, self.function)
        call = partial(function, *args, **{name: to_device(value) for name, value in options})
        plan = aot_attention.explain(function, *call.args, **call.keywords)
        launched = [step.kernel.name for step in plan._steps if hasattr(step, "kernel")]
        assert any(name.startswith(self.family) for name in launched), launched
        return lambda: [array for array in call() if array is not None]


def _forward(rng, size, dtype=DTYPE, kv_dtype=None, bias=False, dim=128, **options):
    """A negative scale makes the kernel rewrite Q in shared memory."""
    options |= {"scale": -0.1, "return_lse": True}
    q = normal(rng, (1, 200 * size, 2 * size, dim), dtype)
    k, v = (normal(rng, (1, 600 * size, 2 * size, dim), kv_dtype or dtype) for _ in "kv")
    if bias:
        options["bias"] = normal(rng, (1, 1, 200 * size, 600 * size), DTYPE)
    return Call("forward", "attention", (q, k, v), options)


def _gathered(rng, size, dtype=DTYPE, kv_dtype=None, queries=20, **options):
    """Pages of one key, which cp.async gathers. At larger sizes the keys are split too."""
    keys = 600 * size**2
    q = normal(rng, (queries, 2 * size, 128), dtype)
    k, v = (normal(rng, (keys, 1, size, 128), kv_dtype or dtype) for _ in "kv")
    table = rng.permutation(keys).astype(np.int32)[None]
    args = (q, k, v, ints(0, queries), ints(0, keys))
    options |= {"page_table": table, "return_lse": True}
    return Call("forward", "attention_varlen", args, options)


def _gathered_ranges(rng, size, **options):
    """One thread block takes three tiles. Only before another does V need a fence of its own in
    the emulator: elsewhere a fence for K, which the same warp gathers, covers it."""
    if size == 1:
        options["sm_margin"] = _driver.device(0).multiprocessors - 1
    return _gathered(rng, size, queries=140, key_ranges=ints(70, 2**30), **options)


def _decode(rng, size, kv_dtype=DTYPE):
    q = normal(rng, (2 * size, 1, 4 * size, 64), DTYPE)
    k, v = (normal(rng, (2 * size, 2400, size, 64), kv_dtype) for _ in "kv")
    options = {"cache_seqlens": ints(*[2390, 2400] * size), "return_lse": True}
    return Call("decode", "attention_with_kvcache", (q, k, v), options)


def _mla(rng, size, heads):
    lengths = [330, 20, 300] * size * size
    q = [normal(rng, (len(lengths), 1, heads, width), DTYPE) for width in (512, 64)]
    caches = [normal(rng, (len(lengths), 330, width), DTYPE) for width in (512, 64)]
    options = {"cache_seqlens": ints(*lengths), "scale": 0.07, "num_splits": 1, "return_lse": True}
    return Call("mla", "mla_decode", (*q, *caches), options)


def _sparse_mla(rng, size, heads, kv_dtype=DTYPE):
    q = [normal(rng, (3 * size * size, heads, width), DTYPE) for width in (512, 64)]
    caches = [normal(rng, (50 * size, 8, width), kv_dtype) for width in (512, 64)]
    indices = rng.integers(-9, 400 * size, (len(q[0]), 300), np.int32)
    options = {"scale": 0.07, "return_lse": True}
    return Call("mla", "sparse_mla", (*q, *caches, indices), options)


def _sparse(rng, size):
    q = normal(rng, (size, 12 * size**2, 16, 128), DTYPE)
    k, v = (normal(rng, (size, 1024 * size, 1, 128), DTYPE) for _ in "kv")
    indices = rng.integers(0, 16 * size, (*q.shape[:2], 1, 2 * size), np.int32)
    return Call("sparse_attend", "selected_attention", (q, k, v, indices), {"return_lse": True})


def _backward(rng, size, dim, value_dim=128, dtype=DTYPE, **options):
    """The LSE need not be the forward pass's, only as large."""
    q, k, v, out, grad_out = (
        normal(rng, (1, 300 * size, size, width), dtype) for width in [dim] * 2 + [value_dim] * 3
    )
    lse = np.full((1, size, 300 * size), 8, np.float32)
    args = (grad_out, q, k, v, out, lse)
    return Call("backward", "attention_backward", args, {"deterministic": True, **options})


CALLS = {
    "forward": _forward,
    "forward-bias": partial(_forward, bias=True),
    "forward-ranges": partial(_forward, key_ranges=ints(70, 2**30)),
    "forward-bias-ranges": partial(_forward, bias=True, key_ranges=ints(70, 2**30)),
    "forward-ranges-gathered": _gathered_ranges,
    "forward-bias-ranges-gathered": partial(_gathered_ranges, softcap=30.0),
    "forward-fp8": partial(_forward, dtype=FP8),
    "forward-fp8-cache": partial(_forward, kv_dtype=FP8),
    "forward-gathered": _gathered,
    "forward-bias-gathered": partial(_gathered, softcap=30.0),  # the kernel that takes a bias
    "forward-fp8-gathered": partial(_gathered, dtype=FP8),
    "forward-fp8-cache-gathered": partial(_gathered, kv_dtype=FP8),
    "forward-float32": partial(_forward, dtype="float32", dim=64),
    "forward-512": partial(_forward, kv_dtype=FP8, dim=512),
    "decode": _decode,
    "decode-fp8-cache": partial(_decode, kv_dtype=FP8),
    "mla": partial(_mla, heads=16),
    "mla-cluster": partial(_mla, heads=128),
    "mla-sparse": partial(_sparse_mla, heads=16),
    "mla-sparse-fp8-cluster": partial(_sparse_mla, heads=128, kv_dtype=FP8),
    "sparse": _sparse,
    "backward": partial(_backward, dim=128),
    "backward-late-dq": partial(_backward, dim=64, value_dim=64),
    "backward-192": partial(_backward, dim=192),
    "backward-two-sweeps": partial(_backward, dim=256, value_dim=256),
    "backward-float32": partial(_backward, dim=128, dtype="float32"),
    "backward-512": partial(_backward, dim=512, value_dim=512),
    "backward-wide": partial(_backward, dim=192, softcap=30.0),
}
WITHOUT_ASYNC_PROXY = ["forward-float32", "backward-float32", "backward-512"]
HOPPER_ONLY = [name for name in CALLS if name.startswith("forward") and "fp8" in name]
HOPPER_ONLY += ["backward-late-dq", "backward-192", "backward-two-sweeps"]
ON_BOTH_ARCHITECTURES = [
    (arch, name)
    for name in CALLS
    for arch in ("sm_90", "sm_80")
    if arch == "sm_90" or name not in HOPPER_ONLY
]
