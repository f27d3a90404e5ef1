"""Merges the softmax states of disjoint sets of keys, as after split-KV."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import NamedTuple

from cutlass import Constexpr, Float32, Int32, cute, range_constexpr

from aot_build.declaration import Traced

from ..hardware import ptx
from ..hardware.ptx import select
from .softmax import LN_2, LOG2_E, LOWEST

EMPTY_LSE_BITS = -0x800000  # -inf, the LSE of a state with no keys


class State(NamedTuple):
    """Some columns of one row. The sum of weights and the values are relative to `maximum`."""

    maximum: Float32
    total: Float32
    values: tuple[Float32, ...]

    @staticmethod
    def empty(columns: int) -> "State":
        return State(Float32(LOWEST), Float32(0.0), (Float32(0.0),) * columns)

    @staticmethod
    def of(lse: Float32, values: Iterable[Float32] = ()) -> "State":
        """Makes a state from a result and its LSE. A sink has no values."""
        return State(lse, Float32(1.0), tuple(values))

    def normalized(self, scale: Float32 | float = 1.0) -> list[Float32]:
        """Returns the values divided by their total, or zeros if there was no key."""
        factor = select(self.total == 0.0, Float32(0.0), scale * ptx.reciprocal(self.total))
        return [value * factor for value in self.values]

    def lse(self) -> Float32:
        return ptx.fma(ptx.log2(self.total), Float32(LN_2), self.maximum)


def largest(maxima: Iterable[Float32]) -> Float32:
    """The result is finite, so that states with no keys get weights of 0 and not NaN."""
    return reduce(cute.arch.fmax, maxima, Float32(LOWEST))


def weight_of(own: Float32, maximum: Float32, scale: Float32 | float = 1.0) -> Float32:
    """What takes sums that are relative to `own` to sums that are relative to `maximum`."""
    return ptx.exp2((own - maximum) * (scale * LOG2_E))


def merge(states: list[State], maximum: Float32 | None = None) -> State:
    """Adds them up in order, relative to their largest maximum unless a larger one is given."""
    if maximum is None:
        maximum = largest(state.maximum for state in states)
    sums = [Float32(0.0)] * (1 + max(len(state.values) for state in states))
    for state in states:
        weight = weight_of(state.maximum, maximum)
        for i, value in enumerate((state.total, *state.values)):
            sums[i] = ptx.fma(weight, value, sums[i])
    return State(maximum, sums[0], tuple(sums[1:]))


def add_sink(lse: Float32, sink: Float32) -> tuple[Float32, Float32]:
    """The share of the softmax that the keys keep, and the LSE with the sink in it."""
    both = merge([State.of(lse, [Float32(1.0)]), State.of(sink)])
    return both.normalized()[0], both.lse()


class LaneShape(NamedTuple):
    """How a combine kernel's lanes share the splits of four columns."""

    depth: int  # the splits that a lane loads at once
    most_bits: int

    def count_bits(self, splits: Int32) -> Int32:
        """2^bits lanes share that many splits."""
        lanes = ptx.ceil_divide(splits, self.depth)
        return ptx.minimum(ptx.floor_log2(2 * lanes - 1), self.most_bits)


class LaneGroup(Traced):
    """2^bits lanes, `distance` apart, that each hold some states of the same columns."""

    def __init__(self, bits: Int32, most_bits: int, distance: Int32 | int) -> None:
        self._bits, self._most_bits, self._distance = bits, most_bits, distance

    def largest(self, maximum: Float32) -> Float32:
        return self._reduce(cute.arch.fmax, (maximum,))[0]

    def add(self, state: State) -> State:
        """The lanes' states must be relative to one maximum. They are added as a binary tree."""
        sums = self._reduce(ptx.unfused_sum, (state.total, *state.values))
        return State(state.maximum, sums[0], sums[1:])

    @cute.jit
    def _reduce(self, combine: Constexpr, values: tuple[Float32, ...]) -> tuple[Float32, ...]:
        for bit in range_constexpr(self._most_bits):
            if self._bits > bit:
                values = _with_partner(combine, values, self._distance << bit)
        return values


def _with_partner(
    combine: Callable[[Float32, Float32], Float32], values: tuple[Float32, ...], distance: Int32
) -> tuple[Float32, ...]:
    others = [Float32(cute.arch.shuffle_sync_bfly(value, distance)) for value in values]
    return tuple(Float32(combine(*pair)) for pair in zip(values, others, strict=True))
