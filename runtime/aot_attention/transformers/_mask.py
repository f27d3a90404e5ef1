"""Describes a model's mask in the kernels' terms, in memory linear in the length where it can."""

from typing import Any, NamedTuple

import torch

from .._api.types import Align, Window
from ._packing import may_read, offsets_of_segments
from ._pattern import Pattern, evaluate, find_ranges, recognise


class Mask(NamedTuple):
    """Says the same as a model's (batch, 1, queries, keys) mask."""

    causal: bool = False
    window: Window = (None, None)
    align: Align = "bottom_right"
    chunk: int | None = None
    ranges: Any = None  # int32 (batch, queries, 2)
    used_keys: Any = None  # int32 (batch,)
    keep: Any = None  # a bias, of any kind that `attention` takes
    first_key: Any = None  # int32 (batch,): with `used_keys`, says the same as `keep` and `ranges`
    is_token: Any = None  # boolean (batch, keys), if there may be padding
    cu_seqlens: Any = None  # over the flattened batch
    may_be_packed: bool = False  # the caller gave no mask, so position_ids decide

    def changed(self, **fields: Any) -> "Mask":
        """Not `_replace`, whose result torch 2.11 cannot carry over a graph break."""
        return Mask(**{**dict(zip(Mask._fields, self, strict=True)), **fields})


def describe(arguments: dict[str, Any]) -> Mask:
    """Query i is at position q_offset + i, and key j at kv_offset + j."""
    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    padding, kv_offset = arguments["attention_mask"], arguments["kv_offset"]
    end = arguments["q_offset"] - kv_offset + queries  # the key after the last query's own
    is_known = not isinstance(end, torch.Tensor)  # a static cache keeps its length on the GPU
    is_flush = is_known and end == keys
    keep = None
    if padding is not None:
        keep = padding[:, kv_offset : kv_offset + keys].bool()
        keep = torch.nn.functional.pad(keep, (0, keys - keep.shape[1]))  # a static cache is longer
        keep = keep.expand(batch, -1)

    pattern = recognise(arguments)
    if (
        pattern is None
        or not _is_placeable(pattern, is_flush, is_known and end > keys)
        or not _chunks_start_at_zero(pattern, padding, kv_offset)
    ):
        ranges = find_ranges(arguments)
        return Mask(keep=evaluate(arguments)) if ranges is None else _of_ranges(ranges, keep)

    has_past = not is_known or end != queries
    mask = Mask(pattern.causal, pattern.window, chunk=pattern.chunk)
    if pattern.segments is not None:
        return mask.changed(cu_seqlens=offsets_of_segments(pattern.segments))
    if pattern.causal and not is_flush:
        zeros = torch.zeros(batch, dtype=torch.int32, device=arguments["device"])
        mask = mask.changed(used_keys=(zeros + end).int())
    if keep is None:
        return mask.changed(may_be_packed=not has_past and (is_flush or pattern.causal))
    return _with_padding(mask, keep, has_past)


def _chunks_start_at_zero(pattern: Pattern, padding: Any, kv_offset: int) -> bool:
    """The kernels count chunks from the first key that they are given."""
    if pattern.chunk is None:
        return True
    if not pattern.causal or kv_offset % pattern.chunk:
        return False
    if padding is None:
        return True
    return may_read(padding) and bool((padding[:, 0] & padding[:, kv_offset]).all())


def _of_ranges(ranges: torch.Tensor, keep: Any) -> Mask:
    """Padding on one side shortens the ranges. A lone query's range is a span of the cache."""
    padded = Mask() if keep is None else _with_padding(Mask(), keep, has_past=False)
    if padded.keep is not None and padded.first_key is None:
        return padded.changed(ranges=ranges)
    if padded.first_key is not None:
        ranges = torch.maximum(ranges, padded.first_key[:, None, None])
    if padded.used_keys is not None:
        ranges = torch.minimum(ranges, padded.used_keys[:, None, None])
    mask = Mask(ranges=ranges, is_token=padded.is_token)
    if ranges.shape[1] != 1:
        return mask
    first_key, used_keys = ranges[:, 0].T.contiguous()
    return mask.changed(first_key=first_key, used_keys=used_keys)


def _is_placeable(pattern: Pattern, is_flush: bool, is_beyond: bool) -> bool:
    """The kernels place the last query at the last key that is used."""
    if pattern.causal:
        return not is_beyond
    return is_flush or pattern.window[0] is None


def _with_padding(mask: Mask, keep: torch.Tensor, has_past: bool) -> Mask:
    """Padding on one side becomes lengths, so that its keys cost nothing."""
    general = mask.changed(keep=keep[:, None, None, :], is_token=keep)
    if not may_read(keep):
        return general
    keys = torch.arange(keep.shape[1], device=keep.device)
    end = keep.shape[1] if mask.used_keys is None else mask.used_keys[:, None]
    is_used = keys < end
    keep = keep & is_used
    count = keep.sum(1, keepdim=True, dtype=torch.int32)
    shapes = (is_used.expand_as(keep), keys < count, is_used & (keys >= end - count))
    is_unpadded, pads_right, pads_left = (torch.stack(shapes) == keep).flatten(1).all(1).tolist()
    if is_unpadded:
        return mask
    if pads_right and not (has_past and (mask.causal or mask.window[0] is not None)):
        return mask.changed(used_keys=count[:, 0], align="top_left", is_token=keep)
    return general.changed(first_key=(end - count)[:, 0]) if pads_left else general
