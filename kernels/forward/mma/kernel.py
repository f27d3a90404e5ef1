"""The forward pass for float32, and for 16-bit heads of over 256, on Hopper and Ampere.

A thread block takes one tile. Its queries and output stay in registers, and only K and V pass
through shared memory. Where 16 rows are too wide for one warp, a team divides their columns: each
warp multiplies its own, the team adds up those terms through shared memory, and each warp runs the
same softmax on the sums.

Each turn of the main loop multiplies one block of keys, and loads those of later turns. The first
turns, as many as there are stages, only load. With wgmma, the loads are issued while the tensor
cores work.
"""

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Declaration, Parameters

from ...common.arrays import address_in
from ...common.dropout import DROPOUT
from ...common.mask import MASK
from ...common.parameters import MODIFIERS, OUTPUT, SCALES, TILING, strided
from ...common.patterns import PATTERNS
from ...common.split_table import SPLITS
from ...hardware import memory, wgmma
from ...hardware.fragments import THREAD_ROWS, zeros
from ...hardware.target import target_of
from ...hardware.warp import uniform
from .config import Config, SharedStorage
from .loader import FP8_CACHE, KEYS, Loader
from .output import store_row
from .products import Products, WarpgroupProducts
from .softmax import WarpRows
from .tile import find_work, read_tile, write_records
from .walk import NO_BLOCK, Walk


def declare(config: Config) -> Declaration:
    return Declaration(
        parameters={
            **strided("q", "batch", "row", "head"),
            **KEYS,
            **({} if config.is_float32 else FP8_CACHE),
            **TILING,
            **MASK,
            **PATTERNS,
            **SCALES,
            **MODIFIERS,
            **DROPOUT,
            **OUTPUT,
            **SPLITS,
            "cached_keys": "i32",  # how many keys of one KV head may be live in L2
        },
        threads=config.threads,
        shared_bytes=SharedStorage(config, base=0).size,
        min_blocks=config.min_blocks,
        waits_for_predecessor=target_of(config).has_dependent_launch,
        facts={
            "value_dim": config.head_dim,
            "modifiers": True,
            "patterns": True,
            "dropout": True,
            "fp8_cache": not config.is_float32,
        },
    )


@cute.jit
def run(config: Constexpr, p: Parameters) -> None:
    shared = SharedStorage(config, memory.shared_base())
    target_of(config).end_prologue()
    work, record = find_work(p)
    if work.exists:
        write_records(config, p, shared, work, record)
        _attend(config, p, shared)


@cute.jit
def _attend(config: Constexpr, p: Parameters, shared: SharedStorage) -> None:
    warp = uniform(Int32(cute.arch.warp_idx()))
    if const_expr(config.wgmma):
        warp = (warp & 3) * 2 + (warp >> 2)  # A team has one warp of each warpgroup.
    rows, walk = (
        WarpRows(config, p, shared, (warp >> (config.team // 2)) * 16),
        Walk(config, p, shared),
    )
    products = (Products, WarpgroupProducts)[config.wgmma](config, p, shared, warp)
    loader = Loader(config, p, shared, walk.wanted)
    _load_queries(config, p, rows, products)

    # The first keys of this turn's block, and of the last one whose K is on its way.
    key, last, turn = Int32(NO_BLOCK), Int32(NO_BLOCK), Int32(0)
    while (turn < config.stages) | (key >= 0):
        is_seen = key >= 0 if const_expr(config.wgmma) else rows.see_any(key)
        scores = zeros(config.tile_keys)
        loader.finish("k", turn, key)  # Every warp is done with the last V, and its team's terms.
        if const_expr(not config.wgmma):
            loader.start("v", turn + (config.stages - 1), last)
        if is_seen:
            products.score(scores, shared.slot("k", turn))
        if const_expr(config.wgmma):
            loader.start("v", turn + 1, last)
            wgmma.wait(0)
        products.share(scores)

        upcoming = walk.take()
        loader.finish("v", turn, key)  # Every warp is done with K, and has shared its terms.
        if const_expr(not config.wgmma):
            loader.start("k", turn, upcoming)
        if is_seen:
            products.sum_over_team(scores)
            rows.weigh(scores, key, products.output)
            products.accumulate(scores, shared.slot("v", turn))
        if const_expr(config.wgmma):
            loader.start("k", turn, upcoming)
            wgmma.wait(0)
        key, last, turn = (upcoming, last)[config.stages - 1], upcoming, turn + 1

    for r in THREAD_ROWS:
        store_row(config, p, rows, products, r)


def _load_queries(config: Config, p: Parameters, rows: WarpRows, products: Products) -> None:
    for r in THREAD_ROWS:
        tile, row = read_tile(rows.shared), rows.own(r)
        place = {"batch": tile.batch, "row": tile.query_start + row.token, "head": row.head}
        address = address_in(p, "q", config.item_bytes, **place)
        products.load_queries(r, address, row.first_key < row.key_end)
