"""Fills the stages by cp.async. Warp w gathers the 16 rows from 16 * w on.

A 16-bit block is passed on by its copies themselves, as they land. An FP8 block must be widened
first. To keep memory busy, a warp copies whenever a stage is free, and so waits for neither alone.

In a cluster, a warp gathers and widens the latents of only 8 of its rows, and sends them to its
twin in the other thread block. Both gather all the rotary parts, since the scorer overwrites those,
and nothing tells a sender when its bytes have been read.
"""

from cutlass import Boolean, Int32, const_expr, cute, range_constexpr

from aot_build.declaration import Parameters, Traced

from ...common.mask import KeyBlocks
from ...hardware import cluster, mbarrier, memory
from ...hardware.target import target_of
from ...hardware.warp import ballot, elected_lane, first_lane
from ..gather import Gather, Rows, locate, look_up
from ..work import Split, row_tile
from .config import BOX, GATHERING_ARRIVALS, TILE_KEYS, TILE_ROWS, WARPS, Config, SharedStorage

_WARP_ROWS = TILE_KEYS // WARPS


class Gatherer(Traced):
    def __init__(self, config: Config, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
        self.p, self.shared, self.warp, self.pipeline = p, shared, warp, shared.loaded[1]
        self.config, self.rank = config, cute.arch.block_idx()[0] & (config.cluster - 1)
        rows, share = Rows(warp * _WARP_ROWS, _WARP_ROWS), _WARP_ROWS // config.cluster
        self.latent_rows = Rows(rows.first + self.rank * share, share)
        target = target_of(config)
        self.gather = Gather(
            p, config.dtype, target, config.stage, rows, self.latent_rows, config.half_latents
        )
        self.landed = shared.landed(warp)

    @cute.jit
    def load_split(self, split: Split, iteration: Int32) -> None:
        p = self.p
        entry = look_up(p, split, self.own_key(split, Int32(0)))
        self.pipeline.wait_empty(iteration)
        self.gather.copy_queries(self.shared.stage(iteration), split, row_tile(p) * TILE_ROWS)
        # Nobody waits for the queries there, so their phase ends at once.
        mbarrier.arrive_many(self.landed.full_barrier(iteration), 32, first_lane())
        self.publish_when_landed(iteration)
        first = iteration + 1
        copied, published = Int32(0), Int32(0)
        while published < split.blocks:
            copies = copied < split.blocks
            if copies & (copied > published):
                copies = self.await_either(first + copied, first + published)
            if copies:
                self.copy_keys(split, copied, entry, first + copied)
                copied += 1
                entry = look_up(p, split, self.own_key(split, copied))
                if self.is_ready_as_it_lands():
                    self.publish_when_landed(first + published)
                    published += 1
                else:
                    mbarrier.arrive_after_copies(self.landed.full_barrier(first + copied - 1))
            else:
                self.widen(first + published)
                published += 1

    def is_ready_as_it_lands(self) -> Boolean:
        if self.config.half_latents or self.config.cluster > 1:
            return Boolean(False)
        return (self.p.latent_bytes == 2) & (self.p.rope_bytes != 1)

    @cute.jit
    def await_either(self, free: Int32, landed: Int32) -> Boolean:
        """Waits for one iteration's stage or another's copies. Returns whether it is the stage."""
        is_free, has_landed = Boolean(False), Boolean(False)
        while ~is_free & ~has_landed:
            has_landed = cute.arch.vote_all_sync(self.landed.is_full(landed))
            is_free = self.pipeline.is_empty(free)
        return is_free

    def finish(self, iteration: Int32) -> None:
        memory.await_copies()
        self.shared.outlive_partner(self.pipeline, iteration)

    def own_key(self, split: Split, block: Int32) -> Int32:
        return KeyBlocks(split.first_key, TILE_KEYS).key(block) + self.gather.own_row()

    def copy_keys(self, split: Split, block: Int32, entry: Int32, iteration: Int32) -> None:
        place = locate(self.p, split, self.own_key(split, block), entry)
        source = self.gather.find_source(place)
        self.pipeline.wait_empty(iteration)
        address = self.shared.found_keys(iteration) + 4 * self.warp
        memory.store(address, ballot(place.page >= 0), where=first_lane())
        self.gather.copy_keys(self.shared.stage(iteration), place, source)

    def publish_when_landed(self, iteration: Int32) -> None:
        barrier = self.pipeline.full_barrier(iteration)
        mbarrier.arrive_after_copies(barrier)
        mbarrier.arrive(barrier, first_lane())

    @cute.jit
    def widen(self, iteration: Int32) -> None:
        self.landed.wait_full(iteration)
        self.gather.widen(self.shared.stage(iteration))
        barrier = self.pipeline.full_barrier(iteration)
        if const_expr(self.config.cluster == 1):
            cute.arch.sync_warp()
            mbarrier.arrive_many(barrier, GATHERING_ARRIVALS, first_lane())
        else:
            self.exchange(self.shared.stage(iteration), barrier)

    @cute.jit
    def exchange(self, stage: Int32, barrier: Int32) -> None:
        """Sends this warp's latents, and makes the stage wait for as many from its twin."""
        boxes, size = self.config.stage.boxes - 1, self.latent_rows.number * BOX.span
        own = stage + self.latent_rows.first * BOX.span
        memory.fence_async_proxy()
        cute.arch.sync_warp()
        if elected_lane():
            for box in range_constexpr(boxes):
                cluster.send_bulk(own + box * BOX.size, size, barrier, self.rank ^ 1)
            mbarrier.arrive_expecting(barrier, boxes * size, Boolean(True))
            mbarrier.arrive_many(barrier, GATHERING_ARRIVALS - 1, Boolean(True))
        cute.arch.sync_warp()
