"""A call of every public function, on host arrays, for each adapter to make in its own way."""

import inspect
import pickle
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

import aot_attention
from checking import FP8, assert_same_bits, ints, normal, offsets, upload

RNG = np.random.default_rng(0)


def half(*shape):
    return normal(RNG, shape, "bfloat16")


def single(*shape):
    return normal(RNG, shape, "float32")


class Case(NamedTuple):
    function: str
    arguments: dict

    def of(self, module) -> Callable:
        return reduce(getattr, self.function.split("."), module)

    def arrays(self, convert=lambda array: array):
        return {k: convert(v) for k, v in self.arguments.items() if isinstance(v, np.ndarray)}

    def options(self):
        return {k: v for k, v in self.arguments.items() if not isinstance(v, np.ndarray)}

    def assert_is_wrapped_in(self, adapter):
        function, plain = self.of(adapter), self.of(aot_attention)
        assert inspect.signature(function) == inspect.signature(plain)
        assert pickle.loads(pickle.dumps(function)) is function
        plans = [
            aot_attention.explain(f, **self.arguments, device="sm_90") for f in (function, plain)
        ]
        assert plans[0] == plans[1]

    def assert_as_the_plain_api(self, results, to_numpy):
        plain = self.of(aot_attention)(**self.arrays(upload), **self.options())
        assert isinstance(results, tuple) == isinstance(plain, tuple)
        for actual, expected in zip(listed(results), listed(plain), strict=True):
            actual = to_numpy(actual)
            assert actual.dtype.name == str(expected.dtype)
            assert_same_bits(actual, expected.numpy().astype(actual.dtype))


def listed(results):
    return [r for r in results if r is not None] if isinstance(results, tuple) else [results]


def _case(function, **arguments):
    return Case(function, arguments)


_BATCHED = {"q": half(2, 20, 4, 64), "k": half(2, 37, 2, 64), "v": half(2, 37, 2, 64)}
_PACKED = {"q": half(30, 4, 64), "k": half(45, 2, 64), "v": half(45, 2, 64)}
_PAGES = {"k_cache": half(6, 16, 2, 64), "v_cache": half(6, 16, 2, 64)}
_TABLE = np.array([[4, 1, 3], [0, 5, 2]], np.int32)
_TABLES = {"cos": single(50, 16), "sin": single(50, 16)}
_LONG = {"q": half(1, 70, 4, 64), "k": half(1, 70, 2, 64), "v": half(1, 70, 2, 64)}
_COMPRESSED = {"q": _LONG["q"], "k_compressed": half(1, 3, 2, 64)}
_CHOICE = {"block_size": 16, "num_blocks": 4}

CASES = {
    "plain": _case("attention", **_BATCHED),
    "every_option": _case(
        "attention", **_BATCHED, bias=single(4, 1, 37), seqused_q=ints(20, 7),
        seqused_k=ints(30, 37), scale=0.2, causal=True, align="top_left", window=(9, None),
        softcap=4.0, alibi_slopes=single(4), sinks=single(4), q_scale=0.5, v_scale=single(2, 2),
        pack_gqa=False, sm_margin=1, return_lse=True,
    ),
    "copied": _case("attention", q=half(1, 9, 2, 20), k=half(1, 9, 2, 20), v=half(1, 9, 2, 11)),
    "fp8": _case("attention", **{name: array.astype(FP8) for name, array in _BATCHED.items()}),
    "varlen": _case(
        "attention_varlen", **_PACKED, cu_seqlens_q=offsets(11, 19), cu_seqlens_k=offsets(40, 5),
        max_seqlen_q=19, causal=True, num_splits=2, return_lse=True,
    ),
    "decode": _case(
        "attention_with_kvcache", q=half(2, 1, 4, 64), **_PAGES, page_table=_TABLE,
        cache_seqlens=ints(40, 17), return_lse=True,
    ),
    "append": _case(
        "append_kv", k=half(2, 3, 2, 64), v=half(2, 3, 2, 64), **_PAGES, page_table=_TABLE,
        cache_seqlens=ints(15, 0), k_scale=2.0,
    ),
    "store": _case(
        "store_kv", k=half(4, 2, 64), v=half(4, 2, 64), **_PAGES, slots=ints(95, -1, 17),
        v_scale=single(2),
    ),
    "rotary": _case("apply_rotary", x=half(2, 5, 4, 64), **_TABLES, offsets=7),
    "packed_rotary": _case(
        "apply_rotary", x=half(9, 4, 64), **_TABLES, offsets=ints(3, 20), cu_seqlens=offsets(4, 5),
        interleaved=True,
    ),
    "merge": _case("merge_states", outs=half(3, 2, 5, 4, 64), lses=single(3, 2, 4, 5)),
    "packed_merge": _case("merge_states", outs=half(2, 5, 4, 64), lses=single(2, 4, 5)),
    "mla": _case(
        "mla_decode", q_latent=half(2, 1, 4, 512), q_rope=half(2, 1, 4, 64),
        latent_cache=half(2, 40, 512), rope_cache=half(2, 40, 64), cache_seqlens=ints(40, 13),
        scale=0.05, return_lse=True,
    ),
    "packed_mla": _case(
        "mla_decode", q_latent=half(3, 4, 512), q_rope=None, latent_cache=half(2, 40, 512),
        rope_cache=None, cu_seqlens_q=offsets(2, 1), sinks=single(4), latent_scale=single(1),
        scale=0.05, return_lse=True,
    ),
    "sparse_mla": _case(
        "sparse_mla", q_latent=half(2, 4, 512), q_rope=half(2, 4, 64), latent_cache=half(5, 8, 512),
        rope_cache=half(5, 8, 64), indices=RNG.integers(-1, 40, (2, 9), np.int32),
        counts=ints(9, 4), scale=0.05, rope_scale=0.5, return_lse=True,
    ),
    "selected": _case(
        "selected_attention", **_BATCHED, block_size=16, return_lse=True,
        block_indices=RNG.integers(0, 3, (2, 20, 2, 2), np.int32),
    ),
    "nsa": _case("nsa.attention", **_LONG, gates=half(1, 70, 4, 3), window_size=8, **_CHOICE),
    "pool": _case("nsa.mean_pool", x=_LONG["k"]),
    "packed_pool": _case("nsa.mean_pool", x=_LONG["k"][0], cu_seqlens=offsets(33, 37)),
    "compressed": _case(
        "nsa.compressed_attention", **_COMPRESSED, v_compressed=half(1, 3, 2, 64), return_lse=True
    ),
    "select": _case("nsa.select_blocks", **_COMPRESSED, lse=single(1, 4, 70) + 3, **_CHOICE),
    "backward": _case(
        "attention_backward", grad_out=half(2, 20, 4, 64), **_BATCHED, out=half(2, 20, 4, 64),
        lse=single(2, 4, 20) + 6, sinks=single(4), deterministic=True,
    ),
}  # fmt: skip
