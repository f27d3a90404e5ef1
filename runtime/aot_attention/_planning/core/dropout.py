"""What the host must know of dropout's generator. reference/_dropout.py has the whole of it."""

LEVELS = 2**24  # Each weight draws a number below this.
_SEQUENCE_STEP, _HEAD_STEP = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03


def drop_threshold(rate: float) -> int:
    """A weight is dropped if its number is below this. Any rate drops some and keeps some."""
    return min(max(round(rate * LEVELS), 1), LEVELS - 1) if rate else 0


def seed_offset(sequence: int, head: int) -> int:
    """A head of a sequence draws from the call's seed plus this, modulo 2^64.

    So a shard that starts there drops what the whole call would, if it adds this to its seed.
    """
    return (_SEQUENCE_STEP * sequence + _HEAD_STEP * head) % 2**64
