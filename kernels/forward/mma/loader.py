"""The thread block's cp.async loads of K and V. What is not wanted becomes zeros, unread."""

from collections.abc import Iterator

from cutlass import Constexpr, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters, Traced

from ...common.arrays import address_in
from ...common.mask import Span
from ...common.paging import locate_slot
from ...common.parameters import PAGING, Group, strided
from ...common.rows import RowLoader, Source
from ...hardware import memory
from ...hardware.formats import widen_fp8, widen_fp8_in_software
from ...hardware.ptx import select
from ...hardware.target import target_of
from .config import BOX_BYTES, Config, SharedStorage
from .tile import read_tile

KEYS: Group = {
    **strided("k", "batch", "row", "head"),
    **strided("v", "batch", "row", "head"),
    **PAGING,
    "key_width": "i32",  # of q and k: whole vectors, and at most head_dim
    "value_width": "i32",
}
FP8_CACHE: Group = {"kv_bytes": "i32"}  # for 16-bit queries. 2: their dtype; 1: e4m3


class Loader(Traced):
    """FP8 keys arrive in the first half of each vector, and the same thread widens them there."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, wanted: Span) -> None:
        self._config, self._p, self._shared, self._wanted = config, p, shared, wanted
        # If there are more threads than a box has vectors, the others copy nothing.
        self._threads = min(config.threads, config.tile_keys * BOX_BYTES // memory.VECTOR_BYTES)

    @cute.jit
    def start(self, name: Constexpr, turn: Int32, key: Int32) -> None:
        """Commits a group of copies of "k" or "v", which is empty if there is no block."""
        config, p, slot = self._config, self._p, self._shared.slot(name, turn)
        width = p.key_width if const_expr(name == "k") else p.value_width
        if (key >= 0) & self._takes_part():
            sources = list(self._sources(name, key))
            if const_expr(config.is_float32):
                self._rows().copy(slot, sources, 4 * width)
            elif p.kv_bytes == 1:
                self._copy_fp8(slot, sources, width)
            else:
                self._rows().copy(slot, sources, 2 * width)
        cute.arch.cp_async_commit_group()

    @cute.jit
    def finish(self, name: Constexpr, turn: Int32, key: Int32) -> None:
        """Waits for the oldest group, and then for all threads."""
        cute.arch.cp_async_wait_group(2 * self._config.stages - 2)
        if const_expr(not self._config.is_float32):
            if (self._p.kv_bytes == 1) & (key >= 0) & self._takes_part():
                self._widen(self._shared.slot(name, turn))
        if const_expr(self._config.wgmma):
            memory.fence_async_proxy()
        cute.arch.barrier()

    def _takes_part(self) -> bool:
        return self._threads == self._config.threads or cute.arch.thread_idx()[0] < self._threads

    def _rows(self) -> RowLoader:
        return RowLoader(self._config.tile, cute.arch.thread_idx()[0], self._threads)

    def _sources(self, name: str, first_key: Int32) -> Iterator[Source]:
        p, tile, rows = self._p, read_tile(self._shared), self._rows()
        size = 4 if self._config.is_float32 else p.kv_bytes
        for first in rows.passes():
            key = first_key + first + rows.row
            is_wanted, place = self._wanted.holds(key, 1), tile.key_start + key
            page, row = locate_slot(p, tile.key_batch, place, select(is_wanted, place + 1, 0))
            yield address_in(p, name, size, batch=page, row=row, head=tile.kv_head), is_wanted

    def _vectors(self, slot: Int32, number: int) -> list[tuple[int, Int32]]:
        """The thread's vectors in a pass: their distance from its first, and their addresses."""
        tile, rows = self._config.tile, self._rows()
        own = slot + tile.offset(rows.row, rows.byte)
        starts = range(0, tile.row_bytes, BOX_BYTES)
        return [(byte, tile.moved(own, number * rows.pass_rows, byte)) for byte in starts]

    def _copy_fp8(self, slot: Int32, sources: list[Source], width: Int32) -> None:
        first = self._rows().byte >> 1
        for number, (source, exists) in enumerate(sources):
            for byte, target in self._vectors(slot, number):
                is_inside = exists & (first + byte // 2 < width)
                memory.copy_half_vector(target, source + Int64(first) + byte // 2, is_inside)

    def _widen(self, slot: Int32) -> None:
        config = self._config
        widen = widen_fp8 if target_of(config).has_fp8_conversions else widen_fp8_in_software
        for number in range(len(self._rows().passes())):
            vectors = [address for _, address in self._vectors(slot, number)]
            loaded = [memory.load_vector(address, Int32, 2) for address in vectors]
            for address, words in zip(vectors, loaded, strict=True):
                memory.store(
                    address, *widen(config.dtype, words[0]), *widen(config.dtype, words[1])
                )
