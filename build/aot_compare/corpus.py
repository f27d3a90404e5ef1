"""Seeded calls of every operation, at sizes from one token to a large model's batch.

A planner's threshold shows only if some call falls close to it, so sizes are drawn on a logarithmic
scale and are seldom round. A few calls are invalid, or empty.
"""

import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

FP8 = "float8_e4m3fn"
Arguments: TypeAlias = dict[str, Any]
T = TypeVar("T")


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "int32"
    strides: tuple[int, ...] = ()  # in elements; dense if empty
    offset: int = 0  # in elements, from an aligned address

    def __repr__(self) -> str:
        layout = f"/{list(self.strides)}+{self.offset}" if self.strides else ""
        return f"{self.dtype}{list(self.shape)}{layout}".replace(" ", "")


class Call(NamedTuple):
    function: str
    arguments: Arguments

    def __str__(self) -> str:
        return f"{self.function}({', '.join(f'{k}={v!r}' for k, v in self.arguments.items())})"


class _Draw(random.Random):
    def one_of(self, *choices: T) -> T:
        return self.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def size(self, most: int, least: int = 1) -> int:
        exponent = self.uniform(math.log2(least), math.log2(most))
        return 1 << round(exponent) if self.chance(0.3) else round(2**exponent)

    def half(self) -> str:
        return self.one_of("bfloat16", "float16")

    def some(self, probability: float, /, **arguments: Any) -> Arguments:
        return {name: value for name, value in arguments.items() if self.chance(probability)}

    def array(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Mostly dense. Otherwise heads-first, a slice of a wider array, or misaligned."""
        if self.chance(0.85):
            return Array(shape, dtype)
        order, width, offset = list(range(len(shape))), shape[-1], 0
        if len(shape) > 2 and self.chance(0.5):
            order[-3:-1] = order[-2], order[-3]
        else:
            width, offset = self.one_of((3 * width, 0), (3 * width, 0), (width + 1, 0), (width, 1))
        strides, step = [1] * len(shape), width
        for axis in reversed(order[:-1]):
            strides[axis], step = step, step * shape[axis]
        return Array(shape, dtype, tuple(strides), offset)


def _operands(
    draw: _Draw,
    rows: tuple[int, ...],
    key_rows: tuple[int, ...],
    *,
    fp8: bool = False,
    may_be_wide: bool = False,
) -> Arguments:
    """q, k, v and out. The rows are their axes before the heads."""
    kv_heads, group = draw.one_of(1, 1, 2, 4, 8, 8, 32), draw.one_of(1, 1, 2, 3, 4, 7, 8, 16, 64)
    dim = draw.one_of(64, 64, 64, 128, 128, 128, 128, 32, 80, 96, 192, 192, 256, 256)
    value_dim = draw.one_of(128, 192) if dim == 192 else dim
    half = draw.half()
    q_dtype, kv_dtype = draw.one_of(*[(half, half)] * 5, *[(half, FP8), (FP8, FP8)] * fp8)
    if may_be_wide and draw.chance(0.06):
        half = q_dtype = kv_dtype = draw.one_of("float32", "float32", half)
        dim = value_dim = draw.one_of(dim, 512) if half == "float32" else 512
    heads = kv_heads * group
    return {
        "q": draw.array((*rows, heads, dim), q_dtype),
        "k": draw.array((*key_rows, kv_heads, dim), kv_dtype),
        "v": draw.array((*key_rows, kv_heads, value_dim), kv_dtype),
        "out": draw.array((*rows, heads, value_dim), "bfloat16" if q_dtype == FP8 else half),
    }


def _lse(q: Array) -> Array:
    *batch, tokens, heads, _ = q.shape
    return Array((*batch, heads, tokens), "float32")


def _maybe_lse(draw: _Draw, q: Array) -> Arguments:
    return {"return_lse": True, "lse": _lse(q)} if draw.chance(0.3) else {}


def _scores(draw: _Draw, batch: int, given: Arguments) -> Arguments:
    heads, kv_heads = given["q"].shape[-2], given["k"].shape[-2]
    scales = (0.5, Array((batch, kv_heads), "float32"))
    window = draw.size(8192, 16), draw.one_of(None, 0, 100)
    return {
        **draw.some(0.5, causal=True),
        **draw.some(0.12, window=window, align="top_left", scale=0.3, pack_gqa=draw.chance(0.5)),
        **draw.some(0.08, softcap=30.0, alibi_slopes=Array((batch, heads), "float32")),
        **draw.some(0.04, chunk=draw.size(8192, 16)),
        **draw.some(0.08, sinks=Array((heads,), "float32")),
        **draw.some(0.06, **{f"{name}_scale": draw.choice(scales) for name in "qkv"}),
    }


def _ranges_and_dropout(draw: _Draw, q: Array) -> Arguments:
    dropout = {"dropout": 0.1, "seed": draw.one_of(7, Array((2,)))} if draw.chance(0.06) else {}
    return dropout | draw.some(0.06, key_ranges=Array((*q.shape[:-2], 2)))


def _pages(draw: _Draw, batch: int, keys: int) -> tuple[tuple[int, int], Arguments]:
    """The first two axes of a pool, and its table."""
    size = draw.one_of(1, 4, 8, 16, 16, 48, 64, 64, 256, 512)
    columns = -(-keys // size)
    return (batch * columns, size), {"page_table": Array((batch, columns))}


def _batched(draw: _Draw, is_forward: bool = True) -> Arguments:
    batch, queries = draw.size(32), draw.size(32768, 8)
    keys = queries if draw.chance(0.6) else draw.size(32768, 8)
    given = _operands(draw, (batch, queries), (batch, keys), fp8=is_forward, may_be_wide=True)
    given |= _scores(draw, batch, given)
    given |= draw.some(0.12, seqused_q=Array((batch,)), seqused_k=Array((batch,)))
    given |= _ranges_and_dropout(draw, given["q"])
    if draw.chance(0.06):
        side, heads = draw.one_of(64, 128), draw.one_of(1, given["q"].shape[2])
        blocks = Array((batch, heads, -(-queries // side), -(-keys // side)), "bool")
        given |= {"block_mask": blocks, "mask_block": side}
    if draw.chance(0.2) and queries * keys < 2**24:
        sizes = (batch, given["q"].shape[2], queries)
        dtype = draw.one_of("bool", "float32", given["out"].dtype)
        given["bias"] = Array((*(draw.one_of(1, size) for size in sizes), keys), dtype)
    return given | (_maybe_lse(draw, given["q"]) if is_forward else {})


def _packed(draw: _Draw, is_forward: bool = True) -> Arguments:
    batch, tokens = draw.size(256), draw.size(65536, 16)
    key_rows: tuple[int, ...] = (tokens * draw.one_of(1, 1, 3),)
    table: Arguments = {}
    if is_forward and draw.chance(0.4):
        key_rows, table = _pages(draw, batch, draw.size(32768, 16))
    given = _operands(draw, (tokens,), key_rows, fp8=is_forward, may_be_wide=True) | table
    given |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), Array((batch + 1,)))
    given |= _scores(draw, batch, given)
    given |= _ranges_and_dropout(draw, given["q"])
    given |= draw.some(0.2, seqused_k=Array((batch,)), num_splits=draw.size(256))
    given |= draw.some(0.2, max_seqlen_q=tokens, max_seqlen_k=tokens)
    return given | (_maybe_lse(draw, given["q"]) if is_forward else {})


def _with_gradients(draw: _Draw, given: Arguments) -> Arguments:
    for name in ("out", "q", "k", "v", "bias", "sinks"):
        if name in given and given[name].dtype != "bool":
            given[f"grad_{name}"] = draw.array(given[name].shape, given[name].dtype)
    return given | {"lse": _lse(given["q"])} | draw.some(0.2, grad_lse=_lse(given["q"]))


def _backward(forward: Callable[[_Draw, bool], Arguments]) -> Callable[[_Draw], Arguments]:
    def arguments(draw: _Draw) -> Arguments:
        return _with_gradients(draw, forward(draw, False)) | draw.some(0.4, deterministic=True)

    return arguments


def _cache(draw: _Draw, batch: int) -> tuple[tuple[int, int], Arguments]:
    """The first two axes of a cache, and the arguments that say which of its keys count."""
    capacity = draw.size(131072, 32)
    rows, given = _pages(draw, batch, capacity) if draw.chance(0.35) else ((batch, capacity), {})
    given |= draw.some(0.55, cache_seqlens=Array((batch,)))
    return rows, given | draw.some(0.15, num_splits=draw.size(64))


def _kvcache(draw: _Draw) -> Arguments:
    tokens = draw.one_of(1, 1, 1, draw.randint(2, 10), draw.size(128, 8), draw.size(512, 16))
    batch = draw.size(256 if tokens < 8 else 8)
    rows, given = _cache(draw, batch)
    given = _operands(draw, (batch, tokens), rows, fp8=True) | given
    given |= _scores(draw, batch, given) | _maybe_lse(draw, given["q"])
    given |= draw.some(0.08, cache_batch_idx=Array((batch,)), cache_leftpad=Array((batch,)))
    given["k_cache"], given["v_cache"] = given.pop("k"), given.pop("v")
    return given


def _mla(draw: _Draw) -> Arguments:
    batch, dtype = draw.size(256), draw.half()
    queries = batch, draw.one_of(1, 1, 2, 3, 4), draw.one_of(1, 2, 4, 6, 8, 16, 20, 32, 64, 128)
    rows, given = _cache(draw, batch)
    joint = (rows[1] * 576, 576, 1) if draw.chance(0.5) else ()
    given |= {
        "q_latent": draw.array((*queries, 512), dtype),
        "q_rope": draw.array((*queries, 64), dtype),
        "latent_cache": Array((*rows, 512), dtype, joint),
        "rope_cache": Array((*rows, 64), dtype, joint),
        "out": draw.array((*queries, 512), dtype),
        "scale": 0.1,
    }
    return given | draw.some(0.5, causal=True) | _maybe_lse(draw, given["out"])


def _packed_mla(draw: _Draw, rows: tuple[int, ...], tokens: int) -> Arguments:
    queries, dtype = (tokens, draw.one_of(8, 16, 20, 64, 128)), draw.half()
    width, stored = draw.one_of(512, 512, 256), draw.one_of(dtype, "float8_e4m3fn")
    return {
        "q_latent": Array((*queries, width), dtype),
        "q_rope": Array((*queries, 64), dtype),
        "latent_cache": Array((*rows, width), stored),
        "rope_cache": Array((*rows, 64), dtype),
        "out": Array((*queries, width), dtype),
        "scale": 0.1,
    } | draw.some(0.2, latent_scale=0.5, sinks=Array(queries[1:], "float32"))


def _any_mla(draw: _Draw) -> Arguments:
    if draw.chance(0.7):
        return _mla(draw)
    batch = draw.size(256)
    rows, given = _cache(draw, batch)
    given |= _packed_mla(draw, rows, batch * draw.one_of(1, 2, 5))
    return given | {"cu_seqlens_q": Array((batch + 1,))}


def _sparse_mla(draw: _Draw) -> Arguments:
    tokens = draw.size(4096)
    given = _packed_mla(draw, (draw.size(4096), 64), tokens)
    given["indices"] = Array((tokens, draw.one_of(128, 512, 2048)))
    return given | draw.some(0.5, counts=Array((tokens,)))


def _tokens(draw: _Draw) -> tuple[int, tuple[int, ...], Arguments]:
    """A number of sequences, the axes of their tokens, and `cu_seqlens` if they are packed."""
    batch, tokens = draw.size(64), draw.size(16384)
    if draw.chance(0.4):
        return batch, (tokens,), {"cu_seqlens": Array((batch + 1,))}
    return batch, (batch, tokens), {}


def _append(draw: _Draw) -> Arguments:
    batch, rows, given = _tokens(draw)
    slots, table = _pages(draw, batch, 20000) if draw.chance(0.5) else ((batch, 20000), {})
    new, is_fp8 = _operands(draw, rows, rows), draw.chance(0.3)
    for name in "kv":
        dtype = FP8 if is_fp8 else new[name].dtype
        given |= {name: new[name], f"{name}_cache": Array((*slots, *new[name].shape[-2:]), dtype)}
    given |= draw.some(0.3, k_scale=0.5, v_scale=Array((batch, 1), "float32"))
    given |= draw.some(0.3, cache_batch_idx=Array((batch,)))
    return given | table | {"cache_seqlens": Array((batch,))}


def _store(draw: _Draw) -> Arguments:
    tokens, pages = draw.size(4096), (draw.size(1024), draw.size(256))
    new, is_fp8 = _operands(draw, (tokens,), (tokens,)), draw.chance(0.3)
    given = {"slots": Array((draw.size(tokens),), draw.one_of("int32", "int64"))}
    for name in "kv":
        dtype = FP8 if is_fp8 else new[name].dtype
        given |= {name: new[name], f"{name}_cache": Array((*pages, *new[name].shape[-2:]), dtype)}
    return given | draw.some(0.3, k_scale=0.5, v_scale=Array((1,), "float32"))


def _rotary(draw: _Draw) -> Arguments:
    batch, rows, given = _tokens(draw)
    x = _operands(draw, rows, rows)["q"]
    pairs = x.shape[-1] // draw.one_of(2, 4)
    table = Array((draw.size(2**26, 2**14), pairs), draw.one_of("float32", x.dtype))
    given |= {"x": x, "cos": table, "sin": table, "out": draw.array(x.shape, x.dtype)}
    return given | draw.some(0.6, interleaved=True, offsets=draw.choice([7, Array((batch,))]))


def _merge(draw: _Draw) -> Arguments:
    rows = *draw.one_of((), (draw.size(8),)), draw.size(1024), draw.size(32)
    state = Array((*rows, draw.one_of(20, 64, 128, 512)), draw.one_of(draw.half(), "float32"))
    parts = draw.size(64)
    return {
        "outs": draw.array((parts, *state.shape), state.dtype),
        "lses": Array((parts, *_lse(state).shape), "float32"),
        "out": draw.array(state.shape, draw.half() if state.dtype == "float32" else state.dtype),
    }


def _sparse(draw: _Draw, may_page: bool = False) -> Arguments:
    batch, rows, packing = _tokens(draw)
    keys = draw.one_of(rows[-1], rows[-1] + draw.size(65536))
    key_rows, given = (*rows[:-1], keys), draw.some(0.2, seqused_k=Array((batch,)), scale=0.3)
    if may_page and draw.chance(0.25):
        key_rows, table = _pages(draw, batch, keys)
        given |= table
    if packing:
        given |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), packing["cu_seqlens"])
    return _operands(draw, rows, key_rows) | given


def _selected(draw: _Draw, is_forward: bool = True) -> Arguments:
    given = _sparse(draw, is_forward)
    rows = *given["q"].shape[:-2], given["k"].shape[-2]
    given["block_indices"] = Array((*rows, draw.size(64)))
    given |= draw.some(0.3, block_counts=Array(rows), causal=False)
    given |= draw.some(0.5, block_size=draw.one_of(16, 32, 128))
    return given | _maybe_lse(draw, given["q"]) if is_forward else _with_gradients(draw, given)


def _nsa(draw: _Draw) -> Arguments:
    given = _sparse(draw)
    given["gates"] = Array((*given["q"].shape[:-1], 3), draw.one_of("float32", given["q"].dtype))
    return given | draw.some(0.3, num_blocks=8, window_size=100, block_size=32, first_blocks=2)


def _mean_pool(draw: _Draw) -> Arguments:
    _, rows, given = _tokens(draw)
    x = draw.array((*rows, draw.size(2), draw.one_of(64, 72, 128)), draw.half())
    return given | {"x": x} | draw.some(0.3, compress_length=64, compress_stride=32)


def _compressed(draw: _Draw) -> Arguments:
    given = _sparse(draw)
    for name in "kv":
        *batch, keys, heads, dim = given.pop(name).shape
        rows = max(given["q"].shape[1] // 16 - 1, 0) if batch else keys // 16
        given[f"{name}_compressed"] = Array((*batch, rows, heads, dim), given["q"].dtype)
    return given | _maybe_lse(draw, given["q"])


def _select_blocks(draw: _Draw) -> Arguments:
    given, count = _compressed(draw), draw.one_of(4, 16, 32)
    for name in ("v_compressed", "return_lse"):
        given.pop(name, None)
    out = Array((*given["q"].shape[:-2], given["k_compressed"].shape[-2], count))
    return given | {"lse": _lse(given["q"]), "num_blocks": count, "out": out}


# Each function's number of calls, which follows the number of choices that its planner makes.
FUNCTIONS: dict[str, tuple[int, Callable[[_Draw], Arguments]]] = {
    "attention": (160, _batched),
    "attention_varlen": (60, _packed),
    "attention_backward": (100, _backward(_batched)),
    "attention_varlen_backward": (25, _backward(_packed)),
    "attention_with_kvcache": (220, _kvcache),
    "mla_decode": (100, _any_mla),
    "sparse_mla": (25, _sparse_mla),
    "append_kv": (15, _append),
    "store_kv": (10, _store),
    "apply_rotary": (20, _rotary),
    "merge_states": (40, _merge),
    "selected_attention": (40, _selected),
    "selected_attention_backward": (30, lambda draw: _selected(draw, False)),
    "nsa.attention": (15, _nsa),
    "nsa.mean_pool": (10, _mean_pool),
    "nsa.compressed_attention": (25, _compressed),
    "nsa.select_blocks": (20, _select_blocks),
}


def _spoiled(given: Arguments) -> Iterator[Arguments]:
    """The same call with its first array in a wrong dtype, with an axis fewer, and empty."""
    name, first = next((name, value) for name, value in given.items() if isinstance(value, Array))
    yield given | {name: Array(first.shape, "uint8")}
    yield given | {name: Array(first.shape[1:], first.dtype)}
    yield {
        name: Array(tuple(0 if n == first.shape[0] else n for n in value.shape), value.dtype)
        if isinstance(value, Array)
        else value
        for name, value in given.items()
    }


def _ladder(least: int, most: int) -> list[int]:
    """Sizes that are about 19% apart."""
    steps = range(round(4 * math.log2(most / least)) + 1)
    return sorted({round(least * 2 ** (step / 4)) for step in steps})


def _plain(
    batch: int, queries: int, keys: int, heads: int, kv_heads: int, dim: int = 128
) -> Arguments:
    q = Array((batch, queries, heads, dim), "bfloat16")
    k = Array((batch, keys, kv_heads, dim), "bfloat16")
    return {"q": q, "k": k, "v": k, "out": q}


def _decode(*sizes: int, **options: Any) -> Call:
    q, k, v, out = _plain(*sizes).values()
    return Call(
        "attention_with_kvcache", {"q": q, "k_cache": k, "v_cache": v, "out": out, **options}
    )


def _sweeps() -> Iterator[Call]:
    """One size at a time crosses the thresholds that random calls seldom come near."""
    draw = _Draw("sweeps")
    for batch in range(1, 33):  # The last wave of a causal mask has every degree of fullness.
        yield Call("attention", _plain(batch, 16384, 16384, 2, 2) | {"causal": True})
    for dim in (64, 128, 192, 256):
        yield Call("attention", _plain(2, 500, 500, 4, 4, dim) | {"softcap": 30.0})
    for heads in _ladder(16, 1024):
        yield _decode(2, 1, 8192, heads, heads)
    for tokens in range(4, 12):
        yield _decode(2, tokens, 8192, 64, 4)
    for queries in _ladder(128, 512):
        given = _plain(1, queries, 128, 32, 32) | {"bias": Array((queries, 128), "float32")}
        yield Call("attention_backward", _with_gradients(draw, given) | {"deterministic": True})
    for tokens in _ladder(16, 64):
        outs = Array((32, tokens, 8, 128), "bfloat16")
        yield Call("merge_states", {"outs": outs, "lses": _lse(outs)})
    for tokens in _ladder(8192, 32768):
        given = _plain(1, tokens, tokens, 16, 1) | {"block_indices": Array((1, tokens, 1, 4))}
        yield Call("selected_attention_backward", _with_gradients(draw, given))
        q, k, v, out = _plain(1, tokens, tokens // 16 - 1, 16, 1).values()
        given = {"q": q, "k_compressed": k, "v_compressed": v, "out": out}
        yield Call("nsa.compressed_attention", given)


def _limits() -> Iterator[Call]:
    """At each documented limit, and one past it."""
    for past in (0, 1):
        yield Call("attention", _plain(1, 9, 9, 1, 1, 256 + past))
        yield _decode(1, 1, 65536, 8, 1, num_splits=256 + past)
        for heads, slots in ((64 + past, 4), (4, 2**24 - 1 + past), (4, 2**24 + past)):
            indices = {"block_indices": Array((1, 1, 1, slots))}
            yield Call("selected_attention", _plain(1, 1, 4096, heads, 1) | indices)
        latent, rope = (Array((1, 512 + past, 128, dim), "bfloat16") for dim in (512, 64))
        caches = {
            f"{n}_cache": Array((1, 900, d), "bfloat16") for n, d in (("latent", 512), ("rope", 64))
        }
        given = {"q_latent": latent, "q_rope": rope, "out": latent, "scale": 0.1}
        yield Call("mla_decode", given | caches)
        x, table = Array((1, 9, 1, 64), "bfloat16"), Array((2**24 + past, 32), "float32")
        yield Call("apply_rotary", {"x": x, "cos": table, "sin": table, "offsets": 7})


def calls() -> Iterator[Call]:
    yield from _sweeps()
    yield from _limits()
    for function, (count, make) in FUNCTIONS.items():
        for number in range(count):
            arguments = make(_Draw(f"{function} {number}"))
            yield Call(function, arguments)
            if number == 0:
                yield from (Call(function, spoiled) for spoiled in _spoiled(arguments))
