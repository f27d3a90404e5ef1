"""Reads q, k and v, and the arrays and options that say where their sequences lie."""

from ..._errors import InvalidArgument, Unsupported
from ..core.builder import PlanBuilder
from ..core.problem import Lengths
from ..core.view import View
from .checks import check_dtype, check_element_alignment, exact, integer, read_offsets, required
from .options import FLOATS, FP8

MAX_HEAD_DIM = 512
MLA_HEAD_DIM = 576  # A latent with its rotary part, which is taken as a key too.
MAX_SPLITS = 256
BATCHED = ("batch", "seqlen", "heads", "dim")
PACKED = ("tokens", "heads", "dim")
PAGED = ("pages", "page_size", "kv_heads", "dim")


def read_packed_lengths(builder: PlanBuilder, paged: bool) -> tuple[int, Lengths]:
    cu_seqlens_q = read_offsets(builder, "cu_seqlens_q")
    batch = cu_seqlens_q.shape[0] - 1
    cu_seqlens_k = exact(builder, "cu_seqlens_k", (batch + 1,), "int32")
    seqused_k = exact(builder, "seqused_k", (batch,), "int32")
    if cu_seqlens_k is None and (not paged or seqused_k is None):
        raise InvalidArgument("cu_seqlens_k may be None only with both page_table and seqused_k")
    return batch, Lengths(cu_seqlens_q, cu_seqlens_k, seqused_k=seqused_k)


def read_page_table(builder: PlanBuilder, batch: int) -> View | None:
    if "page_table" not in builder.call.arrays:
        return None
    table = required(builder, "page_table", ("batch", "max_pages"))
    return exact(builder, "page_table", (batch, table.shape[1]), "int32")


def read_splits(builder: PlanBuilder) -> int | None:
    splits = integer("num_splits", builder.option("num_splits"), least=1)
    if splits is not None and splits > MAX_SPLITS:
        raise Unsupported(f"num_splits is {splits}; at most {MAX_SPLITS} are supported")
    return splits


def check_operands(q: View, k: View, v: View) -> None:
    """Checks the dtypes and the last two axes, and that k and v hold the same keys."""
    q_name, k_name, v_name = (view.address.buffer for view in (q, k, v))
    if q.dtype not in (*FLOATS, FP8):
        raise Unsupported(f"{q_name} is {q.dtype}: cast it to float16, bfloat16, float32 or {FP8}")
    check_element_alignment(q_name, q)
    check_dtype(k_name, k, *dict.fromkeys((q.dtype, q.dtype if q.dtype == "float32" else FP8)))
    check_dtype(v_name, v, k.dtype)
    if k.shape[:-1] != v.shape[:-1]:
        raise InvalidArgument(
            f"{k_name} {k.shape} and {v_name} {v.shape} may differ only in their last axis"
        )
    (heads, dim), (kv_heads, key_dim) = q.shape[-2:], k.shape[-2:]
    if dim != key_dim:
        raise InvalidArgument(f"{q_name} has a head dim of {dim}, but {k_name} has {key_dim}")
    if heads % kv_heads if kv_heads else heads:
        raise InvalidArgument(
            f"{q_name}'s {heads} heads are no multiple of {k_name}'s {kv_heads}. "
            "Heads are the last axis but one: transpose a (batch, heads, seqlen, dim) array."
        )
    for name, width in ((q_name, dim), (v_name, v.shape[-1])):
        if not 1 <= width <= MAX_HEAD_DIM and (name, width) != (q_name, MLA_HEAD_DIM):
            raise Unsupported(
                f"{name} has a head dim of {width}; 1 to {MAX_HEAD_DIM} are supported"
            )
