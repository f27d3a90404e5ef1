"""Takes bfloat16 queries to float16, for an FP8 cache.

FP8 widens to float16 in a quarter of the instructions that bfloat16 takes. A row is first brought
into float16's range by a power of two, which the caller takes out of its scores again.
"""

from functools import reduce

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from ..hardware import memory, ptx
from ..hardware.formats import pack_pair, unpack_pair
from ..hardware.fragments import THREAD_ROWS, across_row
from ..hardware.ptx import as_float, as_word, select

_BIAS = 127
_TOP_EXPONENT = 14  # of a rescaled row's largest element
# From here up, a row that is left as it is loses only what lies 2^19 below its largest element.
_LEAST_PLAIN_EXPONENT = -6


def narrow_row(words: list[Int32], prefers_one: bool = False) -> tuple[list[Int32], Float32]:
    """Returns a thread's quarter of a row as float16 pairs, and what its scores must be scaled by.

    With `prefers_one`, that is 1 for a row of zeros and for one that is well within the range.
    """
    values = [value for word in words for value in unpack_pair("bfloat16", word)]
    scale, factor = scales_for(largest_of(values), prefers_one)
    return [_narrow_pair(word, factor) for word in words], scale


@cute.jit
def narrow_in_place(
    places: list[Int32], box_bytes: Constexpr, boxes: Constexpr
) -> tuple[Float32, Float32]:
    """Does the same for a warp's 16 rows in shared memory, with few registers.

    `places` are this lane's addresses for ldmatrix in the first box. Returns two rows' scales.
    """
    first, second = Float32(0.0), Float32(0.0)
    for box in cutlass.range(boxes, unroll=1):
        first, second = _peaks_at(places, box * box_bytes, (first, second))
    (first, first_factor), (second, second_factor) = scales_for(first), scales_for(second)
    for box in cutlass.range(boxes, unroll=1):
        _narrow_at(places, box * box_bytes, (first_factor, second_factor))
    return first, second


def _peaks_at(places: list[Int32], offset: Int32, earlier: tuple[Float32, ...]) -> list[Float32]:
    words = [word for place in places for word in memory.load_matrices(place + offset, 4)]
    rows = [[x for word in words[r::2] for x in unpack_pair("bfloat16", word)] for r in THREAD_ROWS]
    return [largest_of([earlier[r], *rows[r]]) for r in THREAD_ROWS]


def _narrow_at(places: list[Int32], offset: Int32, factors: tuple[Float32, ...]) -> None:
    steps = [memory.load_matrices(place + offset, 4) for place in places]
    for place, words in zip(places, steps, strict=True):
        narrowed = [_narrow_pair(word, factors[i % 2]) for i, word in enumerate(words)]
        memory.store_matrices(place + offset, narrowed)


def largest_of(values: list[Float32]) -> Float32:
    """The largest magnitude."""
    return reduce(cute.arch.fmax, [ptx.absolute(value) for value in values])


def scales_for(own: Float32, prefers_one: bool = False) -> tuple[Float32, Float32]:
    """From a thread's largest magnitude, the row's scale, and the factor that it undoes."""
    largest = as_word(across_row(own, cute.arch.fmax))
    inverse = ptx.clamp((largest >> 23) - _TOP_EXPONENT, 1, 240)  # a biased exponent
    if prefers_one:
        is_plain = (inverse <= _BIAS) & (inverse >= _BIAS + _LEAST_PLAIN_EXPONENT - _TOP_EXPONENT)
        inverse = select(is_plain | (largest == 0), Int32(_BIAS), inverse)
    return as_float(inverse << 23), as_float((2 * _BIAS - inverse) << 23)


def _narrow_pair(word: Int32, factor: Float32) -> Int32:
    return pack_pair("float16", *(value * factor for value in unpack_pair("bfloat16", word)))
