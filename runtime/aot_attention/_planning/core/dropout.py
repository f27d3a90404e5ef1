"""The probability of dropout as kernels realise it."""

LEVELS = 256  # Each weight draws one byte.


def drop_threshold(rate: float) -> int:
    """A weight is dropped if its byte is below this. Any rate drops some weights and keeps some."""
    return min(max(round(rate * LEVELS), 1), LEVELS - 1) if rate else 0
