"""Groups of parameters that kernels share. Strides count elements; an absent array is null."""

from aot_build.declaration import ParameterType

Group = dict[str, ParameterType]


def strided(name: str, *axes: str) -> Group:
    return {name: "address", **{f"{name}_{axis}_stride": "i64" for axis in axes}}


def any_float(name: str, *axes: str) -> Group:
    """An array of float32, float16 or bfloat16, as `runtime_formats` numbers them."""
    return {**strided(name, *axes), f"{name}_dtype": "i32"}


# Scores are multiplied by scale * q_scale * k_scale, and the output by v_scale. Each x_scale is
# further multiplied by x_scales[batch, kv_head] (float32) where that is given. Any may be <= 0.
SCALES: Group = {
    "scale": "f32",
    **any_float("sinks", "head"),
    **{f"{name}_scale": "f32" for name in "qkv"},
    **strided("q_scales", "batch", "head"),
    **strided("k_scales", "batch", "head"),
    **strided("v_scales", "batch", "head"),
}

MODIFIERS: Group = {
    "softcap": "f32",  # 0 for none
    **any_float("alibi_slopes", "batch", "head"),
    **strided("bias", "batch", "head", "row", "key"),
    "bias_bytes": "i32",  # 0: no bias; 1: boolean; 2: the output's dtype; 4: float32
}

# Key j of a sequence is row (key_start + j) % page_size of the page
# page_table[key_batch, (key_start + j) // page_size], which kernels clamp to [0, pages).
PAGING: Group = {
    **strided("page_table", "batch", "page"),
    "page_size": "i32",
    "pages": "i32",
    # n // page_size is (2 * n * page_multiplier) >> (32 + page_shift).
    "page_multiplier": "i32",
    "page_shift": "i32",
}

OUTPUT: Group = {
    **strided("out", "batch", "row", "head"),
    **strided("lse", "batch", "head", "row"),
    "out_dim": "i32",  # a multiple of 8, at most the kernel's value_dim
}

# A work item is one tile of tokens times one head set, which is up to tile_heads heads of one GQA
# group. Row r of the tile is token r // tile_heads and head r % tile_heads of the set. Rows past
# tile_tokens * tile_heads, or past the group, are unused. With c = ceil(group / tile_heads), head
# set s starts at head s % c * tile_heads of the group of KV head s // c.
# With no sequence_table, there are `records` sequences of query_rows by key_rows.
TILING: Group = {
    "sequence_table": "address",
    "records": "i32",
    "query_rows": "i32",
    "key_rows": "i32",
    "group": "i32",
    "tile_heads": "i32",
    "tile_tokens": "i32",
    "head_sets": "i32",
}

# int32 vectors, in the order of the planner's Lengths.
LENGTH_VECTORS = (
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_q",
    "seqused_k",
    "cache_batch_idx",
    "cache_leftpad",
)
LENGTHS: Group = {
    key: kind for name in LENGTH_VECTORS for key, kind in strided(name, "batch").items()
}
