"""Merges the consumer warps' results for a split through shared memory, and stores the rows."""

from cutlass import Constexpr, Float32, Int32, Int64, cute, range_constexpr

from aot_build.declaration import Parameters, Traced

from ..common.arrays import address_in, load_any_float
from ..common.merge import State, merge
from ..common.softmax import Softmax
from ..common.split_kv import Split, Tokens, partial_addresses
from ..hardware import memory, ptx
from ..hardware.formats import pack_result
from ..hardware.fragments import THREAD_ROWS
from ..hardware.ptx import select
from .config import WARP_ROWS, Config, SharedStorage
from .products import Products
from .work import Row, Tile

_BARRIER = 1  # named, among the consumers
_THREAD_COLUMNS = 8


class Output(Traced):
    """A team's seat is its place among those that take turns at the same rows, in each split."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, tile: Tile) -> None:
        self._config, self._p, self._shared, self._tile = config, p, shared, tile

    def store(
        self,
        split: Split,
        tokens: Tokens,
        first_row: Int32,
        products: Products,
        softmax: Softmax,
        scale: Float32,
    ) -> None:
        """All consumers call it. `first_row` is the warp's place in the scratch."""
        config, shared, lane = self._config, self._shared, cute.arch.lane_idx()
        finished = [softmax.finish(r, Float32(1.0)) for r in THREAD_ROWS]
        for column in range(0, config.head_dim, config.store_columns):
            self._synchronize()
            is_own = products.has_column(column)
            for r, (total, lse) in enumerate(finished):
                row = first_row + (lane >> 2) + 8 * r
                if column == 0:
                    is_first = (lane & 3) == 0
                    is_first = is_first if is_own is None else is_first & is_own
                    memory.store(shared.lses + row * 4, lse, where=is_first)
                factor = select(total == 0.0, Float32(0.0), ptx.reciprocal(total))
                runs = products.output_runs(r)
                length = len(runs[0])
                address = (
                    shared.outputs + row * shared.scratch_row_bytes + (lane & 3) * (length * 4)
                )
                for offset in range(0, config.store_columns, 4 * length):
                    run = runs[(column % config.warp_columns + offset) // (4 * length)]
                    memory.store(address + offset * 4, *[x * factor for x in run], where=is_own)
            self._synchronize()
            self._store_columns(split, tokens, column, scale)

    def _synchronize(self) -> None:
        cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=32 * self._config.consumer_warps)

    @cute.jit
    def _store_columns(
        self, split: Split, tokens: Tokens, first_column: Constexpr, scale: Float32
    ) -> None:
        p, config, thread = self._p, self._config, cute.arch.thread_idx()[0]
        row_threads = config.store_columns // _THREAD_COLUMNS
        offset = (thread & (row_threads - 1)) * _THREAD_COLUMNS
        column = first_column + offset
        index = thread >> (row_threads.bit_length() - 1)
        while (index < self._tile.count_rows(tokens)) & (column < p.out_dim):
            row = self._tile.row(index)
            values, lse = self._merge(index, offset, self._sink(split, row), scale)
            if split.slot < 0:
                self._store_result(tokens, row, column, values, lse)
            else:
                out, lse_address = partial_addresses(p, split.slot, row.token * p.heads + row.head)
                for i in range_constexpr(0, _THREAD_COLUMNS, 4):
                    memory.store(out + Int64((column + i) * 4), *values[i : i + 4])
                memory.store(lse_address, lse, where=column == 0)
            index += 32 * config.consumer_warps // row_threads
        cute.arch.sync_warp()

    def _sink(self, split: Split, row: Row) -> Float32:
        """Returns the row's sink in a request's first split, and -inf in the others."""
        p = self._p
        is_wanted = (p.sinks != 0) & (split.first_block == 0)
        return select(is_wanted, load_any_float(p, "sinks", is_wanted, head=row.head), -Float32.inf)

    def _merge(
        self, index: Int32, offset: Int32, sink: Float32, scale: Float32
    ) -> tuple[list[Float32], Float32]:
        shared, scratch_rows = self._shared, self._config.consumers * WARP_ROWS
        states = [State.of(sink)]
        for seat in range(self._config.consumers):
            row = index + (Int32(seat * WARP_ROWS) << self._p.row_bits)
            exists, row = row < scratch_rows, row & (scratch_rows - 1)
            lse = select(exists, memory.load(shared.lses + row * 4, Float32), -Float32.inf)
            address = shared.outputs + row * shared.scratch_row_bytes + offset * 4
            values = [x for i in (0, 16) for x in memory.load_vector(address + i, Float32, 4)]
            states.append(State.of(lse, values))
        merged = merge(states)
        return merged.normalized(scale), merged.lse()

    def _store_result(
        self, tokens: Tokens, row: Row, column: Int32, values: list[Float32], lse: Float32
    ) -> None:
        p, dtype = self._p, self._config.dtype
        place = {"batch": tokens.batch, "row": tokens.first + row.token, "head": row.head}
        words = [pack_result(dtype, *pair) for pair in zip(values[::2], values[1::2], strict=True)]
        memory.store(address_in(p, "out", 2, **place) + Int64(column * 2), *words)
        memory.store(address_in(p, "lse", 4, **place), lse, where=(column == 0) & (p.lse != 0))
