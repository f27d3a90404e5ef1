"""The calls that `selftest` makes, derived from each kernel's settings in the index.

A family's recipe yields first the call that launches the given variant. Any further calls check
other functions and options, and are made for one variant of the family.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import reference
from .._arrays.device_array import to_device
from .._catalog import Kernel
from .._planning.mla.problem import ROTARY
from .._planning.reading.operands import MAX_HEAD_DIM, MLA_HEAD_DIM
from .._planning.reading.options import FP8
from .comparison import TOLERANCES, Case, Random

Recipe: TypeAlias = Callable[[Kernel], Iterator[Case]]

_PEAKED = 3.0  # the scores' standard deviation, at which rows' maxima move as they do in a model
_GROUP = 3  # query heads to a KV head; an odd group leaves rows of a tile unused
_FP8_TOLERANCE = 2.0**-4  # half a step of the weights, which are rounded to e4m3
_PAGE_SIZE = 16
_COMPRESSION = {"compress_length": 8, "compress_stride": 4}
_CHOICE = {**_COMPRESSION, "block_size": 16, "num_blocks": 5}


def _ints(*values: object) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _operands(
    kernel: Kernel, queries: tuple[int, ...], keys: tuple[int, ...]
) -> tuple[Random, ...]:
    """The widest q, k and v that the variant holds, with these axes before their heads."""
    config = kernel.config
    dtype, dim = str(config["dtype"]), min(kernel.size("head_dim"), MLA_HEAD_DIM)
    value_dim = min(int(config.get("value_dim", dim)), MAX_HEAD_DIM)
    kv_dtype = FP8 if config.get("fp8_cache") else str(config.get("kv_dtype") or dtype)
    return (
        Random((*queries, _GROUP, dim), dtype, _PEAKED),
        Random((*keys, 1, dim), kv_dtype),
        Random((*keys, 1, value_dim), kv_dtype),
    )


def _paging(*lengths: int) -> tuple[tuple[int, int], NDArray[np.int32]]:
    """The leading axes of a cache that holds sequences of these lengths, and its page table."""
    entries = -(-max(lengths) // _PAGE_SIZE)
    pages = np.random.default_rng(0).permutation(len(lengths) * entries).astype(np.int32)
    return (len(pages), _PAGE_SIZE), pages.reshape(len(lengths), entries)


def _modifiers(kernel: Kernel, queries: int, keys: int) -> dict[str, Any]:
    if not kernel.config.get("modifiers", kernel.family == "forward_ampere"):
        return {}
    slopes = np.linspace(0.01, 0.03, _GROUP, dtype=np.float32)
    return {"softcap": 8.0, "alibi_slopes": slopes, "bias": Random((queries, keys), "float32")}


def _tolerance(kernel: Kernel) -> float:
    """Twice the usual, for a call with the hardware's tanh or with several rounded products."""
    dtype = str(kernel.config["dtype"])
    return _FP8_TOLERANCE if dtype == FP8 else 2 * TOLERANCES[dtype]


def _forward(kernel: Kernel) -> Iterator[Case]:
    """Two tiles of queries, and more blocks of keys than the pipeline has stages."""
    queries = kernel.size("tile_rows") // _GROUP + 3
    keys = int(kernel.config.get("stages", 2)) * kernel.size("tile_keys") + 21
    operands, modifiers = (
        _operands(kernel, (1, queries), (1, keys)),
        _modifiers(kernel, queries, keys),
    )
    is_coarse = modifiers or kernel.config["dtype"] == FP8
    case = partial(Case, tolerance=_tolerance(kernel) if is_coarse else 0.0)
    options = {"causal": True, "return_lse": True, **modifiers}
    if kernel.config.get("patterns"):
        blocks = np.arange(-(-keys // 64)) != 1
        options |= {"key_ranges": _ints(5, keys - 9), "block_mask": blocks, "mask_block": 64}
    if kernel.config.get("dropout"):
        options |= {"dropout": 0.25, "seed": 2**40 + 1}
    yield case("causal", "attention", operands, options)

    operands = _operands(kernel, (2, 40), (2, 150))
    options = {"window": (40, 3), "sinks": Random((_GROUP,), "float32"), "return_lse": True}
    yield case("window and sinks", "attention", operands, options)
    options = {"seqused_q": _ints(40, 9), "seqused_k": _ints(31, 150), "v_scale": 0.7}
    yield case("padded batch", "attention", operands, options)
    narrow = tuple(x._replace(shape=(*x.shape[:3], x.shape[3] - 3)) for x in operands)
    yield case("an odd head dim", "attention", narrow, {})
    starts = _ints(0, 1, 1, 70)
    packed = (*_operands(kernel, (70,), (70,)), starts, starts)
    yield case("ragged", "attention_varlen", packed, {"causal": True})
    cache, table = _paging(150, 31)
    paged = (*_operands(kernel, (30,), cache), _ints(0, 21, 30), None)
    options = {"page_table": table, "seqused_k": _ints(150, 31), "num_splits": 1}
    yield case("paged", "attention_varlen", paged, options)
    cache, table = _paging(2100, 31)
    paged = (*_operands(kernel, (3,), cache), _ints(0, 1, 3), None)
    options = {"page_table": table, "seqused_k": _ints(2100, 31), "return_lse": True}
    yield case("paged and split", "attention_varlen", paged, options)
    yield case("two splits", "attention_varlen", paged, {**options, "num_splits": 2})
    paged = (*_operands(kernel, (41,), cache), _ints(0, 40, 41), None)
    yield case("a split prompt", "attention_varlen", paged, options)
    operands = _operands(kernel, (600, 1), (600, 8))  # more tiles than any GPU runs at once
    yield case("a chunk and ranges", "attention", operands, {"chunk": 5, "key_ranges": _ints(2, 7)})


def _after_forward(name: str) -> Callable[..., tuple[Any, ...]]:
    """Turns a forward call's arguments into its backward's, with the reference's results."""

    def derive(q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> tuple[Any, ...]:
        options.pop("deterministic", None)
        out, lse = getattr(reference, name)(q, k, v, *rest, **options, return_lse=True)
        saved = to_device(out, q.dtype), to_device(lse, "float32")
        return Random(out.shape, q.dtype), q, k, v, *saved, *rest

    return derive


def _backward_case(kernel: Kernel, title: str, name: str, *arguments: Any, **options: Any) -> Case:
    derive = _after_forward(name)
    return Case(title, f"{name}_backward", arguments, options, _tolerance(kernel), derive)


def _backward(kernel: Kernel) -> Iterator[Case]:
    """Two tiles of keys that add to the same queries' sums: in a fixed order for one dtype."""
    queries, keys = kernel.size("tile_rows") + 5, kernel.size("tile_keys") + 21
    case = partial(_backward_case, kernel)
    operands = _operands(kernel, (1, queries), (1, keys))
    options: dict[str, Any] = {"causal": True, "deterministic": kernel.config["dtype"] == "float16"}
    if kernel.config.get("patterns"):
        starts = np.arange(queries, dtype=np.int32) % 9
        options |= {"key_ranges": np.stack([starts, starts + keys - 12], 1)}
        options |= {"dropout": 0.1, "seed": 7}
    yield case("causal", "attention", *operands, **options, **_modifiers(kernel, queries, keys))

    starts, sinks = _ints(0, 1, 1, 70), Random((_GROUP,), "float32")
    packed = (*_operands(kernel, (70,), (70,)), starts, starts)
    yield case("ragged, window and sinks", "attention_varlen", *packed, window=(20, 0), sinks=sinks)


def _decode(kernel: Kernel) -> Iterator[Case]:
    """More blocks of keys than the ring has stages."""
    keys = (kernel.size("stages") + 1) * kernel.size("block_keys") + 13
    cache, table = _paging(keys, 9)
    operands = _operands(kernel, (2, 2), cache)
    options = {"cache_seqlens": _ints(keys, 9), "causal": True, "k_scale": 0.7, "return_lse": True}
    name = "attention_with_kvcache"
    yield Case("paged", name, operands, {**options, "page_table": table, "num_splits": 1})

    operands = _operands(kernel, (2, 1), (2, keys))
    yield Case("contiguous", name, operands, options)
    options |= {"cache_seqlens": _ints(1090, 9), "num_splits": 3}
    yield Case("split", name, _operands(kernel, (2, 1), (2, 1100)), options)


def _mla(kernel: Kernel) -> Iterator[Case]:
    dtype, widths = str(kernel.config["dtype"]), (kernel.size("latent_dim"), ROTARY)
    heads = kernel.size("tile_rows") * int(kernel.config.get("cluster", 1)) // 2 - 1
    common = {"scale": sum(widths) ** -0.5, "return_lse": True}

    is_half, is_thin = kernel.config.get("half_latents"), kernel.family == "mla_thin_fp8"
    is_paired = kernel.config["gathers"] and kernel.config.get("cluster") == 2
    usual = FP8 if is_half or is_thin or is_paired else dtype

    def operands(tokens: tuple[int, ...], cache: tuple[int, int], stored: str = usual) -> Any:
        queries = [Random((*tokens, heads, width), dtype, _PEAKED) for width in widths]
        return *queries, *(Random((*cache, width), stored) for width in widths)

    def case(title: str, arrays: tuple[Random, ...], **options: Any) -> Case:
        return Case(title, "mla_decode", arrays, {**common, "causal": True, **options})

    cache, table = _paging(200, 9)
    paging: dict[str, Any] = {"cache_seqlens": _ints(200, 9), "page_table": table}
    if kernel.config["gathers"]:
        by_row = np.full((*cache, widths[0] // 128), 0.5, np.float32)
        scales = {"latent_scale": 0.7 if is_half else by_row, "rope_scale": 0.4}
        yield case("FP8 pages", operands((2, 2), cache, FP8), **paging, **scales, num_splits=1)
    else:
        yield case("contiguous", operands((2, 2), (2, 200)), num_splits=1)

    yield case("one long request", operands((1, 2), (1, 2000)), cache_seqlens=_ints(1990))
    pages, longer = _paging(1100, 9)
    split = {"cache_seqlens": _ints(1100, 9), "page_table": longer, "num_splits": 2}
    yield case("split", operands((2, 2), pages), **split)
    packing = {"cu_seqlens_q": _ints(0, 1, 4), "sinks": Random((heads,), "float32")}
    yield case("packed", operands((4,), cache), **paging, **packing)
    indices = np.random.default_rng(0).integers(-20, 450, (2, 150), np.int32)
    yield Case("chosen rows", "sparse_mla", (*operands((2,), cache), indices), common)


def _selection(kernel: Kernel, queries: int) -> tuple[Any, ...]:
    indices = np.random.default_rng(0).integers(-1, 4, (1, queries, 1, 3), np.int32)
    return *_operands(kernel, (1, queries), (1, 230)), indices


def _selected(kernel: Kernel) -> Iterator[Case]:
    yield Case("causal", "selected_attention", _selection(kernel, 19), {"return_lse": True})

    q, k, v = _operands(kernel, (1, 19), (1, 150))
    _, *compressed = _operands(kernel, (1, 19), (1, 36))
    options = {**_COMPRESSION, "seqused_k": _ints(150), "return_lse": True}
    yield Case("padded", "nsa.compressed_attention", (q, *compressed), options)
    # With compressed keys of its own, the call chooses from the same values as the reference.
    options = {**_CHOICE, "k_compressed": compressed[0], "v_compressed": compressed[1]}
    arguments = (q, k, v, Random((1, 19, _GROUP, 3), q.dtype))
    options["window_size"] = 30
    yield Case("three branches", "nsa.attention", arguments, options, _tolerance(kernel))


def _selected_backward(kernel: Kernel) -> Iterator[Case]:
    yield _backward_case(kernel, "causal", "selected_attention", *_selection(kernel, 45))


def _choose(kernel: Kernel) -> Iterator[Case]:
    def derive(q: Any, k: Any, *, seqused_k: Any, **_: Any) -> tuple[Any, ...]:
        options: dict[str, Any] = {**_COMPRESSION, "seqused_k": seqused_k, "return_lse": True}
        return q, k, to_device(reference.nsa.compressed_attention(q, k, k, **options)[1], "float32")

    operands = _operands(kernel, (1, 9), (1, 74))[:2]
    options = {**_CHOICE, "seqused_k": _ints(300)}
    yield Case("padded", "nsa.select_blocks", operands, options, derive=derive)


def _pool(kernel: Kernel) -> Iterator[Case]:
    yield Case("batched", "nsa.mean_pool", (Random((2, 50, 2, 64), "bfloat16"),), _COMPRESSION)


def _merge(kernel: Kernel) -> Iterator[Case]:
    parts = 5 if kernel.config["many_parts"] else 2
    dtype = "float32" if kernel.size("item_bytes") == 4 else "bfloat16"
    states = Random((parts, 1, 20, 2, 64), dtype), Random((parts, 1, 2, 20), "float32")
    yield Case(f"{parts} parts", "merge_states", states, {})


def _merge_separate(kernel: Kernel) -> Iterator[Case]:
    for case in _merge(kernel):
        parts = [
            [Random(whole.shape[1:], whole.dtype)] * whole.shape[0] for whole in case.arguments
        ]
        yield case._replace(title=f"{case.title}, separate", arguments=tuple(parts))


def _rotary(kernel: Kernel) -> Iterator[Case]:
    table = Random((40, 32), "float32")
    arguments = Random((2, 9, 2, 128), "bfloat16"), table, table
    yield Case("half the head dim", "apply_rotary", arguments, {"offsets": 5})
    yield Case("interleaved", "apply_rotary", arguments, {"interleaved": True})


def _append(kernel: Kernel) -> Iterator[Case]:
    new, (pages, table) = Random((2, 3, 2, 128), "bfloat16"), _paging(18, 43)
    options = {"cache_seqlens": _ints(15, 40), "page_table": table}
    cache = Random((*pages, 2, 128), "bfloat16")
    yield Case("paged", "append_kv", (new, new, cache, cache), options)
    cache = cache._replace(dtype=FP8)
    yield Case("into FP8", "append_kv", (new, new, cache, cache), {**options, "k_scale": 0.03})
    new, slots = Random((4, 2, 128), "bfloat16"), np.array([19, -1, 0, 2**32 + 1], np.int64)
    yield Case("by slots", "store_kv", (new, new, cache, cache, slots), {"v_scale": 0.03})
    scales = {"k_scale_cache": Random((*pages, 2, 1), "float32")}
    yield Case("with its own scales", "store_kv", (new, new, cache, cache, slots), scales)


RECIPES: dict[str, Recipe] = {
    "forward_hopper": _forward,
    "forward_ampere": _forward,
    "forward_mma": _forward,
    "backward_hopper": _backward,
    "backward_two_sweeps": _backward,
    "backward_wide": _backward,
    "backward_pipelined": _backward,
    "backward_ampere": _backward,
    "backward_mma": _backward,
    "backward_selected": _selected_backward,
    "decode": _decode,
    "mla_hopper": _mla,
    "mla_ampere": _mla,
    "mla_thin_fp8": _mla,
    "sparse_attend": _selected,
    "sparse_choose": _choose,
    "sparse_pool": _pool,
    "merge": _merge,
    "merge_separate": _merge_separate,
    "rotary": _rotary,
    "append": _append,
}

_FORWARD = ("forward_hopper", "forward_ampere", "forward_mma")
_BACKWARD = (
    "backward_hopper",
    "backward_two_sweeps",
    "backward_wide",
    "backward_pipelined",
    "backward_ampere",
    "backward_mma",
)
_MLA = ("mla_hopper", "mla_ampere", "mla_thin_fp8")
# The families that only run beside others, and those whose recipes launch them.
HELPERS: dict[str, tuple[str, ...]] = {
    "sequence_table": (*_FORWARD, *_BACKWARD),
    "split_table": _FORWARD,
    "forward_combine": _FORWARD,
    "large_combine": ("forward_hopper",),
    "work_order": _FORWARD,
    "copy": _FORWARD,
    "decode_combine": ("decode", *_MLA),
    "mla_combine": _MLA,
    "mla_requests": _MLA,
    "backward_prepare": (*_BACKWARD, "backward_selected"),
    "backward_finish": (*_BACKWARD, "backward_selected"),
    "backward_survey": _BACKWARD,
    "backward_total": _BACKWARD,
}
