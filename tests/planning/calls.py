"""Strategies that draw the signatures of valid forward calls, of any size and layout."""

import math

from hypothesis import assume
from hypothesis import strategies as st

from aot_attention._api.declaration import DECLARATIONS
from aot_attention._plan import ITEM_BYTES, ArraySpec, Call

FP8 = "float8_e4m3fn"
OPERATIONS = {name: DECLARATIONS[name].operation for name in ("attention", "attention_varlen")}
_MOST_ELEMENTS = 2**36  # of one array: about what a card holds

_lengths = st.integers(1, 600) | st.sampled_from([0, 1, 128, 4096, 65537, 2**20, 2**30 - 1])
_batches = st.integers(1, 5) | st.sampled_from([0, 133, 65536])
_sides = st.none() | st.integers(0, 5000) | st.just(2**40)


@st.composite
def arrays(draw, shape, dtype, *, is_cache=False, is_written=False):
    """Axes in any order, with gaps. All but a cache may be misaligned, stepped or reversed."""
    assume(math.prod(max(size, 1) for size in shape) <= _MOST_ELEMENTS)
    is_awkward = not is_cache and draw(st.integers(0, 3)) == 3
    *outer, last = range(len(shape))
    order = [last, *draw(st.permutations(outer[::-1]))]
    strides, step = [0] * len(shape), 1
    for axis in draw(st.permutations(order)) if is_awkward else order:
        factors = [1, 2, -1] if is_awkward else [1] if axis == last else [1, 1, 1, 3]
        factor = draw(st.sampled_from(factors + [0] * (axis != last and not is_written)))
        strides[axis] = 0 if shape[axis] == 1 else step * factor
        step *= max(shape[axis], 1) * max(abs(factor), 1)
    assume(step <= _MOST_ELEMENTS)
    misalignment = draw(st.sampled_from(range(0, 16, ITEM_BYTES[dtype]))) if is_awkward else 0
    return ArraySpec(tuple(shape), tuple(strides), dtype, misalignment)


@st.composite
def forward_calls(draw, device):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    def maybe(name, shape, dtype, **kind):
        if draw(st.booleans()):
            given[name] = draw(arrays(shape, dtype, **kind))

    kind = one_of("batched", "packed", "paged")
    out_dtype = one_of("bfloat16", "float16")
    dtype = one_of(out_dtype, out_dtype, FP8) if device.arch == "sm_90" else out_dtype
    out_dtype, kv_dtype = "bfloat16" if dtype == FP8 else dtype, one_of(dtype, dtype, FP8)
    step = 16 // ITEM_BYTES[kv_dtype] if kind == "paged" else one_of(16, 8, 1)
    dim, other = (step * draw(st.integers(1, 256 // step)) for _ in range(2))
    value_dim = one_of(dim, other)
    batch, queries, keys = draw(_batches), draw(_lengths), draw(_lengths)
    kv_heads = one_of(1, 2, 8, 65536)
    heads = kv_heads * one_of(1, 2, 3, 7, 8, 71, 300)
    # Beyond this, a grid or a count of tiles may not fit 32 bits, and the call is refused.
    assume(max(batch, 1) * heads * max(queries, 1) < 2**28)

    outer = (batch,) if kind == "batched" else ()
    key_rows = (draw(_batches), one_of(1, 3, 16, 64, 1000)) if kind == "paged" else (*outer, keys)
    is_cache = kind == "paged"
    given = {
        "q": draw(arrays((*outer, queries, heads, dim), dtype)),
        "k": draw(arrays((*key_rows, kv_heads, dim), kv_dtype, is_cache=is_cache)),
        "v": draw(arrays((*key_rows, kv_heads, value_dim), kv_dtype, is_cache=is_cache)),
    }
    options = {
        "causal": draw(st.booleans()),
        "align": one_of("bottom_right", "top_left"),
        "window": (draw(_sides), draw(_sides)),
        "chunk": one_of(None, None, 1, 1000),
        "dropout": 0.0,
        "sm_margin": 0,
        "pack_gqa": one_of(None, True, False),
        "return_lse": draw(st.booleans()),
    }
    if kind == "batched":
        options["mask_block"] = one_of(64, 128)
        maybe("seqused_q", (batch,), "int32")
        bias_shape = [one_of(1, size) for size in (batch, heads, queries, keys)]
        maybe("bias", bias_shape, one_of(out_dtype, "float32", "bool"))
    else:
        given |= {f"cu_seqlens_{x}": draw(arrays((batch + 1,), "int32")) for x in "qk"}
        options["num_splits"] = one_of(None, 1, 2, 7)
    if kind == "paged":
        given["page_table"] = draw(arrays((batch, one_of(1, 9, 4096, 0)), "int32"))
    maybe("seqused_k", (batch,), "int32")
    maybe("alibi_slopes", one_of((heads,), (batch, heads)), "float32")
    maybe("sinks", (heads,), "float32")
    maybe(one_of("q_scale", "k_scale", "v_scale"), (one_of(1, batch), kv_heads), "float32")
    maybe("out", (*outer, queries, heads, value_dim), out_dtype, is_written=True)
    maybe("lse", (*outer, heads, queries), "float32", is_written=True)
    scalars = draw(st.frozensets(st.sampled_from(OPERATIONS["attention"].scalars))) - given.keys()
    scalars -= {"seed"}
    if kv_dtype != FP8 and draw(st.booleans()):
        maybe("key_ranges", (one_of(1, queries), 2), "int32")
        if kind == "batched":
            blocks = [-(-length // options["mask_block"]) for length in (queries, keys)]
            maybe("block_mask", [one_of(1, size) for size in (batch, heads, *blocks)], "bool")
        if draw(st.booleans()):
            options["dropout"], scalars = 0.1, scalars | {"seed"}
    name = "attention" if kind == "batched" else "attention_varlen"
    return Call(name, given, options, scalars, device)
