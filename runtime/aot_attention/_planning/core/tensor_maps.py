"""TMA descriptors for tiles of queries and blocks of keys."""

import math

from ..._errors import Unsupported
from ..._plan import Address, Argument, TensorMap
from .tiling import Tiling
from .view import VECTOR_BYTES, View

LEAST_BOX_ROWS = 8  # the swizzle's period; smaller pages go through cp.async
_ROW_AXIS = 2**30
_LONGEST_BOX = 256  # that TMA allows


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
        box=(span // size, tiling.tile_heads, tiling.tile_tokens, 1),
        swizzle=span,
    )


def rows_map(
    name: str, view: View, box_rows: int, span: int, spare: Address
) -> dict[str, Argument]:
    """For `load_rows` (kernels/hardware/tma.py) on a (batch, rows, heads, columns) array.

    An array with no rows has no address either, so its map points at `spare`, which has 16 bytes.
    """
    if not (view.shape[0] and view.shape[1]):
        view = View(spare, (1, 1, 1, VECTOR_BYTES // view.item_bytes), (0, 0, 0, 1), view.dtype)
    batch, rows, heads, columns = view.shape
    size = view.item_bytes
    batch_stride, row_stride, head_stride = (stride * size for stride in view.strides[:3])
    unit = math.gcd(row_stride, head_stride)
    row_step, head_step = (row_stride // unit, head_stride // unit) if unit else (0, 0)
    # A run is placed by its end, and a box may be only the start of a run.
    places = (rows + _LONGEST_BOX) * row_step + (heads - 1) * head_step + 1
    if places > 2**31:
        raise Unsupported(
            f"{view.address.buffer} has rows {row_stride} and heads {head_stride} bytes apart, and "
            f"spans over 2^31 times their common divisor. Make one a multiple of the other."
        )
    last = (batch - 1) * batch_stride + (rows - 1) * row_stride + (heads - 1) * head_stride
    tensor_map = TensorMap(
        view.address,
        size,
        dims=(columns, _ROW_AXIS, _ROW_AXIS + 1, places, batch),
        strides=(row_stride, -row_stride % (2**64 // _ROW_AXIS), unit, batch_stride),
        box=(span // size, box_rows, 1, 1, 1),
        swizzle=span,
        extent=last + columns * size,
    )
    return {f"{name}_map": tensor_map, f"{name}_row_step": row_step, f"{name}_head_step": head_step}
