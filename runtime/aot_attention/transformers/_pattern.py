"""Reads the mask functions that transformers composes: by their code, or else by their values.

`arguments` are those with which transformers asks for a mask.
"""

from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from ._packing import may_read

_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_CHUNK = masking_utils.chunked_overlay(1, None).__code__
_SLAB = 2**26  # how many of a mask's elements exist at once while its ranges are found


class Pattern(NamedTuple):
    """Which keys a query sees, padding aside."""

    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    chunk: int | None = None  # transformers counts chunks from the end of the left padding
    segments: Any = None  # (batch, seqlen): tokens see only those with the same number


def recognise(arguments: dict[str, Any]) -> Pattern | None:
    """None for a function that is more than these parts."""
    function = arguments["mask_function"]
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    if torch.compiler.is_dynamo_compiling():
        return _recognise_while_tracing(arguments)
    causal, chunk, segments, pending = False, None, None, [function]
    window: tuple[int | None, int | None] = (None, None)
    is_stock = not arguments.get("use_vmap")  # A model's own segments need not be runs.
    while pending:
        part = pending.pop()
        code = getattr(part, "__code__", None)
        if part is masking_utils.causal_mask_function:
            causal = True
        elif code is _AND:
            pending += list(_captured(part))
        elif code is _WINDOW and window[0] is None:
            window = (_captured(part) - 1, None)
        elif code is _TWO_SIDED_WINDOW and window[0] is None:
            window = (_captured(part), _captured(part))
        elif code is _CHUNK and chunk is None and is_stock:
            chunk = _captured(part)
        elif code is _PACKED and segments is None and is_stock:
            segments = _captured(part)
        elif part is not masking_utils.bidirectional_mask_function:
            return None
    return Pattern(causal, window, chunk, segments)


def _captured(function: Any) -> Any:
    return function.__closure__[0].cell_contents


def _recognise_while_tracing(arguments: dict[str, Any]) -> Pattern | None:
    """torch.compile cannot look into a closure.

    But a mask that transformers lets SDPA skip has nothing except a window or chunks of that size.
    """
    size = arguments.get("local_size")
    if size is None or size == getattr(arguments.get("config"), "attention_chunk_size", None):
        return None
    if arguments.get("allow_is_causal_skip"):
        return Pattern(causal=True, window=(size - 1, None))
    return Pattern(window=(size, size)) if arguments.get("allow_is_bidirectional_skip") else None


def evaluate(arguments: dict[str, Any], **changes: Any) -> Any:
    """The whole mask, as booleans of shape (batch, 1, queries, keys)."""
    never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(**{**arguments, **never_none, **changes})


def find_ranges(arguments: dict[str, Any]) -> torch.Tensor | None:
    """`key_ranges` for the mask without its padding, if each query sees one run of keys."""
    queries, offset = arguments["q_length"], arguments["q_offset"]
    if not may_read(torch.empty(0, device=arguments["device"])):
        if arguments.get("use_vmap") or arguments["mask_function"].__name__ != "and_mask":
            return None
        # transformers' own parts are runs, and so is what they have in common.
        ranges, is_exact = _ranges(evaluate(arguments, attention_mask=None))
        torch._assert_async(is_exact, "aot_attention: this mask is not one run of keys a query")
        return ranges
    step = max(_SLAB // max(arguments["batch_size"] * arguments["kv_length"], 1), 1)
    slabs = [
        _ranges(
            evaluate(
                arguments,
                attention_mask=None,
                q_offset=offset + first,
                q_length=min(step, queries - first),
            )
        )
        for first in range(0, max(queries, 1), step)
    ]
    if not torch.stack([is_exact for _, is_exact in slabs]).all():
        return None
    return torch.cat([ranges for ranges, _ in slabs], 1)


def _ranges(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's first run, and whether no row has another."""
    keep = mask[:, 0]
    count, start = keep.sum(-1), keep.to(torch.uint8).argmax(-1)
    keys = torch.arange(keep.shape[-1], device=keep.device)
    is_exact = ~(keep & (keys >= (start + count)[..., None])).any()
    return torch.stack([start, start + count], -1).int(), is_exact
