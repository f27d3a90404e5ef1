"""The backward pass's row statistics and dq_accum, with the launches that begin and end them.

kernels/backward/workspace.py has their layout. Both hold each head's queries in groups of
`statistics_rows`, and pad each sequence to whole tiles of the main kernel. With groups of 16 and
tiles of 64, a batch of two sequences of 100 queries has 4 tiles, or 16 groups, for each head.
Only the dq_accum of packed sequences has no padding.
"""

import math
from typing import NamedTuple

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Address, Argument
from ..core.arguments import pattern_arguments, scale_arguments, strided
from ..core.builder import PlanBuilder, ceil_div
from ..core.items import DTYPE_CODES
from ..core.problem import UNBOUNDED, Lengths, Mask, Scores
from ..core.tiling import GAPS
from ..core.view import View

ROW_AXES = ("batch", "row", "head")


class QueryRows(NamedTuple):
    """The arrays that have a row for each query: all that preprocess and postprocess touch."""

    out: View  # (batch, rows, heads, value_dim)
    grad_out: View
    grad_q: View  # (batch, rows, heads, dim)
    lse: View | None  # (batch, heads, rows)
    grad_lse: View | None
    lengths: Lengths
    group: int  # consecutive heads that share a scale factor
    mask: Mask = Mask()
    most_keys: int = UNBOUNDED  # that a sequence can have


class Workspace:
    def __init__(
        self, builder: PlanBuilder, rows: QueryRows, scores: Scores, main: Kernel, tile_rows: int
    ) -> None:
        self._builder, self._rows = builder, rows
        self._preprocess = builder.kernel("backward_prepare")
        group_rows, columns = self._preprocess.size("statistics_rows"), main.size("head_dim")
        batch, queries, heads, dim = rows.grad_q.shape
        is_packed = rows.lengths.cu_seqlens_q is not None
        each = ceil_div(queries, tile_rows)
        tiles = queries // tile_rows + batch + GAPS if is_packed else batch * each
        self._shape = shape = (heads, tiles * tile_rows // group_rows)
        if math.prod(shape) >= UNBOUNDED:
            raise Unsupported("q has 2^34 rows or more, padded; divide it into several calls")
        words = self._preprocess.size("statistics_bytes") // 4
        self._statistics = builder.scratch((*shape, words), "float32")
        dq_rows = queries if is_packed else tiles * tile_rows
        bounds: Argument = 0
        if rows.mask.key_ranges is not None:
            bounds = builder.scratch(
                (tiles, self._preprocess.size("bounds_bytes")), "uint8"
            ).address
        has_one_tile = "has_one_tile" in main.parameters
        has_one_tile = has_one_tile and rows.most_keys <= main.size("tile_keys")
        needs_clearing = main.size("dq_needs_clearing") and not has_one_tile
        # The main kernel takes these too.
        self.arguments: dict[str, Argument] = {
            **scale_arguments(scores),
            **pattern_arguments(rows.mask),
            **strided("grad_q", rows.grad_q, *ROW_AXES),
            "has_one_tile": int(has_one_tile),
            "range_bounds": bounds,
            "statistics": self._statistics.address,
            "dq_accum": builder.scratch((heads, dq_rows, columns), "float32").address,
            "counter": builder.scratch((4,), "int32").address,
            "head_blocks": tiles if heads else 0,
            "sequence_blocks": 1 if is_packed else max(each, 1),
            "packed": int(is_packed),
            "dim": dim,
            "value_dim": rows.out.shape[3],
        }
        self._own_arguments: dict[str, Argument] = {
            **self.arguments,
            **strided("cu_seqlens_q", rows.lengths.cu_seqlens_q, "batch"),
            **strided("seqused_q", rows.lengths.seqused_q, "batch"),
            "tile_rows": tile_rows,
            "accum_columns": columns,
            "dq_is_vectorized": main.size("dq_is_vectorized"),
            "dq_needs_clearing": int(needs_clearing or rows.mask.has_arrays),
            "sequences": batch,
            "query_rows": queries,
            "heads": max(heads, 1),
            "group": rows.group,
            "dtype": DTYPE_CODES[rows.grad_q.dtype],
        }

    @property
    def sink_terms(self) -> View:
        """Each group of rows' share of the sinks' gradient, as (groups, heads)."""
        (buffer, offset), shape, strides, *_ = self._statistics
        start = Address(buffer, offset + self._preprocess.size("sink_term_offset"))
        return View(start, shape[1::-1], strides[1::-1], "float32")

    def preprocess(self) -> None:
        """Writes the statistics, and clears dq_accum if the main kernel needs that."""
        rows = self._rows
        arrays = {
            **strided("grad_out", rows.grad_out, *ROW_AXES),
            **strided("out", rows.out, *ROW_AXES),
            **strided("lse", rows.lse, "batch", "head", "row"),
            **strided("grad_lse", rows.grad_lse, "batch", "head", "row"),
        }
        self._launch(self._preprocess, arrays)

    def postprocess(self) -> None:
        """Scales and rounds dq_accum into grad_q."""
        self._launch(self._builder.kernel("backward_finish"), {})

    def _launch(self, kernel: Kernel, arrays: dict[str, Argument]) -> None:
        """One warp takes each group of rows."""
        grid = max(ceil_div(math.prod(self._shape) * 32, kernel.threads), 1)
        self._builder.launch(kernel, grid, self._own_arguments | arrays)
