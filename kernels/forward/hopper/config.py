"""A variant's settings, and what they put where in shared memory."""

from dataclasses import dataclass

from cutlass import Int32

from ...hardware import wgmma
from ...hardware.formats import ELEMENT_BYTES, FP8, Dtype
from ...hardware.pipeline import Pipeline, Proxy, Side
from ...hardware.shared_memory import Arena, Buffer, SharedTile

SHARED_LIMIT = 227 * 1024
# A producer's and a consumer's, by tile_rows and min_blocks.
_REGISTERS = {(64, 2): (40, 216), (64, 3): (40, 120), (128, 1): (40, 232), (192, 1): (32, 160)}
_MOST_LOADED_STAGES = 4
# The scheduler can be two tiles ahead of the consumers and writing a third.
RECORD_SLOTS = 4
RECORD_BYTES = 96
ENTRY_BYTES = 8  # in the list of visible blocks


@dataclass(frozen=True)
class Config:
    dtype: Dtype
    head_dim: int
    value_dim: int
    tile_rows: int
    tile_keys: int
    modifiers: bool = False  # softcap, ALiBi and bias
    fp8_cache: bool = False  # FP8 keys and values under a 16-bit query
    stages: int = 2
    query_stages: int = 2
    untransposed_stages: int = 2  # FP8: of V as it is loaded
    pingpong: bool = True  # whether consumers issue their products in a fixed order
    early_keys: int = 16  # 16-bit: exponentiated while the previous block's PV still runs
    patterns: bool = False  # key_ranges and block_mask
    dropout: bool = False
    min_blocks: int = 1  # thread blocks on each multiprocessor

    def __post_init__(self) -> None:
        rules = {
            "tile_rows must be 128 or 192, or else 64 with min_blocks of 2 or 3": (
                (self.tile_rows, self.min_blocks) in _REGISTERS
            ),
            "tile_keys must be a multiple of 16, and of 32 with FP8, up to 256": (
                0 < self.tile_keys <= 256 and self.tile_keys % (32 if self.converts else 16) == 0
            ),
            "head_dim and value_dim must be multiples of 16, and of 64 with FP8, up to 256": all(
                0 < dim <= 256 and dim % (64 if self.converts else 16) == 0
                for dim in (self.head_dim, self.value_dim)
            ),
            "early_keys must be a multiple of 4, from 4 to tile_keys": (
                0 < self.early_keys <= self.tile_keys and self.early_keys % 4 == 0
            ),
            "stages must be at least 2": self.stages >= 2,
            "untransposed_stages must be at least 1": self.untransposed_stages >= 1,
            "query_stages must be 1 or 2": self.query_stages in (1, 2),
            "fp8_cache needs a 16-bit dtype": not (self.fp8_cache and self.is_fp8),
            "patterns and dropout need 16-bit keys, and tile_keys of 64 or 128": (
                not (self.patterns or self.dropout)
                or (self.tile_keys in (64, 128) and not self.converts)
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def is_fp8(self) -> bool:
        return self.dtype == FP8

    @property
    def converts(self) -> bool:
        """Whether values are rewritten between their load and their product."""
        return self.is_fp8 or self.fp8_cache

    @property
    def has_converter_group(self) -> bool:
        """Whether the converters are a warpgroup of their own. Three consumers leave no room."""
        return self.fp8_cache and self.consumers == 2

    @property
    def converter_warps(self) -> int:
        return 4 if self.has_converter_group else 2

    @property
    def registers(self) -> tuple[int, int]:
        """A producer's or converter's, and a consumer's."""
        if self.has_converter_group:
            return (40, 216) if self.value_dim <= 128 else (32, 224)
        return _REGISTERS[self.tile_rows, self.min_blocks]

    @property
    def takes_shares(self) -> bool:
        """Whether it can divide a serving batch with no table."""
        return not (self.patterns or self.dropout) and self.min_blocks == 1

    @property
    def takes_turns(self) -> bool:
        return self.pingpong and self.consumers > 1

    def stored(self, dim: int) -> int:
        """A row's columns in shared memory. TMA is too slow with boxes of 16 columns."""
        return dim if dim % 32 == 0 else -(-dim // 64) * 64

    @property
    def loaded_bytes(self) -> int:
        """Of an element of K or V in global memory."""
        return 1 if self.converts else ELEMENT_BYTES[self.dtype]

    @property
    def product_dtype(self) -> str:
        """Of both products' operands. common/narrowing.py says why an FP8 cache has float16."""
        return "float16" if self.fp8_cache else self.dtype

    @property
    def narrows_queries(self) -> bool:
        return self.product_dtype != self.dtype

    @property
    def out_dtype(self) -> str:
        return "bfloat16" if self.is_fp8 else self.dtype

    @property
    def consumers(self) -> int:
        return self.tile_rows // wgmma.ROWS

    @property
    def consumer_warps(self) -> int:
        return self.consumers * 4


class SharedStorage(Arena):
    """Tiles first, since swizzling needs them on 1024-byte boundaries; then the small things."""

    def __init__(self, config: Config, base: Int32 | int) -> None:
        super().__init__(base)
        # Each pipeline is listed with the numbers of warps that fill and release it.
        self.pipelines: list[tuple[Pipeline, int, int]] = []
        element, keys, warps = ELEMENT_BYTES[config.dtype], config.tile_keys, config.consumer_warps
        tma, converters = Side(1, Proxy.ASYNC), Side(config.converter_warps, Proxy.GENERIC)
        products, loads = Side(warps, Proxy.ASYNC), Side(warps, Proxy.GENERIC)

        q_tile = SharedTile(config.tile_rows, config.stored(config.head_dim) * element)
        k_tile = SharedTile(keys, config.stored(config.head_dim) * element)
        v_tile = SharedTile(keys, config.stored(config.value_dim) * element)
        if config.is_fp8:  # FP8 products need V with its keys innermost
            v_tile = SharedTile(config.value_dim, keys)
        wanted = {
            "q": (q_tile, config.query_stages, tma, products),
            "k": (k_tile, config.stages, converters if config.fp8_cache else tma, products),
            "v": (v_tile, config.stages, converters if config.converts else tma, products),
        }
        if config.modifiers:  # a float32 bias takes both stages at once
            wanted["bias"] = (SharedTile(config.tile_rows, -(-keys // 64) * 128), 2, tma, loads)
        stages = config.untransposed_stages
        if config.fp8_cache:  # K and V as they are loaded take the room that is left.
            taken = sum(tile.size * n for tile, n, _, _ in wanted.values()) + warps * 256 + 1024
            fitting = (SHARED_LIMIT - taken) // (keys * (config.head_dim + config.value_dim))
            stages = min(max(fitting, 1), _MOST_LOADED_STAGES)
            wanted["k_loaded"] = (SharedTile(keys, config.head_dim), stages, tma, converters)
        if config.converts:
            wanted["v_loaded"] = (SharedTile(keys, config.value_dim), stages, tma, converters)
        addresses = {name: self._take(tile.size * n) for name, (tile, n, _, _) in wanted.items()}

        # Each consumer warp transposes its output through 8 rows of this many 16-byte chunks.
        self.store_chunks = 4 if self.size + warps * 512 + 1024 <= SHARED_LIMIT else 2
        self._scratch = self._take(warps * self.store_chunks * 128)
        self.records = self._take(RECORD_SLOTS * RECORD_BYTES)
        if config.patterns:
            slots = 4 << (config.stages - 1).bit_length()  # at least four for each stage
            self.entries = self._take(slots * ENTRY_BYTES)
            self.entry_pipeline = self._pipeline(slots, *[Side(1, Proxy.GENERIC)] * 2)
        # Nothing releases a record: waiting for Q's buffer keeps the scheduler from overtaking.
        self.record_pipeline = self._pipeline(RECORD_SLOTS, *[Side(1, Proxy.GENERIC)] * 2)
        # The loader, or else the lister, releases this near the end of a tile.
        self.tile_wanted = self._pipeline(1, *[Side(1, Proxy.NONE)] * 2)
        buffers = {
            name: Buffer(tile, addresses[name], self._pipeline(stages, filling, releasing))
            for name, (tile, stages, filling, releasing) in wanted.items()
        }
        self.q, self.k, self.v = buffers["q"], buffers["k"], buffers["v"]
        self.k_loaded, self.v_loaded = (
            buffers.get("k_loaded", self.k),
            buffers.get("v_loaded", self.v),
        )
        # Each lane of a gathering warp arrives once its copies have landed.
        lanes = Side(32, Proxy.GENERIC), Side(1, Proxy.GENERIC)
        self.landed = {
            name: self._pipeline(self.loaded(name).pipeline.stages, *lanes) for name in "kv"
        }
        if config.modifiers:
            self.bias = buffers["bias"]

    def loaded(self, name: str) -> Buffer:
        """Where "k" or "v" arrives from global memory."""
        return self.k_loaded if name == "k" else self.v_loaded

    def warp_scratch(self, warp: Int32) -> Int32:
        return self._scratch + warp * (self.store_chunks * 128)

    def _pipeline(self, stages: int, filling: Side, releasing: Side) -> Pipeline:
        barriers = self._take(Pipeline.barrier_bytes(stages))
        pipeline = Pipeline(barriers, stages, writer=filling.proxy, reader=releasing.proxy)
        self.pipelines.append((pipeline, filling.warps, releasing.warps))
        return pipeline
