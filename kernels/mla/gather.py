"""Gathers rows into a stage by cp.async, and widens FP8 rows where they land.

Each warp has its own rows of the stage, so it need wait for nobody between copying and widening.
Eight lanes copy 128 bytes of a row, and so a pass takes four rows. A group of 128 FP8 values will
fill two boxes. It lands in the second of them, and its scale in the first:

    box        0          1           2          3           ...   8
    landed     scale 0    0 to 127    scale 1    128 to 255  ...   rotary
    widened    0 to 63    64 to 127   128 to 191 192 to 255  ...   rotary
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters, Traced

from ..common.arrays import address_in, load_entry
from ..common.paging import clamp_page, page_of
from ..common.parameters import Group, strided
from ..hardware import memory, ptx
from ..hardware.formats import pack_pair, unpack_pair, widen_fp8, widen_fp8_by_bits
from ..hardware.memory import VECTOR_BYTES
from ..hardware.ptx import select
from ..hardware.shared_memory import SharedTile
from ..hardware.target import Target
from ..hardware.warp import address_from_lane, reread_lane
from .work import Split

PASS_ROWS = 4
_SPAN = 128
_ROPE_LANE = 16

ROW_SCALES: Group = strided("group_scales", "page", "row", "group")  # float32, or null
ANY_LATENTS: Group = {**ROW_SCALES, "latent_bytes": "i32"}  # of an element
GATHERED: Group = {
    **strided("q_latent", "batch", "row", "head"),
    **strided("q_rope", "batch", "row", "head"),
    **strided("latent_cache", "page", "row"),  # The caches' strides count bytes.
    **strided("rope_cache", "page", "row"),
    "is_sparse": "i32",  # If so, an entry of the table is a slot, and a bad one is skipped.
}


class Place(NamedTuple):
    """A key's indices on the first two axes of the caches. The page is -1 if there is no key."""

    page: Int32
    row: Int32


def look_up(p: Parameters, split: Split, key: Int32) -> Int32:
    """Starts to load a key's entry of the page table. It is apart from `locate` to be early."""
    entry = select(p.is_sparse != 0, key, page_of(p, key))
    is_listed = (p.page_table != 0) & (key < split.length)
    return load_entry(p, "page_table", is_listed, batch=split.batch, page=entry)


def locate(p: Parameters, split: Split, key: Int32, entry: Int32) -> Place:
    is_sparse = p.is_sparse != 0
    slot = select(is_sparse, ptx.maximum(entry, 0), key)
    slot_page = page_of(p, slot)
    page = select(p.page_table != 0, clamp_page(p, entry), split.batch)
    page = select(is_sparse, select((entry >= 0) & (slot_page < p.pages), slot_page, -1), page)
    return Place(select(key < split.length, page, -1), slot - slot_page * p.page_size)


class Rows(NamedTuple):
    """A run of a stage's rows: 4, 8 or 16 of them, from a multiple of that."""

    first: Int32
    number: int


class Gather(Traced):
    """One warp's rows of a stage. What does not exist becomes zeros.

    It takes the latents of `latent_rows` only, which are all its rows or a part of them. With
    `half_latents`, they are FP8 with no scales, and become float16 whatever `dtype` is.
    """

    def __init__(
        self,
        p: Parameters,
        dtype: str,
        target: Target,
        tile: SharedTile,
        rows: Rows,
        latent_rows: Rows,
        half_latents: bool = False,
    ) -> None:
        self._half_latents = half_latents
        self._p, self._dtype, self._target, self._tile = p, dtype, target, tile
        self._rows, self._latent_rows, self._latent_boxes = rows, latent_rows, tile.boxes - 1

    def own_row(self) -> Int32:
        """The row of the stage whose key this lane looks up."""
        return self._rows.first + (reread_lane() & (self._rows.number - 1))

    @cute.jit
    def copy_queries(self, stage: Int32, split: Split, first: Int32) -> None:
        """Copies the request's rows from `first` on."""
        p = self._p
        for turn in cutlass.range(0, self._rows.number, PASS_ROWS, unroll=1):
            lane = _Lane.of(self._rows.first + turn, stage)
            token, head = ptx.divide(first + lane.row, p.heads)
            place = {"batch": split.batch, "row": split.first_token + token, "head": head}
            latent = select(token < split.tokens, address_in(p, "q_latent", 2, **place), 0)
            rope = select(token < split.tokens, address_in(p, "q_rope", 2, **place), 0)
            self._copy(lane, lane.chunk, range(self._latent_boxes), latent)
            self._copy(lane, lane.chunk, [self._latent_boxes], rope)

    def find_source(self, own: Place) -> Int64:
        """Lanes 0 to 15 get the address of their key's latent, and the others of its rotary part.

        It is null if there is none.
        """
        latent, rope = (
            address_in(self._p, name, 1, page=own.page, row=own.row)
            for name in ("latent_cache", "rope_cache")
        )
        return select(own.page >= 0, select(reread_lane() < _ROPE_LANE, latent, rope), 0)

    @cute.jit
    def copy_keys(self, stage: Int32, own: Place, source: Int64) -> None:
        """`own` is where the key of `own_row` lies, and `source` is from `find_source`."""
        if const_expr(self._half_latents):
            self._copy_latents(stage, source, True)
        elif self._p.latent_bytes == 2:
            self._copy_latents(stage, source, False)
        else:
            if self._p.group_scales != 0:
                self._copy_scales(stage, own)
            self._copy_latents(stage, source, True)
        self._copy_ropes(stage, source, self._p.rope_bytes != 2)

    def copy_unchanged(self, stage: Int32, source: Int64) -> None:
        """For a stage whose rows stay as they lie in the cache."""
        self._copy_latents(stage, source, False)
        self._copy_ropes(stage, source, Boolean(False))

    def _copy_latents(self, stage: Int32, source: Int64, is_fp8: bool) -> None:
        for lane, own in self._passes(stage, self._latent_rows, source, 0):
            if is_fp8:
                self._copy(lane, lane.landing, range(1, self._latent_boxes, 2), own)
            else:
                self._copy(lane, lane.chunk, range(self._latent_boxes), own)

    def _copy_ropes(self, stage: Int32, source: Int64, are_widened: Boolean) -> None:
        size = self._p.rope_bytes
        for lane, own in self._passes(stage, self._rows, source, _ROPE_LANE):
            target = select(are_widened, lane.landing, lane.chunk)
            self._copy(lane, target, [self._latent_boxes], own, lane.column < 4 * size)

    def _passes(
        self, stage: Int32, rows: Rows, source: Int64, first_lane: int
    ) -> list[tuple["_Lane", Int64]]:
        """The lane's place in each pass, and its row's address. The shuffles all come first."""
        first = _Lane.of(rows.first, stage)
        holder = first.row - self._rows.first + first_lane
        turns = range(0, rows.number, PASS_ROWS)
        return [(first.below(turn), address_from_lane(source, holder + turn)) for turn in turns]

    def _copy(
        self,
        lane: "_Lane",
        target: Int32,
        boxes: Sequence[int],
        source: Int64,
        where: Boolean | bool = True,
    ) -> None:
        """Copies a run of 128 bytes to each of these boxes."""
        exists, source = (source != 0) & where, source + Int64(lane.column * VECTOR_BYTES)
        for run, box in enumerate(boxes):
            memory.copy_vector(target + self._box(box), source + run * _SPAN, exists, True)

    def _copy_scales(self, stage: Int32, own: Place) -> None:
        """The lanes that looked a key up share its groups."""
        row, rows, groups = self.own_row(), self._latent_rows, self._latent_boxes // 2
        is_own = (row >= rows.first) & (row < rows.first + rows.number)
        target = _Lane(row, Int32(0), stage + row * _SPAN).scale
        for first in range(0, groups, 32 // self._rows.number):
            group = first + (reread_lane() >> (self._rows.number.bit_length() - 1))
            source = address_in(self._p, "group_scales", 4, page=own.page, row=own.row, group=group)
            wanted = is_own & (group < groups)
            memory.copy_word(target + group * self._box(2), source, own.page >= 0, wanted)

    @cute.jit
    def widen(self, stage: Int32) -> None:
        """The lanes must have waited for their copies to this stage."""
        if const_expr(self._half_latents):
            cute.arch.sync_warp()
            self._widen_latents(stage, False)
        elif self._p.latent_bytes == 1:
            cute.arch.sync_warp()
            if self._p.group_scales != 0:
                self._widen_latents(stage, True)
            else:
                self._widen_latents(stage, False)
        if self._p.rope_bytes == 1:
            cute.arch.sync_warp()
            self._widen_ropes(stage + self._box(self._latent_boxes))

    @cute.jit
    def _widen_latents(self, stage: Int32, is_scaled: Constexpr) -> None:
        rows = self._latent_rows
        for turn in cutlass.range(0, rows.number, PASS_ROWS, unroll=1):
            self._widen_groups(rows.first + turn, stage, is_scaled)

    def _widen_groups(self, first_row: Int32, stage: Int32, is_scaled: bool) -> None:
        """Sixteen lanes make each box of a group, and load the next if their registers allow."""
        index = reread_lane()
        row, half = first_row + (index >> 2 & 3), index >> 4
        lane = _Lane(row, (index & 3) + 4 * half, stage + row * _SPAN)
        dtype = "float16" if self._half_latents else self._dtype
        boxes, ahead = range(0, self._latent_boxes, 2), 0 if is_scaled else 1
        loaded: list[list[Int32]] = []
        for group, box in enumerate(boxes):
            for later in boxes[len(loaded) : group + ahead + 1]:
                loaded.append(memory.load_vector(lane.landing + self._box(later + 1), Int32, 4))
            scale = memory.load(lane.scale + self._box(box), Float32) if is_scaled else None
            self._store_widened(
                dtype, lane, self._box(box) + half * self._box(1), loaded[group], scale
            )

    def _widen_ropes(self, box: Int32) -> None:
        """Four lanes make a row."""
        index, rows = reread_lane(), self._rows
        own = index >> 2 & (rows.number - 1)  # With four rows, two lanes do the same.
        lanes = [
            _Lane(row, index & 3, box + row * _SPAN)
            for row in (rows.first + turn + own for turn in range(0, rows.number, 8))
        ]
        loaded = [memory.load_vector(lane.landing, Int32, 4) for lane in lanes]
        for lane, words in zip(lanes, loaded, strict=True):
            self._store_widened(self._dtype, lane, 0, words, None)

    def _store_widened(
        self,
        dtype: str,
        lane: "_Lane",
        offset: Int32 | int,
        words: list[Int32],
        scale: Float32 | None,
    ) -> None:
        first = lane._replace(column=(lane.column & 3) * 2).chunk
        cute.arch.sync_warp()  # The other lanes have read what these stores overwrite.
        for half in (0, 1):
            own = words[2 * half : 2 * half + 2]
            wide = [pair for word in own for pair in self._widen_word(dtype, word, scale)]
            memory.store((first ^ half * VECTOR_BYTES) + offset, *wide)

    def _widen_word(self, dtype: str, word: Int32, scale: Float32 | None) -> list[Int32]:
        """Four values times their scale, rounded once."""
        if const_expr(self._target.has_fp8_conversions):
            if scale is None:
                return widen_fp8(dtype, word)
            halves, factor = widen_fp8("float16", word), scale
        else:
            halves = [widen_fp8_by_bits(word, first, first + 1) for first in (0, 2)]
            factor = Float32(256.0) if scale is None else scale * 256.0
        pairs = [unpack_pair("float16", half) for half in halves]
        return [pack_pair(dtype, first * factor, second * factor) for first, second in pairs]

    def _box(self, box: int) -> int:
        return box * self._tile.box_bytes


class _Lane(NamedTuple):
    """A lane's row and its place among that row's eight lanes, with its addresses in box 0.

    Odd rows land with their halves exchanged, so that the loads of two rows share no bank.
    """

    row: Int32
    column: Int32
    start: Int32  # of the row

    @staticmethod
    def of(first_row: Int32, stage: Int32) -> "_Lane":
        lane = reread_lane()
        row = first_row + (lane >> 3)
        return _Lane(row, lane & 7, stage + row * _SPAN)

    def below(self, rows: int) -> "_Lane":
        return _Lane(self.row + rows, self.column, self.start + rows * _SPAN)

    @property
    def chunk(self) -> Int32:
        """Of its eight 16-bit values."""
        return self.start + (self.column ^ (self.row & 7)) * VECTOR_BYTES

    @property
    def landing(self) -> Int32:
        """Of the sixteen FP8 values that it copies."""
        return self.start + (self.column ^ (self.row & 1) * 4) * VECTOR_BYTES

    @property
    def scale(self) -> Int32:
        return self.start + (self.row & 3) * 4
