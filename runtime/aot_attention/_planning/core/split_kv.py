"""Plans split-KV, in which the keys of a request are shared among blocks and then combined.

The kernel (kernels/common/split_kv.py) lays all requests' blocks of keys end to end, and cuts that
line into equal partitions, one for each block of its grid. A split is what one partition has of one
request. With requests of 10, 2 and 4 blocks, no split cost and two partitions, the first has blocks
0 to 7 of request 0. The second has the last two, and the other requests whole. So request 0 has two
splits, whose partial results the combine kernel merges, and the others need no combine.
"""

from typing import NamedTuple, TypeAlias

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Argument, Device
from .arguments import strided
from .builder import PlanBuilder, ceil_div
from .items import DTYPE_CODES
from .problem import UNBOUNDED
from .view import View

_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block

Shape: TypeAlias = tuple[int, ...]  # (requests, tokens of a tile, heads, dim), with no zero


class Workload(NamedTuple):
    """Sizes count blocks of keys."""

    most_blocks: int  # of one request
    partitions: int  # the most that can run at once
    splits: int | None  # the caller's num_splits
    split_cost: int  # the time that a split takes besides its blocks
    least_share: int  # a shorter partition is not worth its combine
    least_split: int = 1  # With `splits`, a request has at most one for each so many blocks.
    combine: str = "decode_combine"  # the family that will read the splits' records
    # Packed requests have up to this many tiles each, or none. Otherwise each is one tile.
    most_tiles: int | None = None


class SplitKV(NamedTuple):
    partitions: int
    asked_splits: int | None  # the caller's num_splits
    splits: int  # as the kernels take it: 0 for free cuts
    most_splits: int  # of one request
    records: int
    arguments: dict[str, Argument]  # those that the main and the combine kernels share


def resident_blocks(device: Device, kernel: Kernel) -> int:
    """On one multiprocessor."""
    room, taken = (n + _RESERVED_SHARED_BYTES for n in (device.shared_bytes, kernel.shared_bytes))
    return max(min(room // taken, kernel.size("min_blocks")), 1)


def can_cut_freely(builder: PlanBuilder, work: Workload, shape: Shape, *more: int) -> bool:
    """Whether the line can be counted, and the workspace has room, also for `more` bytes after."""
    if _count_places(work, shape[0], 0) >= UNBOUNDED:
        return False
    return _has_room(builder, work, _cut(work, shape[0], 0), shape, *more)


def plan_split_kv(builder: PlanBuilder, work: Workload, shape: Shape) -> SplitKV:
    requests, tokens, heads, dim = shape
    blocks = max(work.most_blocks, 1)
    # Short requests stay whole, which needs no combine.
    stays_whole = work.most_tiles is None and blocks <= work.least_share
    splits = min(work.splits or 0, max(blocks // work.least_split, 1)) or int(stays_whole)
    if _count_places(work, requests, splits) >= UNBOUNDED:
        raise Unsupported(
            f"the cache has room for {requests * blocks} blocks of keys in this batch; "
            "divide it into calls of under 2^29, or pass a narrower page_table"
        )
    cut = _cut(work, requests, splits)
    if not splits and not _has_room(builder, work, cut, shape):
        # This many fit any workspace that was sized for the release, which had fewer records.
        fewer = _cut(work._replace(partitions=max(cut.partitions * 3 // 4, 1)), requests, 0)
        cut = fewer if _has_room(builder, work, fewer, shape) else cut
    arguments: dict[str, Argument] = {
        "split_records": 0,
        "partial_outs": 0,
        "partial_lses": 0,
        "partial_rows": tokens * heads,
        "out_dim": dim,
        "requests": requests,
        "partitions": cut.partitions,
        "splits": splits,
        "split_cost": work.split_cost,
        "least_share": 1 if splits else work.least_share,
        "least_split": work.least_split,
    }
    for name, words in _scratch_words(builder, work, cut, shape).items():
        arguments[name] = builder.scratch((words,), "float32").address
    return cut._replace(arguments=arguments)


def _count_places(work: Workload, requests: int, splits: int) -> int:
    tiles = requests * (work.most_tiles or 1)
    return tiles * (max(work.most_blocks, 1) + splits + max(splits, 1) * work.split_cost)


def _cut(work: Workload, requests: int, splits: int) -> SplitKV:
    """All but the arguments."""
    places, blocks = _count_places(work, requests, splits), max(work.most_blocks, 1)
    partitions = min(work.partitions, requests * splits or ceil_div(places, work.least_share))
    most_splits = splits or min(partitions, blocks, ceil_div(blocks, work.least_share) + 1)
    records = requests if splits else partitions
    return SplitKV(partitions, work.splits, splits, most_splits, records, {})


def _has_room(builder: PlanBuilder, work: Workload, cut: SplitKV, shape: Shape, *more: int) -> bool:
    if builder.workspace_limit is None:
        return True
    words = _scratch_words(builder, work, cut, shape).values()
    return builder.has_room(*(4 * count for count in words), *more)


def _scratch_words(
    builder: PlanBuilder, work: Workload, cut: SplitKV, shape: Shape
) -> dict[str, int]:
    if cut.most_splits == 1:
        return {}
    requests, tokens, heads, dim = shape
    rows = (requests * cut.splits or 2 * cut.partitions) * tokens * heads
    return {
        "split_records": cut.records * builder.kernel(work.combine).size("record_bytes") // 4,
        "partial_outs": rows * dim,
        "partial_lses": rows,
    }


def plan_combine(
    builder: PlanBuilder, split_kv: SplitKV, out: View, lse: View | None, tokens: int | None = None
) -> None:
    """Follows the main kernel's launch. Its grid suits tiles of `tokens`, and serves any."""
    if split_kv.most_splits == 1:
        return
    kernel = builder.kernel("decode_combine")
    heads, dim = out.shape[2:]
    threads = (tokens or out.shape[1]) * heads * dim // 4
    if split_kv.splits:
        lanes = ceil_div(split_kv.splits, kernel.size("depth"))
        threads <<= min((lanes - 1).bit_length(), kernel.size("most_group_bits"))
    else:
        room = builder.heuristics.combine_threads * builder.device.multiprocessors
        threads = min(threads, ceil_div(room, split_kv.records))
    record_blocks = ceil_div(threads, kernel.threads)
    arguments = _combine_arguments(split_kv, out, lse) | {"record_blocks": record_blocks}
    builder.launch(kernel, split_kv.records * record_blocks, arguments)


def plan_large_combine(
    builder: PlanBuilder, family: str, split_kv: SplitKV, out: View, lse: View | None, tokens: int
) -> None:
    """Does the same for free cuts of many rows, by a family built on kernels/combine/large.py."""
    if split_kv.most_splits == 1:
        return
    kernel = builder.kernel(family)
    blocks = ceil_div(tokens * out.shape[2] * out.shape[3], kernel.size("block_values"))
    grid = (blocks, split_kv.partitions - 1, 1)
    builder.launch(kernel, grid, _combine_arguments(split_kv, out, lse))


def _combine_arguments(split_kv: SplitKV, out: View, lse: View | None) -> dict[str, Argument]:
    return {
        **split_kv.arguments,
        **strided("out", out, "batch", "row", "head"),
        **strided("lse", lse, "batch", "head", "row"),
        "out_dtype": DTYPE_CODES[out.dtype],
        "heads": out.shape[2],
    }
