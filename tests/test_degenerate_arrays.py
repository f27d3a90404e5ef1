"""Empty axes and zero strides, in every function that launches kernels.

Autograd makes both: the gradient of `out.sum()` has only zero strides, whatever its shape.
"""

from inspect import signature
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest

import aot_attention
from aot_attention import InvalidArgument, reference
from checking import PUBLIC_FUNCTIONS, assert_same_bits, normal, offsets, upload

DTYPE = "float16"
SIZES = {
    "batch": 2,
    "queries": 23,
    "keys": 40,
    "kv_heads": 2,
    "group": 3,
    "entries": 3,
    "page_size": 8,
}
GEOMETRY = {"compress_length": 8, "compress_stride": 4}
CHOICE = {**GEOMETRY, "block_size": 16, "num_blocks": 2, "recent_blocks": 0}
NO_RESULT_AXIS = {"group", "keys", "entries", "page_size"}  # of select_blocks
CACHES = ("k_cache", "v_cache", "latent_cache", "rope_cache")


class Calls:
    """Each method returns one call's arguments by name.

    `entries` is the length of the axis that only some calls have: pages, slots or parts.
    """

    def __init__(self, rng, **sizes):
        self.rng = rng
        self.n = n = SimpleNamespace(**SIZES | sizes)
        n.heads = n.kv_heads * n.group

    def floats(self, *shape, dtype=DTYPE):
        return normal(self.rng, shape, dtype)

    def ints(self, most, *shape):
        return self.rng.integers(0, most + 1, shape, np.int32)

    def qkv(self, names="qkv", keys=None, dim=64):
        n, keys = self.n, self.n.keys if keys is None else keys
        q = self.floats(n.batch, n.queries, n.heads, dim)
        k, v = (self.floats(n.batch, keys, n.kv_heads, dim) for _ in "kv")
        return dict(zip(names, (q, k, v), strict=False))

    def packed(self, arrays):
        n = self.n
        rows = {name: x.reshape(len(x) * x.shape[1], *x.shape[2:]) for name, x in arrays.items()}
        starts_q, starts_k = (offsets(*[length] * n.batch) for length in (n.queries, n.keys))
        return rows | {"cu_seqlens_q": starts_q, "cu_seqlens_k": starts_k}

    def pages(self, names, *row_shapes):
        """The caches have a page for each key, and are empty if there is none."""
        n = self.n
        caches = {
            name: self.floats(n.keys, n.page_size, *row)
            for name, row in zip(names, row_shapes, strict=True)
        }
        table = np.arange(n.batch * n.entries, dtype=np.int32).reshape(n.batch, n.entries)
        return caches | {"page_table": table, "cache_seqlens": self.ints(20, n.batch)}

    def paged_keys(self):
        call = self.pages("kv", *[(self.n.kv_heads, 64)] * 2)
        call["seqused_k"] = call.pop("cache_seqlens")
        return call

    def scores(self):
        n = self.n
        return {
            "sinks": self.floats(n.heads, dtype="float32"),
            "alibi_slopes": abs(self.floats(n.batch, n.heads, dtype="float32")) / 16,
            "v_scale": self.floats(n.batch, n.kv_heads, dtype="float32"),
        }

    def plain(self):
        return self.qkv() | {"causal": True}

    def odd_width(self):
        return self.qkv(dim=20)

    def modified(self):
        n = self.n
        bias = self.floats(n.batch, n.heads, n.queries, n.keys)
        return self.qkv() | self.scores() | {"bias": bias, "seqused_k": self.ints(n.keys, n.batch)}

    def varlen(self):
        return self.packed(self.qkv()) | {"causal": True}

    def varlen_odd_width(self):
        return self.packed(self.qkv(dim=20)) | self.scores()

    def varlen_paged(self):
        return (
            self.packed(self.qkv("q")) | self.paged_keys() | {"cu_seqlens_k": None, "num_splits": 2}
        )

    def cached(self):
        return self.qkv(("q", "k_cache", "v_cache")) | self.scores()

    def paged(self):
        return self.qkv("q") | self.pages(CACHES[:2], *[(self.n.kv_heads, 64)] * 2)

    def decoded(self):
        """Few enough queries for the decode kernel."""
        call = self.cached()
        return call | {"q": call["q"][:, :2]}

    def decoded_paged(self):
        call = self.paged()
        return call | {"q": call["q"][:, :2]}

    def latent(self):
        n = self.n
        queries = {"q_latent": self.qkv(dim=512)["q"], "q_rope": self.qkv()["q"], "scale": 0.05}
        widths = zip(CACHES[2:], (512, 64), strict=True)
        return queries | {name: self.floats(n.batch, n.keys, width) for name, width in widths}

    def latent_paged(self):
        return self.latent() | self.pages(CACHES[2:], (512,), (64,))

    def latent_chosen(self):
        n, call = self.n, self.latent_paged()
        queries = {
            name: call[name].reshape(n.batch * n.queries, *call[name].shape[2:])
            for name in ("q_latent", "q_rope")
        }
        caches = {name: call[name] for name in (*CACHES[2:], "scale")}
        return queries | caches | {"indices": self.ints(20, n.batch * n.queries, n.entries)}

    def selection(self):
        n = self.n
        outer = (n.batch, n.queries, n.kv_heads)
        counts = self.ints(n.entries, *outer)
        return {"block_indices": self.ints(2, *outer, n.entries), "block_counts": counts}

    def selected(self):
        return self.qkv() | self.selection() | {"block_size": 16}

    def selected_packed(self):
        return self.packed(self.qkv() | self.selection()) | {"block_size": 16}

    def selected_paged(self):
        return self.selected() | self.paged_keys()

    def pooled(self):
        return {"x": self.qkv()["k"], **GEOMETRY}

    def pooled_packed(self):
        call = self.packed(self.qkv())
        return {"x": call["k"], "cu_seqlens": call["cu_seqlens_k"], **GEOMETRY}

    def compressed(self):
        n = self.n
        arrays = self.qkv(("q", "k_compressed", "v_compressed"), keys=max(n.keys // 4 - 1, 0))
        return arrays | GEOMETRY | {"seqused_k": np.full(n.batch, n.keys, np.int32)}

    def chosen(self):
        return self.compressed() | CHOICE

    def gated(self):
        """Every block is chosen, so that no near tie can part the call from the reference."""
        gates = self.floats(self.n.batch, self.n.queries, self.n.heads, 3)
        return self.qkv() | CHOICE | {"gates": gates, "num_blocks": 3, "window_size": 9}

    def gated_packed(self):
        call = self.gated()
        return call | self.packed({name: call[name] for name in ("q", "k", "v", "gates")})

    def gated_paged(self):
        return self.gated() | self.paged_keys()

    def states(self):
        n = self.n
        lses = self.floats(n.entries, n.batch, n.heads, n.queries, dtype="float32")
        return {"outs": self.floats(n.entries, n.batch, n.queries, n.heads, 64), "lses": lses}

    def rotated(self):
        tables = {name: self.floats(50, 8 * self.n.entries) for name in ("cos", "sin")}
        return {"x": self.qkv()["q"], **tables, "offsets": self.ints(9, self.n.batch)}

    def appended(self):
        n = self.n
        _, *caches = self.qkv().values()
        _, *new = self.qkv(keys=n.queries).values()
        arrays = dict(zip(("k", "v", *CACHES[:2]), (*new, *caches), strict=True))
        return arrays | {"cache_seqlens": self.ints(9, n.batch)}

    def appended_paged(self):
        return self.appended() | self.pages(CACHES[:2], *[(self.n.kv_heads, 64)] * 2)

    def stored(self):
        n = self.n
        new = {name: self.floats(n.queries, n.kv_heads, 64) for name in "kv"}
        caches = {name: self.appended_paged()[name] for name in CACHES[:2]}
        return new | caches | {"slots": np.arange(n.queries, dtype=np.int64) * 3 - 3}


KINDS = {
    "attention": ("plain", "odd_width", "modified"),
    "attention_backward": ("plain", "odd_width", "modified"),
    "attention_varlen": ("varlen", "varlen_odd_width", "varlen_paged"),
    "attention_varlen_backward": ("varlen", "varlen_odd_width"),
    "attention_with_kvcache": ("cached", "paged", "decoded", "decoded_paged"),
    "mla_decode": ("latent", "latent_paged"),
    "sparse_mla": ("latent_chosen",),
    "selected_attention": ("selected", "selected_packed", "selected_paged"),
    "selected_attention_backward": ("selected", "selected_packed"),
    "nsa.mean_pool": ("pooled", "pooled_packed"),
    "nsa.compressed_attention": ("compressed",),
    "nsa.select_blocks": ("chosen",),
    "nsa.attention": ("gated", "gated_packed", "gated_paged"),
    "merge_states": ("states",),
    "apply_rotary": ("rotated",),
    "append_kv": ("appended", "appended_paged"),
    "store_kv": ("stored",),
}
every_call = pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, kinds in KINDS.items() for kind in kinds]
)


def draw(rng, name, kind, **sizes):
    """The arguments, with those that come from a forward pass."""
    calls = Calls(rng, **sizes)
    call = getattr(calls, kind)()
    if name.endswith("_backward"):
        out, lse = getattr(reference, name.removesuffix("_backward"))(**call, return_lse=True)
        call |= {"out": out.astype(DTYPE), "lse": lse.astype("float32")}
        call["grad_out"] = calls.floats(*out.shape)
        call["grad_lse"] = calls.floats(*lse.shape, dtype="float32")
        call["deterministic"] = True
    elif name == "nsa.select_blocks":
        shared = {key: call[key] for key in calls.compressed()}
        _, lse = reference.nsa.compressed_attention(**shared, return_lse=True)
        call["lse"] = lse.astype("float32")
        del call["v_compressed"]
    elif "return_lse" in signature(attrgetter(name)(reference)).parameters:
        call["return_lse"] = True
    return call


def listed(results):
    return [x for x in results if x is not None] if isinstance(results, tuple) else [results]


def run(name, call):
    results = attrgetter(name)(aot_attention)(**{key: upload(x) for key, x in call.items()})
    return [result.numpy() for result in listed(results)]


def with_zero_strides(rng, name, call, odds):
    """Each axis of each array is broadcast with these odds, where the function allows it."""

    def repeated(key, array):
        is_cache = key in CACHES or (key in "kv" and "page_table" in call)
        is_written = is_cache and name in ("append_kv", "store_kv")
        if not isinstance(array, np.ndarray) or key.startswith("cu_seqlens") or is_written:
            return array
        if (name, key) in (("append_kv", "page_table"), ("store_kv", "slots")):
            return array  # Two tokens would share a slot.
        cut = rng.random(array.ndim) < odds
        cut[-1] &= not is_cache
        if not array.size:
            strides = np.cumprod([array.itemsize, *np.maximum(array.shape[:0:-1], 1)])[::-1]
            return np.ndarray(array.shape, array.dtype, np.zeros(1), 0, tuple(strides * ~cut))
        return np.broadcast_to(array[tuple(slice(1 if c else None) for c in cut)], array.shape)

    return {key: repeated(key, value) for key, value in call.items()}


def test_every_function_is_drawn():
    assert set(KINDS) == PUBLIC_FUNCTIONS


@every_call
def test_empty_axes(arch, rng, name, kind):
    """Each axis alone, then some together. Empty arrays get dense, zero and mixed strides."""
    axes = list(SIZES)
    for empty in [*([axis] for axis in axes), *(rng.choice(axes, 2) for _ in range(3))]:
        call = draw(rng, name, kind, **dict.fromkeys(empty, 0))
        if name == "nsa.select_blocks" and "group" in empty and set(empty) <= NO_RESULT_AXIS:
            with pytest.raises(InvalidArgument, match="q has no heads"):
                run(name, call)
            continue
        hollow = {key: x for key, x in call.items() if isinstance(x, np.ndarray) and not x.size}
        expected = listed(attrgetter(name)(reference)(**call)) if hollow else []
        for odds in (0, 1, 0.5) if hollow else ():
            strided = with_zero_strides(rng, name, call, odds)
            print("empty:", empty, {key: strided[key].strides for key in hollow})
            results = run(name, call | {key: strided[key] for key in hollow})
            for actual, right in zip(results, expected, strict=True):
                assert actual.shape == right.shape
                limit = 2.0**-9 * np.abs(right[np.isfinite(right)]).max(initial=0)
                np.testing.assert_allclose(actual, right, rtol=0, atol=limit)


@every_call
def test_zero_strides_change_no_bit(arch, rng, name, kind):
    for odds in (1, 0.5, 0.25):
        call = with_zero_strides(rng, name, draw(rng, name, kind), odds)
        print({key: x.strides for key, x in call.items() if isinstance(x, np.ndarray)})
        dense = {key: x.copy() if isinstance(x, np.ndarray) else x for key, x in call.items()}
        for actual, expected in zip(run(name, call), run(name, dense), strict=True):
            assert_same_bits(actual, expected)
