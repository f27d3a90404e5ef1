"""What warps 1 to 3 of the producer warpgroup do. Warp 0 is the tile scheduler.

                  warp 1        warp 2        warp 3
    unpaged       K, bias, V
    pages         K             V
    small pages   gathers K     gathers V     passes both on

With an FP8 cache, the converters pass the blocks on. Where those are warps 2 and 3, warp 1 loads or
gathers both K and V. With `patterns`, warp 3 lists the visible blocks, warp 1 loads or passes on
both, and warp 2 gathers both.

A warp issues its lanes' boxes one after another. With one warp for both K and V, a prompt at head
dim 128 took 7% longer in pages of 128 on an H200, and 17% longer in pages of 32.
"""

from functools import partial

from cutlass import Constexpr, Int32, const_expr, cute

from aot_build.declaration import Parameters

from ...hardware import memory
from .block_list import follow_list, list_blocks, release_entry
from .config import Config, SharedStorage
from .converter import convert_blocks
from .gather import gather_block, publish_gathered
from .loader import load_pages, load_unpaged
from .tile import Tile, follow_tiles


@cute.jit
def produce(config: Constexpr, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
    if const_expr(config.patterns):
        _produce_listed(config, p, shared, warp)
    elif const_expr(config.converts and not config.has_converter_group):
        if warp == 1:
            follow_tiles(config, shared, partial(_load, config, p, shared, "kv"), asks=True)
        else:
            convert_blocks(config, p, shared, warp - 2)
    elif warp == 1:
        follow_tiles(config, shared, partial(_load, config, p, shared, "k"), asks=True)
    elif p.page_table != 0:
        if warp == 2:
            follow_tiles(config, shared, partial(_load_paged, config, p, shared, "v"))
        elif const_expr(not config.converts):
            if p.box_rows == 0:
                follow_tiles(config, shared, partial(_pass_on, shared))
    memory.await_copies()


@cute.jit
def _produce_listed(config: Constexpr, p: Parameters, shared: SharedStorage, warp: Int32) -> None:
    if warp == 1:
        follow_list(shared, partial(_load_listed, config, p, shared))
    elif warp == 3:
        list_blocks(config, p, shared)
    elif p.box_rows == 0:
        follow_list(shared, partial(_gather, config, p, shared, "kv"))


@cute.jit
def _load(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    paged_names: Constexpr,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    if p.page_table == 0:
        load_unpaged(config, p, shared, iteration, tile, key)
    else:
        _load_paged(config, p, shared, paged_names, iteration, tile, key)


@cute.jit
def _load_paged(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    names: Constexpr,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    if p.box_rows != 0:
        load_pages(config, p, shared, names, iteration, tile, key)
    else:
        _gather(config, p, shared, names, iteration, tile, key)


@cute.jit
def _load_listed(
    config: Constexpr,
    p: Parameters,
    shared: SharedStorage,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    if p.page_table == 0:
        load_unpaged(config, p, shared, iteration, tile, key)
    elif p.box_rows != 0:
        load_pages(config, p, shared, "kv", iteration, tile, key)
    else:
        _pass_on(shared, iteration, tile, key)
    release_entry(config, shared, iteration)


def _gather(
    config: Config,
    p: Parameters,
    shared: SharedStorage,
    names: str,
    iteration: Int32,
    tile: Tile,
    key: Int32,
) -> None:
    for name in names:
        gather_block(config, p, shared, name, iteration, tile, key)


def _pass_on(shared: SharedStorage, iteration: Int32, tile: Tile, key: Int32) -> None:
    for name in "kv":
        publish_gathered(shared, name, iteration)
