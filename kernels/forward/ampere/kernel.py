"""Declares the Ampere forward kernel, which kernel.cu implements."""

from dataclasses import dataclass

from aot_build.declaration import Declaration

from ...common.dropout import DROPOUT
from ...common.mask import MASK
from ...common.parameters import MODIFIERS, OUTPUT, PAGING, SCALES, TILING, Group, strided
from ...common.patterns import PATTERNS
from ...common.split_table import SPLITS
from ...common.work_order import WORK_ORDER

_TASK_BYTES = 128  # the thread block's record of its work, after the tiles
_DROPOUT_ROW_BYTES = 8

_OWN: Group = {
    "key_width": "i32",  # of q and k: a multiple of 8, at most head_dim
    "value_width": "i32",
    "kv_bytes": "i32",  # 2: the query's dtype; 1: e4m3
    "bias_is_aligned": "i32",  # its rows are dense and start on 16-byte boundaries
    "keeps_order": "i32",  # blocks of keys must be visited in one order, whatever the tile's rows
    "group_sets": "i32",  # ceil(group / tile_heads)
    "tile_heads_inverse": "i32",  # ceil(2^16 / tile_heads)
    "section_streams": "i32",  # head sets, of any batch entries, whose tiles are interleaved
}


@dataclass(frozen=True)
class Config:
    """Masks, score modifiers, paging and FP8 keys are run-time options of every variant."""

    dtype: str
    head_dim: int
    value_dim: int
    tile_rows: int
    tile_keys: int
    warps: int
    stages: int = 1  # of K and V
    min_blocks: int = 1
    holds_queries: bool = False  # in registers
    # A second loop with no branches. Its gain is 8% at head dim 64; at 128 it is 1%, and the
    # registers that it costs slow a bias by 14%.
    plain_loop: bool = True
    patterns: bool = False  # key_ranges and block_mask
    dropout: bool = False


def declare(config: Config) -> Declaration:
    _check(config)
    shared_bytes = _tile_bytes(config) + _TASK_BYTES
    shared_bytes += config.dropout * config.tile_rows * _DROPOUT_ROW_BYTES
    return Declaration(
        parameters={
            **strided("q", "batch", "row", "head"),
            **strided("k", "batch", "row", "head"),
            **strided("v", "batch", "row", "head"),
            **TILING,
            **MASK,
            **SCALES,
            **MODIFIERS,
            **PAGING,
            **OUTPUT,
            **SPLITS,
            **_OWN,
            # The source names these in every variant, and reads them only with their settings.
            **PATTERNS,
            **WORK_ORDER,
            **DROPOUT,
        },
        threads=32 * config.warps,
        shared_bytes=shared_bytes,
        min_blocks=config.min_blocks,
        facts={"modifiers": True, "fp8_cache": True},
        cpp="kernel.cu",
        constants={
            "kIsBFloat16": config.dtype == "bfloat16",
            "kHeadDim": config.head_dim,
            "kValueDim": config.value_dim,
            "kTileRows": config.tile_rows,
            "kTileKeys": config.tile_keys,
            "kHasPlainLoop": config.plain_loop,
            "kHasPatterns": config.patterns,
            "kHasDropout": config.dropout,
            "kStages": config.stages,
            "kWarps": config.warps,
            "kHoldsQueries": config.holds_queries,
            "kSharedBytes": shared_bytes,
        },
    )


def _tile_bytes(config: Config) -> int:
    queries = 2 * config.tile_rows * config.head_dim
    stage = 2 * config.tile_keys * (config.head_dim + config.value_dim)
    if config.holds_queries and config.stages == 2:
        return stage + max(stage, queries)
    return config.stages * stage + queries


def _check(config: Config) -> None:
    if config.dtype not in ("float16", "bfloat16"):
        raise ValueError(f"dtype must be float16 or bfloat16, not {config.dtype!r}")
    if config.head_dim % 32 or config.value_dim % 32 or config.value_dim > config.head_dim:
        raise ValueError("head_dim and value_dim must be multiples of 32, head_dim the larger")
    if config.tile_rows not in (16 * config.warps, 32 * config.warps) or config.tile_rows > 256:
        raise ValueError("tile_rows must be 16 or 32 times warps, and at most 256")
    if config.tile_keys % 32 or config.tile_keys / config.warps not in (4, 8, 16, 32):
        raise ValueError("tile_keys must be a multiple of 32, and 4, 8, 16 or 32 times warps")
    if (config.patterns or config.dropout) and config.tile_keys not in (32, 64):
        raise ValueError("patterns and dropout need tile_keys of 32 or 64")
    if config.patterns and config.plain_loop:
        raise ValueError("patterns need plain_loop = false")
    if config.stages not in (1, 2):
        raise ValueError(f"stages must be 1 or 2, not {config.stages}")
