"""The probability of dropout as kernels realise it."""

LEVELS = 2**24  # Each weight draws a number below this.


def drop_threshold(rate: float) -> int:
    """A weight is dropped if its number is below this. Any rate drops some and keeps some."""
    return min(max(round(rate * LEVELS), 1), LEVELS - 1) if rate else 0
