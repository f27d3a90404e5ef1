"""Compressed keys: their shapes, their mean-pooling, and attention over them."""

from ..._errors import InvalidArgument
from ..._plan import Address
from ..core.arguments import paging_arguments, strided
from ..core.builder import PlanBuilder, ceil_div
from ..core.items import DTYPE_CODES, launch_items
from ..core.problem import UNBOUNDED, Lengths, Problem
from ..core.view import VECTOR_BYTES, View
from ..forward.attention import plan_forward
from ..reading.checks import exact
from .launch import Compression, plan_compressed
from .operands import Operands, read_count


def read_geometry(builder: PlanBuilder) -> tuple[int, int]:
    """The length and the stride of compressed blocks."""
    length, stride = (read_count(builder, f"compress_{name}", 1) for name in ("length", "stride"))
    if length < stride:
        raise InvalidArgument(
            f"compress_length ({length}) must be at least compress_stride ({stride}), or some keys "
            "would belong to no compressed block"
        )
    return length, stride


def pooled_rows(keys: int, length: int, stride: int, *, is_packed: bool) -> int:
    return keys // stride if is_packed else max((keys - length) // stride + 1, 0)


def read_compression(operands: Operands, k: View, key_rows: int | None = None) -> Compression:
    """For the caller's own compressed keys `k`. `key_rows` is of the uncompressed, if known."""
    builder, rows = operands.builder, k.shape[1]
    length, stride = read_geometry(builder)
    offsets = exact(builder, "cu_seqlens_compressed", (operands.batch + 1,), "int32")
    if offsets is not None and not operands.has_packed_keys:
        raise InvalidArgument(
            "cu_seqlens_compressed needs packed keys: cu_seqlens_k, and no page_table"
        )
    if not any(operands.lengths):
        key_rows = operands.q.shape[1] if key_rows is None else key_rows
        least, most = (
            pooled_rows(key_rows, length, stride, is_packed=False),
            ceil_div(key_rows, stride),
        )
        if not least <= rows <= most:
            raise InvalidArgument(
                f"k_compressed has {rows} rows, but {key_rows} keys give {least} with "
                f"compress_length {length} and compress_stride {stride}. If the sequences have "
                "another length, pass it as seqused_k."
            )
    elif key_rows is None:  # the most whose complete blocks can fit
        tails = operands.batch if operands.has_packed_keys else 1
        key_rows = min(rows * stride + tails * (length - 1), UNBOUNDED - 1)
    elif operands.has_packed_keys and offsets is None and rows != key_rows // stride:
        raise InvalidArgument(
            f"k_compressed has {rows} rows. For {key_rows} packed keys it must have "
            f"{key_rows // stride}, laid out as nsa.mean_pool does, or come with "
            "cu_seqlens_compressed."
        )
    return Compression(length, stride, key_rows, not operands.has_packed_keys, offsets)


def plan_pooling(
    builder: PlanBuilder,
    source: View,
    target: View,
    compression: Compression,
    lengths: Lengths,
    page_table: View | None = None,
) -> None:
    """Between vectorized 4-D views. Packed ones have one batch entry, or repeat it."""
    batch, rows, heads, width = target.shape
    offsets = None if compression.is_batched else lengths.cu_seqlens_k
    arguments = {
        **strided("source", source, "batch", "row", "head"),
        **strided("target", target, "batch", "row", "head"),
        **strided("cu_seqlens", offsets, "batch"),
        **strided("seqused", lengths.seqused_k, "batch"),
        **paging_arguments(page_table, source),
        "sequences": 0 if offsets is None else offsets.shape[0] - 1,
        "source_rows": compression.key_rows,
        "length": compression.length,
        "stride": compression.stride,
        "dtype": DTYPE_CODES[source.dtype],
    }
    kernel = builder.kernel("sparse_pool")
    vectors = width // kernel.size("item_columns")
    extents = (batch if offsets is None else 1, rows, heads, vectors)
    launch_items(builder, kernel, extents, arguments)


def plan_compressed_attention(
    builder: PlanBuilder, problem: Problem, compression: Compression
) -> None:
    """Long sequences of one length go to the dense kernel, which is faster.

    From one query to the `stride`th after it, one more compressed key comes into view. So every
    `stride`th query makes an ordinary causal problem.
    """
    _, queries, heads, _ = problem.q.shape
    stride = compression.stride
    is_short = queries // stride * heads < builder.heuristics.compressed_dense_rows
    if problem.lengths is not None or is_short:
        plan_compressed(builder, problem, compression)
        return
    builder.excuse("compress_length", "compress_stride")  # They shape the views below.
    for first in range(stride):
        q, out = (_every(view, 1, first, stride) for view in (problem.q, problem.out))
        last_position = compression.key_rows - queries + first + (q.shape[1] - 1) * stride
        keys = pooled_rows(last_position + 1, compression.length, stride, is_packed=False)
        k, v = (
            view._replace(shape=(view.shape[0], keys, *view.shape[2:]))
            for view in (problem.k, problem.v)
        )
        lse = problem.lse and _every(problem.lse, 2, first, stride)
        plan_forward(builder, problem._replace(q=q, k=k, v=v, out=out, lse=lse))


def _every(view: View, axis: int, first: int, step: int) -> View:
    """view[first::step] along an axis."""
    shape, strides = list(view.shape), list(view.strides)
    skipped = first * strides[axis] * view.item_bytes
    shape[axis], strides[axis] = ceil_div(shape[axis] - first, step), strides[axis] * step
    return View(
        Address(view.address.buffer, view.address.offset + skipped),
        tuple(shape),
        tuple(strides),
        view.dtype,
        (view.misalignment + skipped) % VECTOR_BYTES,
    )
