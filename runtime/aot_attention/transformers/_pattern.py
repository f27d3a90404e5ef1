"""Recognises the mask functions that transformers composes, by their code."""

from typing import Any, NamedTuple

from transformers import masking_utils

_AND = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__


class Pattern(NamedTuple):
    """Which keys a query sees, padding aside."""

    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    segments: Any = None  # (batch, seqlen): tokens see only those with the same number


def is_composed(function: Any) -> bool:
    return getattr(function, "__name__", None) in ("and_mask", "inner_mask")


def recognise(function: Any) -> Pattern | None:
    """None for a function that the kernels' own masks cannot express."""
    causal, segments, pending = False, None, [function]
    window: tuple[int | None, int | None] = (None, None)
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
        elif code is _PACKED and segments is None:
            segments = _captured(part)
        elif part is not masking_utils.bidirectional_mask_function:
            return None
    return Pattern(causal, window, segments)


def _captured(function: Any) -> Any:
    return function.__closure__[0].cell_contents
