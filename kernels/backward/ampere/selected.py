"""The backward pass of selected attention, on both architectures: kernel.py with gathered rows.

A tile is 64 keys. Each scan reads the block indices of 1024 queries, lists those that chose any
of the tile's keys, and takes their heads as the rows of its steps. So a repeated index counts once,
and no inverse index is stored. Every query chooses the first block, so a tile's scans are dealt
out to `splits` work items.

In a fixed order, all tiles cut the queries into the same scans, lists are sorted, and a tile takes
a scan only after the tile before it has.

Here a band is 16 heads of one query: the other kernels see the two axes exchanged.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute

from aot_build.declaration import Declaration, Parameters

from ...common.arrays import address_in, load_entry
from ...common.mask import Mask
from ...common.parameters import Group, strided
from ...common.rows import RowLoader
from ...hardware import memory, ptx
from ...hardware.fragments import THREAD_ROWS, by_rows, row_length
from ...hardware.ptx import select
from ...hardware.target import target_of
from ...hardware.warp import ballot, count_bits
from .. import workspace
from ..softmax import Constants, Softmax, bounded_exponent
from ..tile import Step, Tile, read_tile, semaphore_signal, semaphore_wait
from . import config, kernel
from .loader import await_loads, load_keys

_SCAN_QUERIES = 1024
# A tile is four groups of 16 keys. An entry of the list is a query, above a bit for each group.
_KEY_GROUPS = 4
_SLOTS_AT_ONCE = 8
_LIMITS_BYTES = _KEY_GROUPS * workspace.ROWS * 4  # of a band


@dataclass(frozen=True)
class Config(config.Config):
    tile_keys: int = 16 * _KEY_GROUPS
    team: int = 2
    modifiers: bool = False
    min_blocks: int = 1
    arch: str = "sm_80"


class SharedStorage(config.SharedStorage):
    def __init__(self, config: Config, base: Int32 | int) -> None:
        super().__init__(config, base)
        # How many keys of each group each row sees. A band has a vector for each group.
        self.limits = self._take(config.tile_rows // workspace.ROWS * _LIMITS_BYTES)
        self.list, self.count = self._take(4 * _SCAN_QUERIES), self._take(4)


def declare(config: Config) -> Declaration:
    parameters: Group = {
        **kernel.declare(config).parameters,
        **strided("block_indices", "batch", "row", "head", "slot"),
        **strided("block_counts", "batch", "row", "head"),
        **strided("semaphores", "batch", "row", "head"),  # cleared; a scan has its first query's
        **dict.fromkeys(("slots", "block_shift", "group"), "i32"),
    }
    return Declaration(
        parameters,
        config.threads,
        SharedStorage(config, base=0).size,
        config.min_blocks,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={
            "scan_queries": _SCAN_QUERIES,
            "dq_is_vectorized": target_of(config).has_vector_reductions,
            "dq_needs_clearing": True,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared = SharedStorage(config, memory.shared_base())
    target_of(config).end_prologue()
    Warp(config, p, shared, Int32(cute.arch.thread_idx()[0] >> 5)).run()


class _Scan(NamedTuple):
    first_query: Int32  # within the sequence
    rows: Int32  # listed queries times the group


class _Row(NamedTuple):
    exists: Boolean
    query: Int32  # within the sequence
    head: Int32
    groups: Int32  # a bit for each group of 16 keys that the query chose


class _SelectedSoftmax(Softmax):
    def __init__(
        self, config: Config, p: Parameters, shared: SharedStorage, key: Int32, query: Int32
    ) -> None:
        super().__init__(config, p, key, query, config.tile_rows // config.team)
        self._limits = shared.limits + query * (_LIMITS_BYTES // workspace.ROWS) + key * 4

    def begin_step(self, statistics: Int32) -> None:
        """No step is plain, so nothing is loaded ahead."""

    def is_plain(self, constants: Constants, step: Step) -> Boolean:
        return Boolean(False)

    def exponentiate(
        self,
        constants: Constants,
        step: Step,
        statistics: Int32,
        is_plain: Boolean,
        scores: cute.Tensor,
    ) -> None:
        rows, lane, scale = by_rows(scores), cute.arch.lane_idx(), read_tile(constants.record).scale
        for i in range(cute.size(scores)):
            scores[i] = ptx.unfused_product(scores[i], scale)
        self._multiply_add(rows, Float32(1.0), statistics, workspace.SHIFT)
        for band in range(row_length(rows) // 4):
            address = self._limits + (lane & 3) * 16 + band * _LIMITS_BYTES
            for i, limit in enumerate(memory.load_vector(address, Int32, 4), 4 * band):
                for r in THREAD_ROWS:
                    exponent = bounded_exponent(rows[r, i])
                    rows[r, i] = select((lane >> 2) + 8 * r < limit, ptx.exp2(exponent), 0.0)


class Warp(kernel.Warp):
    config: Config
    shared: SharedStorage

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        super().__init__(config, p, shared, warp)
        self.softmax = _SelectedSoftmax(config, p, shared, self.products.key, self.products.query)

    @cute.jit
    def sweep(self, tile: Tile) -> None:
        config, p, shared = self.config, self.p, self.shared
        load_keys(config, p, shared, tile)
        constants = self.softmax.begin(shared.record)
        first_key = tile.number * config.tile_keys
        query = self.mask().queries_of(first_key, tile.offset, tile.query_length).first
        turn = tile.head_set - tile.kv_head * p.splits
        if p.deterministic != 0:
            scans = ptx.divide(query, _SCAN_QUERIES)[0]
            query = scans * _SCAN_QUERIES
            turn = ptx.divide(turn + p.splits - ptx.divide(scans, p.splits)[1], p.splits)[1]
        query += turn * _SCAN_QUERIES
        while query < read_tile(shared.record).query_length:
            scan, row = _Scan(query, self.list_queries(query) * p.group), Int32(0)
            if scan.rows > 0:
                self.gather(scan, row)
            if p.deterministic != 0:
                self.await_turn(query)
            await_loads()
            while row < scan.rows:
                self.add_key_gradients(constants, Step.at(row), shared.stage(0))
                cute.arch.barrier()
                if row + config.tile_rows < scan.rows:
                    self.gather(scan, row + config.tile_rows)
                self.scatter(scan, row)
                await_loads()
                row += config.tile_rows
            if p.deterministic != 0:
                self.end_turn(query)
            query += p.splits * _SCAN_QUERIES
        await_loads()

    def await_turn(self, first_query: Int32) -> None:
        tile = read_tile(self.shared.record)
        step = Step.at(first_query)
        semaphore_wait(self.semaphore(tile, first_query), tile, step, tile.number)

    def end_turn(self, first_query: Int32) -> None:
        """A barrier has followed the scan's last addition to dq_accum."""
        tile, is_first = read_tile(self.shared.record), cute.arch.thread_idx()[0] == 0
        semaphore_signal(self.semaphore(tile, first_query), tile.number, is_first)

    def semaphore(self, tile: Tile, first_query: Int32) -> Int64:
        place = {"batch": tile.batch, "row": tile.query_start + first_query, "head": tile.kv_head}
        return address_in(self.p, "semaphores", 4, **place)

    def mask(self) -> Mask:
        """Selected attention has no window."""
        return Mask(right=self.p.window_right)

    @cute.jit
    def list_queries(self, first_query: Int32) -> Int32:
        """Lists a scan's queries that chose any of the tile's keys, and returns their number."""
        shared, tile = self.shared, read_tile(self.shared.record)
        thread = cute.arch.thread_idx()[0]
        memory.store(shared.count, Int32(0), where=thread == 0)
        cute.arch.barrier()
        end = ptx.minimum(tile.query_length - first_query, _SCAN_QUERIES)
        for query in cutlass.range(thread, end, self.config.threads, unroll=1):
            groups = self.chosen_groups(tile, first_query + query)
            if self.p.deterministic != 0:
                memory.store(shared.list + query * 4, query << _KEY_GROUPS | groups)
            elif groups != 0:
                place = memory.atomic_increment(shared.count)
                memory.store(shared.list + place * 4, query << _KEY_GROUPS | groups)
        cute.arch.barrier()
        if self.p.deterministic != 0:
            if self.warp == 0:
                self.close_gaps(end)
            cute.arch.barrier()
        return memory.load(shared.count)

    @cute.jit
    def close_gaps(self, entries: Int32) -> None:
        """One warp drops the queries that chose nothing from the list, and counts the others."""
        shared, lane, count = self.shared, cute.arch.lane_idx(), Int32(0)
        for first in cutlass.range(0, entries, 32, unroll=1):
            entry = Int32(0)
            if first + lane < entries:
                entry = memory.load(shared.list + (first + lane) * 4)
            cute.arch.sync_warp()
            is_kept = entry & (2**_KEY_GROUPS - 1) != 0
            kept = ballot(is_kept)
            place = count + count_bits(kept & ~ptx.bits_from(lane))
            memory.store(shared.list + place * 4, entry, where=is_kept)
            count += count_bits(kept)
        memory.store(shared.count, count, where=lane == 0)

    @cute.jit
    def chosen_groups(self, tile: Tile, query: Int32) -> Int32:
        p = self.p
        place = {"batch": tile.batch, "row": tile.query_start + query, "head": tile.kv_head}
        slots, groups = p.slots, Int32(0)
        if p.block_counts != 0:
            slots = ptx.minimum(load_entry(p, "block_counts", **place), slots)
        address = address_in(p, "block_indices", 4, **place)
        while slots > 0:
            groups |= self._match(tile, address, slots)
            address += p.block_indices_slot_stride * (4 * _SLOTS_AT_ONCE)
            slots -= _SLOTS_AT_ONCE
        return groups

    def _match(self, tile: Tile, address: Int64, slots: Int32) -> Int32:
        p, groups = self.p, Int32(0)
        first_block = tile.number * self.config.tile_keys >> p.block_shift
        shift = ptx.minimum(p.block_shift - 4, 2)  # a block covers 2^shift of the tile's groups
        bits = ~ptx.bits_from(Int32(1) << shift)
        steps = [p.block_indices_slot_stride * (4 * i) for i in range(_SLOTS_AT_ONCE)]
        for block in [
            memory.load_bytes(address + step, 4, slots > i, -1)[0] for i, step in enumerate(steps)
        ]:
            is_inside = Uint32(block - first_block) < Uint32(Int32(_KEY_GROUPS) >> shift)
            groups |= select(is_inside, bits << ((block - first_block & 3) << shift), 0)
        return groups

    def read_row(self, tile: Tile, scan: _Scan, row: Int32) -> _Row:
        exists = row < scan.rows
        place, member = ptx.divide(select(exists, row, 0), self.p.group)
        entry = memory.load(self.shared.list + place * 4)
        query = scan.first_query + (entry >> _KEY_GROUPS)
        return _Row(exists, query, tile.kv_head * self.p.group + member, select(exists, entry, 0))

    def band_of(self, tile: Tile, row: _Row) -> Int64:
        block = tile.batch * self.p.sequence_blocks + (row.head >> 4)
        return workspace.first_band(self.p, tile.query_start + row.query, block, workspace.ROWS)

    def gather(self, scan: _Scan, first_row: Int32) -> None:
        """Eight threads take a row: they copy its Q and dO, and one word each of its statistics."""
        p, shared, tile = self.p, self.shared, read_tile(self.shared.record)
        thread = cute.arch.thread_idx()[0]
        part = thread & 7
        for down in range(0, self.config.tile_rows, self.config.threads // 8):
            index = (thread >> 3) + down
            row = self.read_row(tile, scan, first_row + index)
            place = {"batch": tile.batch, "row": tile.query_start + row.query, "head": row.head}
            arrays = ("q", shared.q, p.dim), ("grad_out", shared.grad_out, p.value_dim)
            for name, matrix, width in arrays:
                loader = RowLoader(matrix.tile, thread, self.config.threads)
                source = address_in(p, name, 2, **place), row.exists
                loader.copy(matrix.address + down * matrix.tile.span, [source], 2 * width)

            band, own = index >> 4, workspace.place_of(index & 15)
            first_key = tile.number * self.config.tile_keys
            seen = (
                self.mask().keys_of(row.query + tile.offset, first_key + tile.keys).end - first_key
            )
            limit = select((row.groups >> part & 1) != 0, seen - 16 * part, 0)
            limits = shared.limits + band * _LIMITS_BYTES
            memory.store(limits + own + part * 64, limit, where=part < _KEY_GROUPS)
            vector = select(part == 0, Int32(workspace.SHIFT), workspace.DELTA)
            source = p.statistics + self.band_of(tile, row) * workspace.STATISTICS_BYTES
            source += Int64(workspace.place_of(row.head & 15) + vector)
            statistics = shared.statistics + band * workspace.STATISTICS_BYTES
            memory.copy_word(statistics + own + vector, source, row.exists, where=part < 2)

    @cute.jit
    def scatter(self, scan: _Scan, first_row: Int32) -> None:
        """Computes the rows' dQ, and adds it to dq_accum."""
        sums = self.products.query_gradients(self.shared.ds, range(0, self.config.head_dim, 64))
        if const_expr(target_of(self.config).has_vector_reductions):
            if self.p.group & 15 == 0:
                self._add_rows(scan, first_row, sums, words=4)
            else:
                self._add_rows(scan, first_row, sums, words=2)
        else:
            self._add_rows(scan, first_row, sums, words=1)

    def _add_rows(self, scan: _Scan, first_row: Int32, sums: list[cute.Tensor], words: int) -> None:
        """Adds `words` floats at a time. Four span two rows, which must be eight heads apart."""
        products, lane, tile = self.products, cute.arch.lane_idx(), read_tile(self.shared.record)
        lane_bytes, word_bytes = (4, 128) if words == 1 else (16, 4)
        for band, values in enumerate(sums):
            for r in THREAD_ROWS[: 1 if words == 4 else 2]:
                index = (products.band + band) * workspace.ROWS + (lane >> 2) + 8 * r
                row = self.read_row(tile, scan, first_row + index)
                own = ((row.head & 7) * 4 + (lane & 3)) * lane_bytes + (
                    row.head >> 2 & 2
                ) * word_bytes
                own += products.column * (workspace.FRAGMENT_BYTES // 8)
                start = workspace.dq_address(self.p, self.band_of(tile, row), self.config.head_dim)
                for fragment in range(cute.size(values) // 4):
                    for word in range(0, 2, words):
                        place = (fragment // 2 * 8 + fragment % 2) * workspace.FRAGMENT_BYTES
                        address = start + Int64(own) + (place + word * word_bytes)
                        run = [values[4 * fragment + 2 * r + word + i] for i in range(words)]
                        memory.atomic_add(address, *run, where=row.exists)
