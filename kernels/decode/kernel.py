"""Attention of a few query rows against a cache, for Hopper and Ampere. Memory is the limit.

A thread block keeps one tile of query rows and works through its partition's splits
(common/split_kv.py). Producer warps stream their blocks of keys through one pipeline, without a
pause between splits. A consumer warp has 16 of the rows. Consumers with the same rows take the
blocks in turn, each with a softmax of its own, and meet only at the end of a split. Above head dim
256, a team of two warps stands for each consumer: each has half the columns.

`iteration` counts blocks over all splits. The numbers of warps divide the pipeline's stages, so a
slot always has the same producer and consumers, and nobody can wait for a barrier a whole lap
early.
"""

from cutlass import Constexpr, Float32, Int32, const_expr, cute

from aot_build.declaration import Declaration, Parameters, Traced

from ..common.mask import MASK, keep_columns
from ..common.parameters import PAGING, SCALES, Group, any_float, strided
from ..common.scales import read_scales
from ..common.scores import Place, Scales, ScoreModifiers, read_slope
from ..common.sequences import prefetch_entries
from ..common.softmax import Softmax, WeightRange
from ..common.split_kv import SPLIT_KV, Tokens
from ..common.warmup import WARMUP
from ..hardware import memory
from ..hardware.fragments import (
    THREAD_ROWS,
    by_rows,
    first_column,
    scale_rows,
)
from ..hardware.target import target_of
from ..hardware.warp import uniform
from .config import WARP_ROWS, Config, SharedStorage, with_room_beside
from .loader import CACHE, FILLING_ARRIVALS, MAPS, Block, load_block, prefetch_cache
from .output import Output
from .products import Products
from .work import MOST_TILES, WORK, Keys, Row, Tile, current_request, tokens_of

# float16 ends at 2^16. Using its top keeps the many small weights of a long request.
_WEIGHTS = WeightRange(boost=7.0, headroom=8.0)
_LINE_BYTES = 128
_TEAM_BARRIER = 2  # named, plus the team's index


def declare(config: Config) -> Declaration:
    parameters: Group = {
        **(MAPS if target_of(config).has_tma else {}),
        **WORK,
        **SPLIT_KV,
        **MASK,
        **PAGING,
        **WARMUP,
        **CACHE,
        **SCALES,
        "softcap": "f32",  # 0 for none
        **any_float("alibi_slopes", "batch", "head"),
        **strided("out", "batch", "row", "head"),
        **strided("lse", "batch", "head", "row"),
    }
    return Declaration(
        parameters=parameters,
        threads=32 * (config.consumer_warps + config.producers),
        shared_bytes=with_room_beside(SharedStorage(config, base=0).size),
        min_blocks=config.min_blocks,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={
            "modifiers": True,
            "fp8_cache": config.fp8_cache,
            "plain_cache": not config.fp8_cache,
            "value_dim": config.head_dim,
            "span": config.tile.span,
            "warp_rows": WARP_ROWS,
            "consumer_threads": 32 * config.consumer_warps,
            "most_tiles": MOST_TILES,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    prefetch_entries(p)
    base = memory.shared_base()
    shared = SharedStorage(config, uniform(base))
    warp = uniform(Int32(cute.arch.warp_idx()))
    if warp == 0:
        if cute.arch.lane_idx() == 0:
            shared.pipeline.initialize(FILLING_ARRIVALS, Int32(config.team) << p.row_bits)
            if const_expr(target_of(config).has_tma):
                cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()
    if warp < config.consumer_warps:
        prefetch_cache(config, p)
        Consumer(config, p, shared, Tile(config, p), warp).run()
    else:
        _produce(config, p, shared, Tile(config, p), warp - config.consumer_warps)


@cute.jit
def _produce(
    config: Constexpr, p: Parameters, shared: SharedStorage, tile: Tile, warp: Int32
) -> None:
    query_row = tile.row(warp * 32 + cute.arch.lane_idx())
    split_kv, iteration = tile.divide_keys(keeps_records=False), Int32(0)
    split = split_kv.first_split()
    cute.arch.barrier()  # Meanwhile a consumer has initialised the pipeline.
    while split.blocks > 0:
        tokens, keys = current_request(p, split_kv)
        if iteration > 0:
            _prefetch_queries(config, p, tile, tokens_of(p, split, tokens), query_row)
        index = (warp - iteration) & (config.producers - 1)
        while index < split.blocks:
            key = keys.blocks(config, p).key(split.first_block + index)
            block = Block(keys.batch, tile.kv_head, key, keys.slots_of_any(p))
            load_block(config, p, shared, iteration + index, block)
            index += config.producers
        iteration += split.blocks
        split = split_kv.next_split()
    # By now the combine kernel's early read finds the records. Started in mid-stream, it cost one
    # request of 128k keys 3 µs on an H200.
    target_of(config).launch_dependents()
    memory.await_copies()


def _prefetch_queries(config: Config, p: Parameters, tile: Tile, tokens: Tokens, own: Row) -> None:
    """The consumers are a pipeline's length behind, and would otherwise wait for device memory."""
    for byte in range(0, 2 * config.head_dim, _LINE_BYTES):
        address = tile.query_address(tokens, own) + byte
        memory.prefetch(address, (own.token < tokens.number) & (byte < 2 * p.head_dim))


class Consumer(Traced):
    def __init__(
        self, config: Config, p: Parameters, shared: SharedStorage, tile: Tile, warp: Int32
    ) -> None:
        self.config, self.p, self.shared, self.tile = config, p, shared, tile
        self.warp, team = warp, warp >> config.team - 1
        self.turn, self.turns = team >> p.row_bits, Int32(config.consumers) >> p.row_bits
        self.first_row = (team - (self.turn << p.row_bits)) * WARP_ROWS
        first_own = self.first_row + (cute.arch.lane_idx() >> 2)
        self.rows = [tile.row(first_own + 8 * r) for r in THREAD_ROWS]
        self.products = Products(config, (warp & config.team - 1) * config.warp_columns)
        self.softmax = Softmax(_WEIGHTS)
        self.output = Output(config, p, shared, tile)
        self.factors = cute.make_rmem_tensor(2, Float32)  # take the rows' scores to natural units
        self.slopes = cute.make_rmem_tensor(2, Float32)

    @cute.jit
    def run(self) -> None:
        config, p, products = self.config, self.p, self.products
        split_kv, iteration = self.tile.divide_keys(keeps_records=True), Int32(0)
        split = split_kv.first_split()
        cute.arch.barrier()
        while split.blocks > 0:
            tokens, keys = current_request(p, split_kv)
            tokens, skipped = tokens_of(p, split, tokens), split.tile * p.tile_tokens
            out_scale = self.begin(tokens)
            split_kv.record(split, tokens)
            blocks = keys.blocks(config, p)
            keys = keys._replace(position=keys.position + skipped, tokens=tokens.number)
            seat = (self.turn - iteration) & (self.turns - 1)
            index = seat
            while index < split.blocks:
                key = blocks.key(split.first_block + index)
                self.take_block(iteration + index, tokens.batch, keys, key)
                index += self.turns
            first_row = (seat * WARP_ROWS << p.row_bits) + self.first_row
            self.output.store(split, tokens, first_row, products, self.softmax, out_scale)
            iteration += split.blocks
            split = split_kv.next_split()

    def begin(self, tokens: Tokens) -> Float32:
        """Loads the split's queries and forgets the last split. Returns the output's scale."""
        p, products = self.p, self.products
        scale, out_scale = read_scales(p, tokens.batch, self.tile.kv_head)
        for r, row in enumerate(self.rows):
            address, exists = self.tile.query_address(tokens, row), row.token < tokens.number
            self.factors[r] = scale * products.load_queries(r, address, exists, p.head_dim)
            place = Place(tokens.batch, row.head, row.token, Int32(0))
            self.slopes[r] = read_slope(p, place, exists & (p.alibi_slopes != 0))
        products.output.fill(0.0)
        products.scores.fill(-Float32.inf)
        self.softmax.rescale.fill(1.0)
        self.softmax.begin(by_rows(products.scores), Float32(1.0))
        return out_scale * products.cache_factor

    @cute.jit
    def take_block(self, iteration: Int32, batch: Int32, keys: Keys, key: Int32) -> None:
        p, products, pipeline = self.p, self.products, self.shared.pipeline
        scores, slot = by_rows(products.scores), self.shared.slot_address(iteration)
        pipeline.wait_full(iteration)
        products.score(slot)
        scales = (self.factors[0], self.factors[1])
        if const_expr(self.config.team > 1):
            scales = self.add_partner(iteration, scales)
        _Modifiers(self, batch, keys, key).apply(scores, scales)
        if ~keys.slots_of_all(p).holds(key, self.config.block_keys):
            self.mask_scores(keys, key)
        if self.softmax.advance(scores, Float32(1.0)):
            scale_rows(by_rows(products.output), self.softmax.rescale)
        products.accumulate(slot)
        pipeline.release(iteration)

    def add_partner(self, iteration: Int32, scales: Scales) -> Scales:
        """Each warp of a team has scales of its own, so it applies them. Returns what is left.

        The buffers alternate, so one barrier a block is enough.
        """
        shared, products = self.shared, self.products
        scale_rows(by_rows(products.scores), scales)
        buffer = Int32((iteration & self.turns) != 0) * self.config.consumer_warps
        own, other = (
            shared.parts + (buffer + w) * shared.part_bytes for w in (self.warp, self.warp ^ 1)
        )
        products.add_partner(own, other, _TEAM_BARRIER + (self.warp >> 1))
        return (Float32(1.0),)

    def mask_scores(self, keys: Keys, key: Int32) -> None:
        for r, row in enumerate(self.rows):
            columns = keys.slots_of(self.p, row.token).shifted(-key)
            keep_columns(by_rows(self.products.scores), r, columns)


class _Modifiers(ScoreModifiers):
    """Modifies the block that starts at slot `key` of a request's cache."""

    def __init__(self, consumer: Consumer, batch: Int32, keys: Keys, key: Int32) -> None:
        super().__init__(consumer.p)
        self._consumer, self._batch, self._keys, self._key = consumer, batch, keys, key

    def place(self, r: int) -> Place:
        row, keys = self._consumer.rows[r], self._keys
        key = self._key - keys.start + first_column()
        return Place(self._batch, row.head, keys.position + row.token, key)

    def slope(self, r: int) -> Float32:
        return self._consumer.slopes[r]
