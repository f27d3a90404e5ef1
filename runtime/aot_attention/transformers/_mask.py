"""The mask function: it describes a mask in memory linear in the length, where it can."""

from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from .._api.types import Align, Window
from ._packing import may_read, offsets_of_segments
from ._pattern import is_composed, recognise


class Mask(NamedTuple):
    """Takes the place of a model's (batch, 1, queries, keys) mask."""

    causal: bool = False
    window: Window = (None, None)
    align: Align = "bottom_right"
    used_keys: Any = None  # int32 (batch,)
    keep: Any = None  # a bias, of any kind that `attention` takes
    first_key: Any = None  # int32 (batch,): says the same as `keep`, if that is left padding
    cu_seqlens: Any = None  # over the flattened batch
    may_be_packed: bool = False  # the caller gave no mask, so position_ids decide

    @property
    def ndim(self) -> int:
        """transformers passes on a mask of four axes as it is."""
        return 4

    def changed(self, **fields: Any) -> "Mask":
        """Not `_replace`, whose result torch 2.11 cannot carry over a graph break."""
        return Mask(**{**dict(zip(Mask._fields, self, strict=True)), **fields})


def describe_mask(**arguments: Any) -> Any:
    """What transformers calls, once in a forward pass for each kind of layer."""
    if isinstance(arguments.get("attention_mask"), Mask):  # `generate` made it ahead of the pass
        return arguments["attention_mask"]
    if torch.compiler.is_dynamo_compiling() and is_composed(arguments.get("mask_function")):
        return _describe_untraced(**arguments)
    return _describe(**arguments)


def _describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> Any:
    """Query i is at position q_offset + i, and key j at kv_offset + j."""
    pattern = recognise(mask_function)
    end = q_offset - kv_offset + q_length  # the key after the last query's own
    is_known = not isinstance(end, torch.Tensor)  # a static cache keeps its length on the GPU
    is_flush = is_known and end == kv_length
    if pattern is None or not _is_placeable(pattern, is_flush, is_known and end > kv_length):
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return masking_utils.sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset,
            kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask,
            **options,
        )  # fmt: skip

    has_past = not is_known or end != q_length
    mask = Mask(pattern.causal, pattern.window)
    if pattern.segments is not None:
        return mask.changed(cu_seqlens=offsets_of_segments(pattern.segments))
    if pattern.causal and not is_flush:
        zeros = torch.zeros(batch_size, dtype=torch.int32, device=options.get("device"))
        mask = mask.changed(used_keys=(zeros + end).int())
    if attention_mask is None:
        return mask.changed(may_be_packed=not has_past and (is_flush or pattern.causal))
    keep = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    keep = torch.nn.functional.pad(keep, (0, kv_length - keep.shape[1]))  # a static cache is longer
    return _with_padding(mask, keep.expand(batch_size, -1), has_past)


_describe_untraced = torch.compiler.disable(_describe)  # it cannot trace a look inside a closure


def _is_placeable(pattern: Any, is_flush: bool, is_beyond: bool) -> bool:
    """The kernels place the last query at the last key that is used."""
    if pattern.causal:
        return not is_beyond
    return is_flush or pattern.window[0] is None


def _with_padding(mask: Mask, keep: torch.Tensor, has_past: bool) -> Mask:
    """Padding on one side becomes lengths, so that its keys cost nothing."""
    general = mask.changed(keep=keep[:, None, None, :])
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
        return mask.changed(used_keys=count[:, 0], align="top_left")
    return general.changed(first_key=(end - count)[:, 0]) if pads_left else general
