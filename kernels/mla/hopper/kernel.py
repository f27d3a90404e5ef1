"""MLA decode on Hopper: 64 rows by 64 keys at a time, with a warpgroup for each job.

- The scorer keeps the latent queries in its registers. That halves what the scores read of shared
  memory, and leaves room there for a third block of keys. It runs the softmax, writes the weights,
  and accumulates the last 64 columns of the output.
- The accumulator holds the others. 448 are all that a thread's registers allow.
- The producer's warps fill the stages, by TMA (loader.py) or by cp.async (gatherer.py).

The scorer hands a block's weights over only as it finishes issuing the next block's scores, so the
accumulator keeps the tensor cores busy during its softmax. If the next block has not arrived, it
hands them over at once, which frees the stage for another load.
"""

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute, range_constexpr
from cutlass.cute.nvgpu import warpgroup

from aot_build.declaration import Declaration, Parameters, Traced

from ...common.mask import KeyBlocks
from ...common.narrowing import narrow_in_place
from ...common.paging import prefetch_pages
from ...common.products import lane_down
from ...common.scales import positive_scale
from ...common.softmax import SIXTEEN_BIT_WEIGHTS, Softmax
from ...hardware import mbarrier, memory, tma, wgmma
from ...hardware.formats import ELEMENT_TYPES
from ...hardware.fragments import THREAD_ROWS, by_rows, first_column, pack_as_operand, scale_rows
from ...hardware.ptx import select
from ...hardware.runtime_formats import join
from ...hardware.warp import first_lane, uniform
from ..gather import ANY_LATENTS, GATHERED
from ..rows import CACHE_SCALES, Scales, adjust_scores, end_of_plain_keys, finish_rows, skip_keys
from ..work import PARAMETERS, ROTARY, Split, SplitWalk, row_tile
from .config import BOX, TILE_KEYS, TILE_ROWS, WARPS, Config, SharedStorage
from .gatherer import Gatherer
from .loader import MAPS, WARP_ROWS, Loader
from .products import Columns, Steps

# The assembler keeps 26 registers from wgmma, whose operands take 192 and 224 of the first two.
_SCORER_REGISTERS, _ACCUMULATOR_REGISTERS, _PRODUCER_REGISTERS = 224, 256, 24
_SCORER_COLUMNS = 64
_SCORER_BARRIER = 1


def declare(config: Config) -> Declaration:
    loads = {**GATHERED, **CACHE_SCALES} if config.gathers else MAPS
    formats = ANY_LATENTS if config.gathers and not config.half_latents else {}
    return Declaration(
        parameters={
            **loads,
            **formats,
            **PARAMETERS,
            "table_rows": "i32",
        },
        threads=3 * wgmma.THREADS,
        shared_bytes=SharedStorage(config, base=0).size,
        waits_for_predecessor=True,
        facts={
            "tile_rows": TILE_ROWS,
            "tile_keys": TILE_KEYS,
            "most_run": WARP_ROWS,
            "latent_dim": config.latent_dim,
            "rotary_dim": ROTARY,
            "span": BOX.span,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared = SharedStorage(config, uniform(memory.shared_base()))
    warp = uniform(cute.arch.warp_idx())
    if warp == 0:
        with cute.arch.elect_one():
            shared.initialize()
    if const_expr(not config.gathers):
        if warp == 1:
            for tensor_map in (p.q_latent_map, p.q_rope_map, p.latent_map, p.rope_map):
                tma.prefetch_descriptor(tensor_map)
    if warp == 2:
        prefetch_pages(p, cute.arch.block_idx()[0], p.table_rows, p.capacity)
    cute.arch.mbarrier_init_fence()
    if const_expr(config.cluster > 1):
        mbarrier.synchronize_cluster()
    cute.arch.barrier()
    cute.arch.griddepcontrol_launch_dependents()

    if warp < WARPS:
        cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS)
        _produce(config, p, shared, warp)
    elif warp < 2 * WARPS:
        cute.arch.setmaxregister_increase(_SCORER_REGISTERS)
        cute.arch.griddepcontrol_wait()
        Scorer(config, p, shared, warp - WARPS).run()
    else:
        cute.arch.setmaxregister_increase(_ACCUMULATOR_REGISTERS)
        cute.arch.griddepcontrol_wait()
        Accumulator(config, p, shared, warp - 2 * WARPS).run()


@cute.jit
def _produce(config: Constexpr, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
    """Describes each split to the other warpgroups, and loads its queries and its keys."""
    loader = _loader(config, p, shared, warp)
    cute.arch.griddepcontrol_wait()
    walk = SplitWalk(p, TILE_KEYS)
    number, iteration = Int32(0), Int32(0)
    more = Boolean(True)
    while more:
        split = Split(*map(uniform, walk.take()))
        more = split.blocks > 0
        if warp == 0:
            shared.publish_split(number, split)
        if more:
            loader.load_split(split, iteration)
            number += 1
            iteration += 1 + split.blocks
    loader.finish(iteration)


def _loader(config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> Gatherer | Loader:
    return (Gatherer if config.gathers else Loader)(config, p, shared, warp)


def _row_in_tile(warp: Int32) -> Int32:
    return warp * 16 + (cute.arch.lane_idx() >> 2)


class Scorer(Traced):
    """`number` counts the thread block's splits, and `iteration` its uses of a stage."""

    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared, self.warp = config, p, shared, warp
        self.latent = Steps(ELEMENT_TYPES[config.latent_dtype], TILE_KEYS, a_in_registers=True)
        self.rotary = Steps(ELEMENT_TYPES[config.dtype], TILE_KEYS)
        self.scores = self.latent.result
        columns = config.latent_dim - _SCORER_COLUMNS, config.latent_dim
        self.output = Columns(config, *columns, weights_in_registers=True)
        self.latent_steps = config.latent_dim // 16
        self.queries = cute.make_rmem_tensor(4 * self.latent_steps, Int32)
        self.scales = Scales.of_caches(p) if config.gathers else Scales.plain(p)
        self.softmax = Softmax(SIXTEEN_BIT_WEIGHTS)

    @cute.jit
    def run(self) -> None:
        p, shared = self.p, self.shared
        number, iteration = Int32(0), Int32(0)
        scale = positive_scale(self.scales.score)
        blocks = shared.await_split(number)
        while blocks > 0:
            self.take_queries(shared.read_split(number), iteration)
            split = shared.read_split(number)
            key = uniform(split.first_key)
            plain_end = uniform(end_of_plain_keys(p, split, self.scales.score))
            iteration += 1
            self.score(iteration, follows_block=False)
            self.adjust(number, iteration, key, plain_end)
            self.softmax.begin(by_rows(self.scores), scale)
            self.softmax.rescale.fill(1.0)
            self.output.clear()
            self.apply_weights(iteration)
            while blocks > 1:
                blocks -= 1
                key = KeyBlocks(split.first_key, TILE_KEYS).after(key)
                iteration += 1
                self.score(iteration, follows_block=True)
                self.adjust(number, iteration, key, plain_end)
                self.softmax.rescale.fill(1.0)
                if self.softmax.advance(by_rows(self.scores), scale):
                    self.output.scale(self.softmax.rescale)
                self.apply_weights(iteration)
            self.finish(number, iteration)
            number += 1
            iteration += 1
            blocks = shared.await_split(number)

    def take_queries(self, split: Split, iteration: Int32) -> None:
        """Moves the queries out of their stage. Rows that do not exist become zeros."""
        config, shared, lane = self.config, self.shared, cute.arch.lane_idx()
        rows = split.tokens * self.p.heads - row_tile(self.p) * TILE_ROWS - self.warp * 16
        kept = [-Int32((lane >> 2) + 8 * r < rows) for r in THREAD_ROWS]
        for half in config.halves:
            shared.loaded[half].wait_full(iteration)
        if config.half_latents:
            self.narrow_queries(shared.stage(iteration))
        for step in range(self.latent_steps):
            words = memory.load_matrices(shared.stage(iteration) + self.operand_offset(step), 4)
            for index, word in enumerate(words):
                self.queries[4 * step + index] = word if config.gathers else word & kept[index % 2]
        own_rows = self.warp * (16 * BOX.span) + lane * 16
        for offset in range(0, 16 * BOX.span, 32 * 16):
            source = shared.stage(iteration) + config.rotary_offset + own_rows + offset
            mask = -Int32((offset // BOX.span + (lane >> 3) < rows) & (self.p.rope_bytes != 0))
            words = [word & mask for word in memory.load_vector(source, Int32, 4)]
            memory.store(shared.rotary_queries + own_rows + offset, *words)
        if not config.scorer_fences:
            # This orders the stores before wgmma's reads, and the loads before the refill.
            memory.fence_async_proxy()
        self.synchronize()
        self.hand_over(iteration)
        self.release(iteration)

    def narrow_queries(self, stage: Int32) -> None:
        places = [stage + self.operand_offset(step) for step in range(4)]
        scales = narrow_in_place(places, BOX.size, self.latent_steps // 4)
        address, ratio = self.shared.query_scales(_row_in_tile(self.warp)), self.scales.ratio
        memory.store(address, scales[0] * ratio, scales[1] * ratio, where=first_column() == 0)
        cute.arch.sync_warp()

    @cute.jit
    def score(self, iteration: Int32, follows_block: Constexpr) -> None:
        """The branch encloses all the steps, since one among them makes the assembler serialise."""
        is_owed = self.await_keys(iteration, self.config.halves[0], Boolean(follows_block))
        if const_expr(not self.config.gathers or self.config.half_latents):
            self.multiply_keys(iteration, is_owed, has_ratio=self.config.half_latents)
        elif self.scales.ratio == 1.0:
            self.multiply_keys(iteration, is_owed, has_ratio=False)
        else:
            self.multiply_keys(iteration, is_owed, has_ratio=True)

    def multiply_keys(self, iteration: Int32, is_owed: Boolean, has_ratio: bool) -> None:
        config, shared, stage = self.config, self.shared, self.shared.stage(iteration)
        queries = self.latent.register_a(self.queries)
        keys = self.latent.shared_b(stage, config.stage, 1)[None, 0, None, 0]
        warpgroup.fence()
        for step in range(self.latent_steps):
            if step == self.latent_steps // 2 and not config.gathers:
                is_owed = self.await_keys(iteration, 1, is_owed)
                warpgroup.fence()
            self.latent.step(queries[None, step], keys[None, step], self.scores, step > 0)
        # On an H100, handing over 8 steps earlier was 5 to 9% slower, and after the rotary ones 1%.
        self.hand_over(iteration - 1, is_owed)
        if has_ratio:
            wgmma.commit()
            factors = [self.scales.ratio] * 2
            if config.half_latents:
                address = shared.query_scales(_row_in_tile(self.warp))
                factors = memory.load_vector(address, Float32, 2)
            wgmma.wait(0)
            scale_rows(by_rows(self.scores), factors)
            warpgroup.fence()
        # With no rotary part, its queries are zeros, and stand in for its keys too.
        box = select(self.p.rope_bytes != 0, stage + config.rotary_offset, shared.rotary_queries)
        queries = self.rotary.shared_a(shared.rotary_queries, BOX, 1)[None, 0, None, 0]
        keys = self.rotary.shared_b(box, BOX, 1)[None, 0, None, 0]
        for step in range(ROTARY // 16):
            self.rotary.step(queries[None, step], keys[None, step], self.scores, True)
        wgmma.commit()
        wgmma.wait(0)

    def await_keys(self, iteration: Int32, half: int, is_owed: Boolean) -> Boolean:
        """Rather than wait with the last block's weights owed, it hands them over."""
        pipeline = self.shared.loaded[half]
        is_full = pipeline.is_full(iteration)
        self.hand_over(iteration - 1, ~is_full & is_owed)
        pipeline.wait_full(iteration)
        if self.config.scorer_fences:
            memory.fence_async_proxy()
        return is_full & is_owed

    @cute.jit
    def adjust(self, number: Int32, iteration: Int32, key: Int32, plain_end: Int32) -> None:
        scores = by_rows(self.scores)
        if key + TILE_KEYS > plain_end:
            split = self.shared.read_split(number)
            adjust_scores(self.p, split, self.scales.score, self.row(), key, scores)
            if const_expr(not self.config.gathers):
                self.clear_unused_keys(iteration, split.length - key)
        if const_expr(self.config.gathers):
            if self.p.is_sparse != 0:
                self.skip_bad_indices(iteration)

    @cute.jit
    def skip_bad_indices(self, iteration: Int32) -> None:
        by_warp = memory.load_vector(self.shared.found_keys(iteration), Int32, WARPS)
        found = join(by_warp, 2)
        if (found[0] & found[1]) != -1:
            skip_keys(by_rows(self.scores), found)

    @cute.jit
    def clear_unused_keys(self, iteration: Int32, used: Int32) -> None:
        """Zeroes the keys past the request's end: their weights are zero, but they may be NaN."""
        if used < TILE_KEYS:
            self.synchronize()
            boxes = self.config.latent_dim // ROTARY // WARPS
            own_boxes = self.shared.stage(iteration) + self.warp * (boxes * BOX.size)
            first = used * BOX.span + cute.arch.lane_idx() * 16
            for byte in cutlass.range(first, BOX.size, 32 * 16, unroll=1):
                for box in range_constexpr(boxes):
                    memory.store(own_boxes + box * BOX.size + byte, *[Int32(0)] * 4)
            cute.arch.sync_warp()
            memory.fence_async_proxy()

    def apply_weights(self, iteration: Int32) -> None:
        shared, rescale = self.shared, self.softmax.rescale
        words = cute.make_rmem_tensor(TILE_KEYS // 4, Int32)
        pack_as_operand(self.config.latent_dtype, by_rows(self.scores), words)
        self.synchronize()  # no warp still reads the rotary keys
        self.output.start(shared.stage(iteration), words)
        for step in range(TILE_KEYS // 16):
            address = (
                shared.stage(iteration) + self.config.rotary_offset + self.operand_offset(step)
            )
            memory.store_matrices(address, [words[4 * step + i] for i in range(4)])
        address = shared.rescales(iteration, _row_in_tile(self.warp))
        memory.store(address, rescale[0], rescale[1], where=first_column() == 0)
        cute.arch.sync_warp()
        wgmma.wait(0)
        self.release(iteration)

    def finish(self, number: Int32, iteration: Int32) -> None:
        split = self.shared.read_split(number)
        factors = finish_rows(self.p, split, self.scales, self.row(), self.softmax)
        address = self.shared.normalizers(number, _row_in_tile(self.warp))
        memory.store(address, *factors, where=first_column() == 0)
        cute.arch.sync_warp()
        self.hand_over(iteration)
        self.output.store(self.p, split, self.row(), factors)

    def hand_over(self, iteration: Int32, where: Boolean | bool = True) -> None:
        mbarrier.arrive(self.shared.weighted.full_barrier(iteration), first_lane() & where)

    def release(self, iteration: Int32) -> None:
        self.shared.loaded[1].release_in_cluster(iteration, self.config.cluster)

    def synchronize(self) -> None:
        cute.arch.barrier(barrier_id=_SCORER_BARRIER, number_of_threads=wgmma.THREADS)

    def operand_offset(self, step: int) -> Int32:
        """This lane's part in moving 16 columns of the warp's rows as four 8x8 matrices."""
        box, step = divmod(step, 4)
        first = lane_down(BOX, self.warp * 16)
        return box * BOX.size + (first ^ (step * 32))

    def row(self) -> Int32:
        return row_tile(self.p) * TILE_ROWS + _row_in_tile(self.warp)


class Accumulator(Traced):
    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.config, self.p, self.shared, self.warp = config, p, shared, warp
        middle, end = config.latent_dim // 2, config.latent_dim - _SCORER_COLUMNS
        runs = (0, middle), (middle, end)  # one in each half of a stage
        self.output = [Columns(config, *run, weights_in_registers=False) for run in runs]

    @cute.jit
    def run(self) -> None:
        shared = self.shared
        number, iteration = Int32(0), Int32(0)
        blocks = shared.await_split(number)
        while blocks > 0:
            shared.weighted.wait_full(iteration)  # the scorer has taken the queries
            for half in range_constexpr(2):
                self.release(iteration, half)
                self.output[half].clear()
            while blocks > 0:
                blocks -= 1
                iteration += 1
                shared.weighted.wait_full(iteration)
                factors = memory.load_vector(
                    shared.rescales(iteration, _row_in_tile(self.warp)), Float32, 2
                )
                if cute.arch.vote_any_sync((factors[0] < 1.0) | (factors[1] < 1.0)):
                    for columns in self.output:
                        columns.scale(factors)
                self.add_block(iteration)
            self.store(number)
            number += 1
            iteration += 1
            blocks = shared.await_split(number)

    def add_block(self, iteration: Int32) -> None:
        # Orders the scorer's stores of the weights before these products, and before the refill.
        # The assembler crashes on this fence within the scorer's product, where they are published.
        memory.fence_async_proxy()
        for columns in self.output:
            columns.start(self.shared.stage(iteration))
        for half in self.config.halves:
            wgmma.wait(1 - half)
            self.release(iteration, half)

    def release(self, iteration: Int32, half: int) -> None:
        if half in self.config.halves:
            self.shared.loaded[half].release_in_cluster(iteration, self.config.cluster)

    def store(self, number: Int32) -> None:
        row, split = _row_in_tile(self.warp), self.shared.read_split(number)
        factors = memory.load_vector(self.shared.normalizers(number, row), Float32, 2)
        for columns in self.output:
            columns.store(self.p, split, row_tile(self.p) * TILE_ROWS + row, factors)
