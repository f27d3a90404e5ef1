"""The Hopper forward: a persistent thread block of a producer and two or three consumer warpgroups.

In the producer warpgroup, warp 0 chooses tiles and loads Q, and the others bring K, V and bias
(producers.py). An FP8 cache may have a last warpgroup of converters. Each consumer owns 64 rows of
the tile. It runs one block's softmax while the tensor cores multiply the previous block's weights
by V, and stores a tile while they score the next tile's first block. Consumers issue products in
turn (ping-pong), so the tensor cores never idle. FP8 has too few registers for those overlaps, and
relies on the other consumers to fill its waits.

Masks, packing, lengths and paging are run-time values that reach the consumers as a `Tile`.
"""

import math
from typing import Any

from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ...common.dropout import DROPOUT, DropoutRow, join_words, stream_of
from ...common.mask import MASK, keep_columns
from ...common.parameters import OUTPUT, PAGING, SCALES, TILING, Group, any_float
from ...common.patterns import PATTERNS
from ...common.sequences import ENTRIES, prefetch_entries
from ...common.split_kv import ALIGNED_SHARES
from ...common.split_table import SPLITS
from ...common.tile_scheduler import ORDER
from ...common.warmup import WARMUP
from ...common.work_order import WORK_ORDER
from ...hardware import memory, ptx, tma, wgmma
from ...hardware.formats import ELEMENT_BYTES, ELEMENT_TYPES, unpack_pair
from ...hardware.fragments import THREAD_ROWS, by_rows, pack_as_operand, scale_rows
from ...hardware.warp import uniform
from .config import Config, SharedStorage
from .converter import convert_blocks
from .gather import GATHERED
from .loader import prefetch_keys
from .modifiers import BlockModifiers, read_slopes
from .output import finish_row, store_output
from .producers import produce
from .promotion import PromotedProduct
from .queries import narrow_queries, sign_queries
from .rows import Rows
from .softmax import Fp8Softmax, SpeculativeSoftmax
from .tile import await_tile, read_tile
from .tile_scheduler import schedule_tiles
from .walks import ListWalk, RunWalk

_PINGPONG_BARRIER, _OWN_BARRIER = 1, 4  # named barriers, plus the consumer's index
# Where shared memory starts outside a cluster. As a constant, it folds into every address.
_SHARED_BASE = 1024


class TileState(Traced):
    """What a consumer keeps in registers for a whole tile."""

    def __init__(self, number: Int32, walk: Any, scale: Float32, drops: list[DropoutRow]) -> None:
        self.number, self.walk, self.scale, self.drops = number, walk, scale, drops


def declare(config: Config) -> Declaration:
    parameters: Group = {
        "q_map": "tensor_map",  # (dim, head, row, batch); a box is tile_heads by tile_tokens
        **tma.rows_map("k"),
        **tma.rows_map("v"),
        "box_rows": "i32",  # in a box of a paged cache; 0 if its rows are gathered
        "streams_keys": "i32",  # whether a sequence of one tile reads each of its many keys once
        "key_alignment": "i32",  # a tile's first key is a multiple of this
        **TILING,
        **ORDER,
        **MASK,
        **SCALES,
        **PAGING,
        **OUTPUT,
        **SPLITS,
        **GATHERED,
    }
    if not config.converts:
        parameters["odd_head_skew"] = "i32"  # 0 or 8; see skew_of
    if config.takes_shares:
        parameters |= {**ALIGNED_SHARES, **ENTRIES, "skipped_tokens": "i32", "most_keys": "i32"}
        parameters |= WARMUP
    if config.modifiers:
        parameters |= {
            "bias_map": "tensor_map",  # (key, head, row, batch)
            "bias_bytes": "i32",
            "bias_key_mask": "i32",  # 0 if the bias is the same for all keys
            "softcap": "f32",
            **any_float("alibi_slopes", "batch", "head"),
        }
    if config.patterns:
        parameters |= PATTERNS | WORK_ORDER
    if config.dropout:
        parameters |= DROPOUT
    shared = SharedStorage(config, base=0)
    return Declaration(
        parameters=parameters,
        threads=(1 + config.consumers + config.has_converter_group) * wgmma.THREADS,
        shared_bytes=shared.size,
        min_blocks=config.min_blocks,
        waits_for_predecessor=True,
        facts={
            "q_span": shared.q.tile.span,
            "k_span": shared.k_loaded.tile.span,
            "v_span": shared.v_loaded.tile.span,
            **({"bias_span": shared.bias.tile.span} if config.modifiers else {}),
            "plain_cache": not config.fp8_cache,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    if const_expr(config.takes_shares):
        prefetch_entries(p)
    base = memory.shared_base()
    ptx.trap(where=base != _SHARED_BASE)
    shared = SharedStorage(config, Int32(_SHARED_BASE))
    warp = uniform(cute.arch.warp_idx())
    if warp == 0:
        with cute.arch.elect_one():
            for pipeline, filling_warps, releasing_warps in shared.pipelines:
                pipeline.initialize(filling_warps, releasing_warps)
    if warp == 1:
        tma.prefetch_descriptor(p.q_map)
        if p.box_rows != 0:
            tma.prefetch_descriptor(p.k_map)
            tma.prefetch_descriptor(p.v_map)
    cute.arch.mbarrier_init_fence()
    cute.arch.barrier()
    cute.arch.griddepcontrol_launch_dependents()
    if const_expr(config.takes_shares):
        if (warp >= 4) & (warp < 4 + config.consumer_warps):
            prefetch_keys(config, p, warp - 4)
    cute.arch.griddepcontrol_wait()

    producer_registers, consumer_registers = config.registers
    if warp < 4:
        cute.arch.setmaxregister_decrease(producer_registers)
        if warp == 0:
            schedule_tiles(config, p, shared)
        else:
            produce(config, p, shared, warp)
    elif (warp < 4 + config.consumer_warps) | (not config.has_converter_group):
        cute.arch.setmaxregister_increase(consumer_registers)
        Consumer(config, p, shared, warp - 4).run()
    elif const_expr(config.has_converter_group):
        cute.arch.setmaxregister_decrease(producer_registers)
        convert_blocks(config, p, shared, warp & 3)


def _value_product(config: Config, columns: int) -> wgmma.Product:
    """No instruction may need more registers than a thread has at launch, which may be 128."""
    is_tight = config.min_blocks > 1 or config.has_converter_group
    parts = columns // math.gcd(columns, 128) if is_tight and columns > 128 else 1
    weight = ELEMENT_TYPES[config.product_dtype]
    return wgmma.Product(weight, columns, a_in_registers=True, transposed=True, parts=parts)


class Consumer(Traced):
    """`number` counts the thread block's tiles, and `iteration` the blocks of keys of them all."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared = config, p, shared
        self.group = warp >> 2
        self.rows = Rows(p, warp)
        self.softmax: Any = Fp8Softmax() if config.is_fp8 else SpeculativeSoftmax(config.fp8_cache)
        self.slopes = cute.make_rmem_tensor(2, Float32)
        self.row_factors = cute.make_rmem_tensor(2, Float32)  # undo the narrowing of Q
        element = ELEMENT_TYPES[config.product_dtype]
        self.qk = wgmma.Product(element, config.tile_keys)
        self.q = self.qk.shared_a(shared.q.address, shared.q.tile, config.query_stages)
        self.k = self.qk.shared_b(shared.k.address, shared.k.tile, config.stages)
        self.pv: Any
        if config.is_fp8:
            self.pv = PromotedProduct(element, config.value_dim)
        else:
            self.pv = _value_product(config, config.value_dim)
        # A narrower product takes the first columns of the stored ones, by the same descriptors.
        stored = config.stored(config.value_dim)
        whole = self.pv if stored == config.value_dim else _value_product(config, stored)
        self.v = whole.shared_b(shared.v.address, shared.v.tile, config.stages)
        words = config.tile_keys * ELEMENT_BYTES[config.dtype] // 8
        self.weights = cute.make_rmem_tensor(words, Int32)

    @cute.jit
    def run(self) -> None:
        config, p, shared = self.config, self.p, self.shared
        output = self.pv.result
        number, iteration = Int32(0), Int32(0)
        self.slopes.fill(0.0)
        self.row_factors.fill(1.0)
        if self.group == config.consumers - 1:
            self.pingpong_signal()
        self.pingpong_wait()
        blocks = self.start_tile(number, iteration)
        self.pingpong_signal()
        wgmma.wait(0)

        while blocks > 0:
            # The tile's last block of keys, which it takes first, has been scored.
            state = self.enter_tile(number)
            mark = state.walk.start(blocks, iteration)
            self.release_keys(state, iteration, mark)
            self.adjust_scores(state, iteration, mark)
            self.softmax.begin(by_rows(self.qk.result), state.scale)
            self.round_weights(state, mark, self.qk.result)
            output.fill(0.0)

            has_landed = Boolean(False)
            while state.walk.goes_on(mark):
                if const_expr(config.is_fp8):
                    mark, has_landed = self.take_fp8_block(state, iteration, mark, has_landed)
                else:
                    mark, has_landed = self.take_block(state, iteration, mark, has_landed)
                iteration += 1

            # The last weights go first, so that this tile is stored while the next is scored.
            shared.v.pipeline.wait_full(iteration)
            self.pingpong_wait()
            if const_expr(config.is_fp8):
                self.add_output(iteration)
            else:
                self.start_output(iteration)
                blocks = self.start_tile(number + 1, iteration + 1)
            self.pingpong_signal()
            tile = read_tile(shared, number)
            finished = (
                finish_row(p, tile, self.rows, 0, self.softmax, state.scale),
                finish_row(p, tile, self.rows, 1, self.softmax, state.scale),
            )
            if const_expr(not config.is_fp8):
                wgmma.wait(1)
            shared.v.pipeline.release(iteration)
            store_output(config, p, shared, self.rows.warp, tile, finished, output)
            if const_expr(config.is_fp8):
                blocks = self.start_tile(number + 1, iteration + 1)
            wgmma.wait(0)
            number += 1
            iteration += 1

    @cute.jit
    def take_block(
        self, state: TileState, iteration: Int32, mark: Int32, has_landed: Boolean
    ) -> tuple[Int32, Boolean]:
        """Applies the weights of `iteration`, and makes those of the next block, with its mark."""
        config, shared, softmax = self.config, self.shared, self.softmax
        scores = by_rows(self.qk.result)
        if ~has_landed:
            shared.k.pipeline.wait_full(iteration + 1)
        self.pingpong_wait()
        self.start_scores(state.number, iteration + 1)
        if ~has_landed:
            shared.v.pipeline.wait_full(iteration)
        self.start_output(iteration)
        self.pingpong_signal()
        mark = state.walk.advance(mark, iteration + 1)
        wgmma.wait(1)
        self.release_keys(state, iteration + 1, mark)

        self.modify_scores(state, iteration + 1, mark)
        softmax.rescale.fill(1.0)  # or it would hold two registers all around the loop
        has_huge = softmax.has_huge_max()
        if state.walk.needs_mask(mark) | has_huge:
            self.mask_scores(state, iteration + 1, mark)
            if has_huge:
                softmax.rescale_huge(scores, state.scale)
        weights = cute.make_rmem_tensor(config.tile_keys // 2, Float32)
        early = config.early_keys // 4
        softmax.exponentiate(scores, state.scale, by_rows(weights), slice(early))
        # Nobody reads this. Without it the assembler moves the wait above the exponentials.
        memory.store(shared.warp_scratch(self.rows.warp), softmax.sums[0], softmax.sums[1])
        wgmma.wait(0)
        shared.v.pipeline.release(iteration)
        softmax.exponentiate(scores, state.scale, by_rows(weights), slice(early, None))
        has_landed = self.has_landed(iteration + 1)
        self.round_weights(state, mark, weights)

        overflowed = softmax.overflowed()
        if overflowed | has_huge:
            if overflowed:
                softmax.rescale_overflowed(scores, state.scale)
                again = cute.make_rmem_tensor(config.tile_keys // 2, Float32)
                softmax.exponentiate(scores, state.scale, by_rows(again), slice(None))
                self.round_weights_again(again)
            scale_rows(by_rows(self.pv.result), softmax.rescale)
        softmax.accept()
        return mark, has_landed

    @cute.jit
    def take_fp8_block(
        self, state: TileState, iteration: Int32, mark: Int32, has_landed: Boolean
    ) -> tuple[Int32, Boolean]:
        """Does `take_block`'s work with no overlap, since PV's parts take the scores' registers."""
        shared, mark = self.shared, state.walk.advance(mark, iteration + 1)
        if ~has_landed:
            shared.v.pipeline.wait_full(iteration)
            shared.k.pipeline.wait_full(iteration + 1)
        self.pingpong_wait()
        self.add_output(iteration)
        self.start_scores(state.number, iteration + 1)
        self.pingpong_signal()
        shared.v.pipeline.release(iteration)
        wgmma.wait(0)
        self.release_keys(state, iteration + 1, mark)

        self.adjust_scores(state, iteration + 1, mark)
        self.softmax.advance_with(by_rows(self.pv.result), by_rows(self.qk.result), state.scale)
        has_landed = self.has_landed(iteration + 1)
        self.round_weights(state, mark, self.qk.result)
        return mark, has_landed

    def has_landed(self, iteration: Int32) -> Boolean:
        """Whether the next turn may skip its waits, which take 50 cycles each even when met."""
        return self.shared.v.pipeline.is_full(iteration) & self.shared.k.pipeline.is_full(
            iteration + 1
        )

    def enter_tile(self, number: Int32) -> TileState:
        config, p, rows, tile = self.config, self.p, self.rows, read_tile(self.shared, number)
        walk = (
            ListWalk(p, self.shared, rows, number)
            if config.patterns
            else RunWalk(config, p, rows, tile)
        )
        scale, drops = tile.scale, []
        if config.modifiers:
            read_slopes(p, tile, rows, self.slopes)
            scale = Float32(1.0)
        if config.dropout:
            seed = join_words(tile.seed_low, tile.seed_high)
            for r in THREAD_ROWS:
                stream = stream_of(seed, tile.batch, tile.first_head + rows.head(r))
                drops.append(DropoutRow.of(tile.token + rows.token(r)).in_stream(stream))
        return TileState(number, walk, scale, drops)

    @cute.jit
    def start_tile(self, number: Int32, iteration: Int32) -> Int32:
        """Starts on a tile's first scores. Returns its blocks: 0 if there is no tile."""
        blocks = await_tile(self.shared, number)
        if blocks > 0:
            self.shared.q.pipeline.wait_full(number)
            sign = uniform(read_tile(self.shared, number).sign)
            if (sign != 1) | self.config.narrows_queries:
                self.rewrite_queries(number, sign)
            self.shared.k.pipeline.wait_full(iteration)
        self.start_scores(number, iteration)  # With no tile, the result is unused.
        return blocks

    @cute.jit
    def rewrite_queries(self, number: Int32, sign: Int32) -> None:
        if sign != 1:
            sign_queries(self.config, self.shared.q, number, self.rows, sign)
        if const_expr(self.config.narrows_queries):
            narrow_queries(self.shared.q, number, self.rows, self.row_factors)
        memory.fence_async_proxy()
        cute.arch.barrier(barrier_id=_OWN_BARRIER + self.group, number_of_threads=wgmma.THREADS)

    @cute.jit
    def adjust_scores(self, state: TileState, iteration: Int32, mark: Int32) -> None:
        self.modify_scores(state, iteration, mark)
        if state.walk.needs_mask(mark):
            self.mask_scores(state, iteration, mark)

    def modify_scores(self, state: TileState, iteration: Int32, mark: Int32) -> None:
        if self.config.narrows_queries:
            self.restore_scores()
        if self.config.modifiers:
            tile = read_tile(self.shared, state.number)
            block = (tile, iteration, state.walk.key(mark))
            modifiers = BlockModifiers(
                self.config, self.p, self.shared, self.rows, self.slopes, block
            )
            modifiers.apply(by_rows(self.qk.result), (tile.scale,))

    @cute.jit
    def restore_scores(self) -> None:
        factors = self.row_factors
        if cute.arch.vote_any_sync((factors[0] != 1.0) | (factors[1] != 1.0)):
            scale_rows(by_rows(self.qk.result), factors)

    def mask_scores(self, state: TileState, iteration: Int32, mark: Int32) -> None:
        tile = read_tile(self.shared, state.number)
        for r, columns in enumerate(state.walk.columns(tile, mark, iteration)):
            keep_columns(by_rows(self.qk.result), r, columns)

    def start_scores(self, number: Int32, iteration: Int32) -> None:
        q = self.q[None, self.group, None, self.shared.q.pipeline.slot(number)]
        k = self.k[None, 0, None, self.shared.k.pipeline.slot(iteration)]
        self.qk.start(q, k, steps=self.config.head_dim * ELEMENT_BYTES[self.config.dtype] // 32)
        wgmma.commit()

    def start_output(self, iteration: Int32) -> None:
        v = self.v[None, None, None, self.shared.v.pipeline.slot(iteration)]
        self.pv.start(self.pv.register_a(self.weights), v, accumulate=True)
        wgmma.commit()

    def add_output(self, iteration: Int32) -> None:
        v = self.v[None, None, None, self.shared.v.pipeline.slot(iteration)]
        self.pv.add(self.weights, v)

    def release_keys(self, state: TileState, iteration: Int32, mark: Int32) -> None:
        self.shared.k.pipeline.release(iteration)
        self.shared.q.pipeline.release(state.number, where=state.walk.is_last(mark))

    @cute.jit
    def round_weights(self, state: TileState, mark: Int32, weights: cute.Tensor) -> None:
        """Variants for dropout alone have no branch, so it runs among the exponentials."""
        if const_expr(self.config.dropout and self.config.patterns):
            if self.p.drop_threshold != 0:
                self.drop_weights(state, mark, weights)
        else:
            self.drop_weights(state, mark, weights)
        pack_as_operand(self.config.product_dtype, by_rows(weights), self.weights)

    def round_weights_again(self, weights: cute.Tensor) -> None:
        """Weights only fall when a maximum moves, so those that were 0 stay 0, dropped or not.

        If dropout were decided again here, the assembler would save every decision of the usual
        path for it, at two instructions each.
        """
        dtype, rows = self.config.product_dtype, by_rows(weights)
        for word in range(cute.size(self.weights) if self.config.dropout else 0):
            for i, before in enumerate(unpack_pair(dtype, self.weights[word]), word // 2 * 2):
                rows[word % 2, i] = ptx.select(before == 0.0, before, rows[word % 2, i])
        pack_as_operand(dtype, rows, self.weights)

    def drop_weights(self, state: TileState, mark: Int32, weights: cute.Tensor) -> None:
        for r, row in enumerate(state.drops):
            row.drop(self.p, state.walk.key(mark), by_rows(weights), r)

    def pingpong_wait(self) -> None:
        if self.config.takes_turns:
            own = _PINGPONG_BARRIER + self.group
            cute.arch.barrier(barrier_id=own, number_of_threads=2 * wgmma.THREADS)

    def pingpong_signal(self) -> None:
        if self.config.takes_turns:
            following = _PINGPONG_BARRIER + (self.group + 1) % self.config.consumers
            cute.arch.barrier_arrive(barrier_id=following, number_of_threads=2 * wgmma.THREADS)
