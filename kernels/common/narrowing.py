"""Takes bfloat16 queries to float16, for an FP8 cache.

FP8 widens to float16 in a quarter of the instructions that bfloat16 takes. A row is first brought
into float16's range by a power of two, which the caller takes out of its scores again.
"""

from functools import reduce

from cutlass import Float32, Int32, cute

from ..hardware import ptx
from ..hardware.formats import pack_pair, unpack_pair
from ..hardware.fragments import across_row
from ..hardware.ptx import as_float, as_word, select

_BIAS = 127
_TOP_EXPONENT = 14  # of a rescaled row's largest element
# From here up, a row that is left as it is loses only what lies 2^19 below its largest element.
_LEAST_PLAIN_EXPONENT = -6


def narrow_row(words: list[Int32], prefers_one: bool = False) -> tuple[list[Int32], Float32]:
    """Returns a thread's quarter of a row as float16 pairs, and what its scores must be scaled by.

    With `prefers_one`, that is 1 for a row of zeros and for one that is well within the range.
    """
    pairs = [unpack_pair("bfloat16", word) for word in words]
    own = reduce(cute.arch.fmax, [ptx.absolute(value) for pair in pairs for value in pair])
    largest = as_word(across_row(own, cute.arch.fmax))
    inverse = ptx.clamp((largest >> 23) - _TOP_EXPONENT, 1, 240)  # a biased exponent
    if prefers_one:
        is_plain = (inverse <= _BIAS) & (inverse >= _BIAS + _LEAST_PLAIN_EXPONENT - _TOP_EXPONENT)
        inverse = select(is_plain | (largest == 0), Int32(_BIAS), inverse)
    factor = as_float((2 * _BIAS - inverse) << 23)
    narrowed = [pack_pair("float16", a * factor, b * factor) for a, b in pairs]
    return narrowed, as_float(inverse << 23)
