"""Normalises a warp's columns of its rows, and stores them and the LSE."""

from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from aot_build.declaration import Parameters

from ...common.arrays import address_in, load_any_float
from ...common.merge import add_sink
from ...common.split_kv import partial_addresses
from ...hardware import memory, ptx
from ...hardware.formats import pack_result
from ...hardware.fragments import (
    by_rows,
    column_offset,
    first_column,
    row_length,
    transpose_across_row,
)
from ...hardware.ptx import select
from .products import Products
from .softmax import WarpRows
from .tile import read_tile


@cute.jit
def store_row(
    config: Constexpr, p: Parameters, rows: WarpRows, products: Products, r: Constexpr
) -> None:
    """Stores one of the thread's two rows, in out or in the partial results."""
    tile, row = read_tile(rows.shared), rows.own(r)
    is_written = row.is_written != 0
    total, lse = rows.softmax.finish(r, Float32(1.0))
    saw_keys = ~(total == 0.0)
    lse = select(saw_keys, lse, -Float32.inf)
    factor = tile.out_scale * p.keep_scale * ptx.reciprocal(total)
    if (p.sinks != 0) & (tile.split == 0):
        share, lse = add_sink(lse, load_any_float(p, "sinks", is_written, head=row.head))
        factor *= share
    _normalize(by_rows(products.output), r, factor, saw_keys)

    place = {"batch": tile.batch, "row": tile.query_start + row.token, "head": row.head}
    address = address_in(p, "out", config.item_bytes, **place)
    lse_address = select(p.lse != 0, address_in(p, "lse", 4, **place), 0)
    if tile.splits > 1:
        slot = tile.first_slot + row.token * tile.splits + tile.split
        address, lse_address = partial_addresses(p, slot, row.head)
    is_first = (products.member == 0) & (first_column() == 0)
    memory.store(lse_address, lse, where=is_written & is_first & (lse_address != 0))
    width = select(is_written, p.out_dim, 0)
    if const_expr(config.is_float32):
        _store_floats(products, r, address, width)
    elif tile.splits > 1:
        _store_floats(products, r, address, width)
    else:
        _store_rounded(config.dtype, products, r, address, width)


def _normalize(output: cute.Tensor, r: int, factor: Float32, saw_keys: Boolean) -> None:
    """A row that saw no key is zeros, even if its weights of 0 met a NaN that another row sees."""
    for i in range(row_length(output)):
        output[r, i] = select(saw_keys, output[r, i] * factor, 0.0)


def _store_floats(products: Products, r: int, address: Int64, width: Int32) -> None:
    for box in range(products.boxes):
        values, first = by_rows(products.output_of(box)), products.column_of(box) + first_column()
        for i in range(0, row_length(values), 2):
            target = address + Int64(first * 4) + column_offset(i) * 4
            is_inside = first + column_offset(i) < width
            memory.store(target, values[r, i], values[r, i + 1], where=is_inside)


def _store_rounded(dtype: str, products: Products, r: int, address: Int64, width: Int32) -> None:
    for box in range(products.boxes):
        values = by_rows(products.output_of(box))
        for first in range(0, row_length(values), 8):
            pairs = [(values[r, i], values[r, i + 1]) for i in range(first, first + 8, 2)]
            words = transpose_across_row([pack_result(dtype, *pair) for pair in pairs])
            column = products.column_of(box) + 4 * (first + first_column())
            memory.store(address + Int64(column * 2), *words, where=column < width)
