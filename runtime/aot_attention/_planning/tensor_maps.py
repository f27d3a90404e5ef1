"""TMA descriptors for tiles of queries and blocks of keys."""

from .._plan import Address, TensorMap
from .builder import View
from .problem import Problem
from .tiling import Tiling


def tile_map(view: View, tiling: Tiling, span: int) -> TensorMap:
    """For a (batch, rows, heads, columns) array whose rows line up with a tile's."""
    batch, rows, heads, columns = view.shape
    size = view.item_bytes
    batch_stride, row_stride, head_stride, _ = view.strides
    return TensorMap(
        view.address,
        size,
        dims=(columns, heads, rows, max(batch, 1)),
        strides=(head_stride * size, row_stride * size, batch_stride * size),
        box=(span // size, tiling.pack, tiling.tile_tokens, 1),
        swizzle=span,
    )


def block_map(problem: Problem, view: View, box_rows: int, span: int) -> TensorMap:
    """For K or V, with the two row axes that let a box stop at any row (kernels/common/tma.py)."""
    batch, rows, heads, columns = view.shape
    size = view.item_bytes
    batch_stride, row_stride, head_stride = (stride * size for stride in view.strides[:3])
    base = Address(view.address.buffer, view.address.offset - box_rows * row_stride)
    if not batch or not rows:  # nothing is read, but a map needs an address
        base, batch, batch_stride, row_stride, head_stride = problem.q.address, 1, 0, 0, 0
    return TensorMap(
        base,
        size,
        dims=(columns, box_rows, heads, rows + 1, batch),
        strides=(row_stride, head_stride, row_stride, batch_stride),
        box=(span // size, box_rows, 1, 1, 1),
        swizzle=span,
    )
