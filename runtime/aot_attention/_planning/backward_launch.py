"""The launches of a backward pass: prepare, the main kernel, and those that finish its sums."""

import math
from typing import NamedTuple

from .._catalog import Kernel
from .._errors import Unsupported
from .._plan import WORKSPACE, Address, Argument
from .arguments import mask_arguments, modifier_arguments, scale_arguments, strided
from .backward_order import choose_splits, plan_order
from .backward_total import plan_total
from .builder import PlanBuilder, View, ceil_div
from .items import DTYPE_CODES
from .problem import UNBOUNDED, Lengths, Problem
from .tensor_maps import rows_map

# kernels/backward/bands.py explains these.
_BAND_ROWS, _RECORD_WORDS, _SINK_TERM = 16, 64, 196
_GAPS = 2
_SPAN = 128
_FAMILIES = ("backward_hopper", "backward_wide", "backward_ampere")  # fastest first
_ROW_AXES = ("batch", "row", "head")


class Backward(NamedTuple):
    """A checked call. Its arrays have the axes of the forward problem's, but for the last two."""

    forward: Problem
    grad_out: View
    grad_lse: View | None
    grad_q: View
    grad_k: View
    grad_v: View
    grad_bias: View | None  # with the caller's own shape
    grad_sinks: View | None
    deterministic: bool


def plan_backward(builder: PlanBuilder, backward: Backward) -> None:
    """Every array of rows must be vectorized."""
    problem = backward.forward
    batch, _, heads, dim = problem.q.shape
    kernel = _choose_kernel(builder, problem)
    records, shared = _plan_bands(builder, problem, kernel)
    bias_sums = _plan_bias_sums(builder, backward, kernel)
    lengths = problem.lengths or Lengths()
    shared |= {
        **scale_arguments(problem.scores),
        **strided("cu_seqlens_q", lengths.cu_seqlens_q, "batch"),
        **strided("grad_out", backward.grad_out, *_ROW_AXES),
        "counter": builder.scratch((4,), "int32").address,
        "sequences": batch,
        "query_rows": problem.q.shape[1],
        "heads": max(heads, 1),
        "group": problem.group if heads else 1,
        "dim": dim,
        "value_dim": problem.v.shape[3],
        "dtype": DTYPE_CODES[problem.q.dtype],
    }
    prepare = builder.kernel("backward_prepare")
    grid = max(ceil_div(math.prod(records.shape[:2]) * 32, prepare.threads), 1)
    own = {
        **strided("out", problem.out, *_ROW_AXES),
        **strided("lse", problem.lse, "batch", "head", "row"),
        **strided("grad_lse", backward.grad_lse, "batch", "head", "row"),
        **strided("seqused_q", lengths.seqused_q, "batch"),
    }
    builder.launch(prepare, grid, shared | own)
    if math.prod(problem.k.shape[1:]) and (batch or problem.is_packed):
        _plan_tiles(builder, backward, kernel, shared | _bias_arguments(bias_sums, problem))
    own = strided("grad_q", backward.grad_q, *_ROW_AXES)
    builder.launch(builder.kernel("backward_finish"), grid, shared | own)

    if bias_sums is not None and backward.grad_bias is not None:
        plan_total(builder, bias_sums, backward.grad_bias)
    if backward.grad_sinks is not None:
        start = Address(records.address.buffer, records.address.offset + _SINK_TERM)
        terms = View(start, records.shape[1::-1], records.strides[1::-1], "float32")
        plan_total(builder, terms, backward.grad_sinks)


def _choose_kernel(builder: PlanBuilder, problem: Problem) -> Kernel:
    """The narrowest variant that holds the problem. Among equals, the first that fits the GPU."""
    device, dims = builder.device, (problem.q.shape[3], problem.v.shape[3])
    kernels = [
        kernel
        for family in _FAMILIES
        for kernel in device.catalog.family(family, device.arch)
        if kernel.config["dtype"] == problem.q.dtype
        and kernel.size("head_dim") >= dims[0]
        and kernel.size("value_dim") >= dims[1]
        and kernel.size("modifiers") >= problem.scores.modified
        and kernel.shared_bytes <= device.shared_bytes
    ]
    if not kernels:
        raise Unsupported(
            f"this build has no backward kernel for {device.name} with {problem.q.dtype} and head "
            f"dims {dims[0]} and {dims[1]}"
            f"{' with softcap, ALiBi or a bias' * problem.scores.modified}. "
            "Install the full wheel, or add the variant to the manifest and build again."
        )
    return min(
        kernels, key=lambda k: (k.size("head_dim") + k.size("value_dim"), k.size("modifiers"))
    )


def _plan_bands(
    builder: PlanBuilder, problem: Problem, kernel: Kernel
) -> tuple[View, dict[str, Argument]]:
    """The records, (heads, bands, words), and the arguments that describe them and the sums."""
    batch, queries, heads, _ = problem.q.shape
    tile_rows, columns = kernel.size("tile_rows"), kernel.size("head_dim")
    each = ceil_div(queries, tile_rows)
    blocks = queries // tile_rows + batch + _GAPS if problem.is_packed else batch * each
    shape = (heads, blocks * tile_rows // _BAND_ROWS)
    if math.prod(shape) >= UNBOUNDED:
        raise Unsupported(f"q has shape {problem.q.shape}; divide it into calls of fewer rows")
    records = builder.scratch((*shape, _RECORD_WORDS), "float32")
    return records, {
        "bands": records.address,
        "sums": builder.scratch((*shape, _BAND_ROWS * columns), "float32").address,
        "head_blocks": blocks if heads else 0,
        "sequence_blocks": 1 if problem.is_packed else max(each, 1),
        "packed": int(problem.is_packed),
        "tile_rows": tile_rows,
        "sum_columns": columns,
    }


def _plan_bias_sums(builder: PlanBuilder, backward: Backward, kernel: Kernel) -> View | None:
    """Float32 (batch, heads, queries, keys), with fewer along the axes that are added up in it.

    In a fixed order no two threads may add to one element. Only blocks of queries can then share
    one, since a thread has the same keys and the same place in each.
    """
    bias, gradient = backward.forward.scores.bias, backward.grad_bias
    if bias is None or gradient is None:
        return None
    shape = (1,) * (4 - len(gradient.shape)) + gradient.shape
    if backward.deterministic:
        batch, heads, queries, keys = bias.shape
        rows = min(queries, kernel.size("tile_rows")) if shape[2] == 1 else queries
        shape = (batch, heads, rows, keys)
    sums = builder.scratch(shape, "float32")
    builder.clear(sums.address, math.prod(shape) * sums.item_bytes)
    return sums


def _bias_arguments(sums: View | None, problem: Problem) -> dict[str, Argument]:
    is_folded = sums is not None and sums.shape[2] < problem.q.shape[1]
    return {
        **modifier_arguments(problem.scores),
        **strided("bias_sums", sums, "batch", "head", "row", "key"),
        "bias_row_mask": sums.shape[2] - 1 if sums and is_folded else -1,
    }


def _plan_tiles(
    builder: PlanBuilder, backward: Backward, kernel: Kernel, shared: dict[str, Argument]
) -> None:
    problem = backward.forward
    splits = choose_splits(builder.device, problem, kernel)
    grid, order = plan_order(builder, problem, kernel, splits, backward.deterministic)
    arguments = shared | order | mask_arguments(problem)
    arguments["deterministic"] = int(backward.deterministic)
    sources = {"q": problem.q, "grad_out": backward.grad_out, "k": problem.k, "v": problem.v}
    for name, view in sources.items():
        if f"{name}_map" not in kernel.parameters:
            arguments |= strided(name, view, *_ROW_AXES)
            continue
        rows = kernel.size("tile_keys" if name in "kv" else "tile_rows")
        view = view if view.shape[2] else view._replace(shape=(0, *view.shape[1:]))
        arguments |= rows_map(name, view, rows, _SPAN, Address(WORKSPACE))

    totals = []
    for name, target in (("grad_k", backward.grad_k), ("grad_v", backward.grad_v)):
        written = target
        if splits > 1:
            shape = (1 if problem.is_packed else target.shape[0], *target.shape[1:])
            batch, keys, kv_heads, width = shape
            written = builder.scratch((batch, keys, kv_heads * splits, width), "float32")
            strides = (width, *written.strides[:2], width * splits, 1)
            parts = written._replace(shape=(splits, *shape), strides=strides)
            totals.append((parts, target._replace(shape=shape)))
        arguments |= strided(name, written, *_ROW_AXES)
    builder.launch(kernel, grid, arguments)
    for parts, target in totals:
        plan_total(builder, parts, target)
