"""MLA on FP8 latents for few rows, where widening a block for 64 rows would be the limit.

It runs ampere.py's schedule with one team, but leaves the keys in FP8, and widens each operand
in registers. A warp's slice of the columns is one group of a row's scales, so a scale multiplies
that warp's terms of the scores, and its weights.

The scores' products are in float16, to which FP8 widens in one instruction and not four. Each warp
brings its slice of a query into that range by a power of two. The weights are float16 too, unless
they carry a row's scale.
"""

from dataclasses import dataclass, field
from typing import Literal

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute, range_constexpr

from aot_build.declaration import Declaration, Parameters

from ..common.arrays import address_in
from ..common.narrowing import narrow_row
from ..common.products import Widen, add_scores, add_values, in_registers, lane_along, lane_down
from ..hardware import memory, ptx
from ..hardware.formats import pack_pair, unpack_pair, widen_fp8
from ..hardware.fragments import THREAD_ROWS, by_rows, first_column, pack_as_operand, scale_rows
from ..hardware.mma import multiply
from ..hardware.ptx import select
from ..hardware.shared_memory import SharedTile
from ..hardware.target import target_of
from . import ampere
from .gather import ROW_SCALES, Place
from .work import ROTARY, Split

_GROUP = 128


@dataclass(frozen=True)
class Config(ampere.Config):
    dtype: Literal["bfloat16"] = "bfloat16"  # A weight times a row's scale needs its range.
    tile_rows: int = 16
    tile_keys: int = 32
    team: int = 4
    stages: int = 3
    arch: str = field(default="sm_90", repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.tile_rows, self.tile_keys, self.team, self.narrow) != (16, 32, 4, False):
            raise ValueError("only stages and min_blocks may vary")

    @property
    def stage(self) -> SharedTile:
        return SharedTile(self.tile_keys, self.latent_dim + ROTARY * 2)

    @property
    def stage_bytes(self) -> int:
        """The rows' scales follow the keys, indexed [group, key]."""
        return self.stage.size + self.team * self.tile_keys * 4


def declare(config: Config) -> Declaration:
    return ampere.declare(config, ROW_SCALES)


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    target_of(config).end_prologue()
    Warp(config, p).run()


class Warp(ampere.Warp):
    def __init__(self, config: Config, p: Parameters) -> None:
        super().__init__(config, p)
        self.query_scales = cute.make_rmem_tensor(2, Float32)

    def copy_keys(self, stage: Int32, place: Place) -> None:
        """The four lanes that looked a key up each copy one of its scales."""
        p, tile, group = self.p, self.config.stage, cute.arch.lane_idx() >> 3
        self.gather.copy_unchanged(stage, self.gather.find_source(place))
        source = address_in(p, "group_scales", 4, page=place.page, row=place.row, group=group)
        target = stage + tile.size + (group * tile.rows + self.gather.own_row()) * 4
        memory.copy_word(target, source, place.page >= 0, p.group_scales != 0)

    def widen(self, stage: Int32) -> None:
        """Every operand is widened in registers instead."""

    def load_latent_queries(self, r: int, address: Int64, exists: Boolean) -> None:
        """A lane takes four neighbouring columns of each step, as it does of the keys."""
        address += Int64(first_column() * 4)
        steps = range(self.latent_steps)
        words = [
            word for step in steps for word in memory.load_bytes(address + step * 32, 8, exists)
        ]
        halves, scale = narrow_row(words)
        self.query_scales[r] = scale * self.scales.ratio
        for i, word in enumerate(halves):
            self.queries[2 * i + r] = word

    def load_rotary_queries(self, r: int, address: Int64, exists: Boolean) -> None:
        """The same goes for the warp's one step of the rotary part, if its keys are FP8."""
        is_fp8 = self.p.rope_bytes == 1
        for half in (0, 1):
            byte = select(is_fp8, first_column() * 4 + 4 * half, first_column() * 2 + 16 * half)
            (word,) = memory.load_bytes(address + Int64(byte), 4, exists)
            self.queries[4 * self.latent_steps + 2 * half + r] = word

    @cute.jit
    def multiply_ropes(self, stage: Int32) -> None:
        if self.p.rope_bytes == 1:
            self.multiply_fp8_ropes(stage)
        else:
            ampere.Warp.multiply_ropes(self, stage)

    def multiply_fp8_ropes(self, stage: Int32) -> None:
        config, queries = self.config, in_registers(self.queries)(self.latent_steps)
        own = config.stage.offset(cute.arch.lane_idx(), config.latent_dim + 16 * self.member)
        for fragment, word in enumerate(memory.load_matrices(stage + own, 4)):
            multiply(config.dtype, self.scores, fragment, queries, widen_fp8(config.dtype, word))

    def multiply_latents(self, stage: Int32) -> None:
        tile = self.config.stage
        own = stage + lane_along(tile, byte=self.first_latent())
        queries = in_registers(self.queries)
        add_scores("float16", self.scores, queries, tile, own, _GROUP, _as_float16)
        scale_rows(by_rows(self.scores), self.query_scales)
        self.apply_row_scales(stage)

    @cute.jit
    def multiply_values(self, stage: Int32) -> None:
        if self.p.group_scales != 0:
            self.apply_row_scales(stage)
            self.add_weighted(stage, "bfloat16", _columns_as_bfloat16)
        else:
            self.add_weighted(stage, "float16", _columns_as_float16)

    def add_weighted(self, stage: Int32, dtype: str, widen: Widen) -> None:
        tile = self.config.stage
        words = cute.make_rmem_tensor(tile.rows // 4, Int32)
        pack_as_operand(dtype, by_rows(self.scores), words)
        own = stage + lane_down(tile, byte=self.first_latent())
        add_values(dtype, self.output, in_registers(words), tile, own, widen=widen)

    @cute.jit
    def apply_row_scales(self, stage: Int32) -> None:
        tile, scores = self.config.stage, by_rows(self.scores)
        if self.p.group_scales != 0:
            own = stage + tile.size + (self.member * tile.rows + first_column()) * 4
            for pair in range_constexpr(tile.rows // 8):
                scales = memory.load_vector(own + pair * 32, Float32, 2)
                for i in range_constexpr(4):
                    scores[i // 2, 2 * pair + i % 2] *= scales[i % 2]

    def store(self, split: Split) -> None:
        """Of each 16 columns, lane t holds 4t + (0, 2, 1, 3). Two trades make fragments of them."""
        lane, output = cute.arch.lane_idx(), by_rows(self.output)
        is_upper, is_odd = (lane & 2) != 0, (lane & 1) != 0
        source = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * 2
        for r in THREAD_ROWS:
            for first in range(0, 4 * self.latent_steps, 4):
                held = [output[r, first + i] for i in range(4)]
                for i in (0, 1):
                    low, high = held[2 * i], held[2 * i + 1]
                    one = cute.arch.shuffle_sync(select(is_upper, high, low), source)
                    other = cute.arch.shuffle_sync(select(is_upper, low, high), source ^ 2)
                    output[r, first + i] = select(is_odd, Float32(other), one)
                    output[r, first + 2 + i] = select(is_odd, Float32(one), other)
        super().store(split)


def _as_float16(word: Int32) -> list[Int32]:
    return widen_fp8("float16", word)


def _columns_as_float16(word: Int32) -> list[Int32]:
    """A word has two columns of two keys. Returns each column's pair."""
    return _as_float16(ptx.permute_bytes(word, word, 0x3120))


def _columns_as_bfloat16(word: Int32) -> list[Int32]:
    keys = [unpack_pair("float16", pair) for pair in _as_float16(word)]
    return [pack_pair("bfloat16", *column) for column in zip(*keys, strict=True)]
