"""Two ways to spare the main loop the search for a block's maximum.

The loop is bound by each warp's own chain of instructions, of which that search was an eighth.
"""

from functools import reduce

from cutlass import Boolean, Float32, Int32, cute

from ...common import ptx
from ...common.fragments import THREAD_ROWS, row_length, scale_rows
from ...common.softmax import FP8_WEIGHTS, LOG2_E, SIXTEEN_BIT_WEIGHTS, Softmax, row_peaks

# Of a thread's weights in one row of a block. float16 holds it, and 64 weights within the
# headroom stay under it, so a block fits once the anchors have followed it.
_LARGEST_SUM = 2.0**15


class HopefulSoftmax(Softmax):
    """Weighs a block first, and learns from the sums whether the anchors had to move.

    If so, the caller weighs it again. That takes a score at least e^6 above all before it.
    """

    def __init__(self) -> None:
        super().__init__(SIXTEEN_BIT_WEIGHTS)
        self.sums = cute.make_rmem_tensor(2, Float32)  # of the block's weights so far

    def must_follow(self) -> Boolean:
        """Whether a huge anchor, or the lack of one, needs `follow` before `weigh`."""
        return self._any_huge[0] != 0

    def follow(self, rows: cute.Tensor, scale: Float32) -> None:
        """Moves the anchors to the block. The output must then be multiplied by `rescale`."""
        self._move_anchors(row_peaks(rows), scale)
        self._settle(rows, scale)

    def weigh(self, rows: cute.Tensor, scale: Float32, weights: cute.Tensor, part: slice) -> None:
        """Some elements of each row, in order. The scores stay, in case they are needed again."""
        for i in range(row_length(rows))[part]:
            for r in THREAD_ROWS:
                weights[r, i] = ptx.exp2(ptx.fma(rows[r, i], scale * LOG2_E, self._offset[r]))
                self.sums[r] = self.sums[r] + weights[r, i] if i else weights[r, i]

    def overflowed(self) -> Boolean:
        return cute.arch.vote_any_sync(cute.arch.fmax(self.sums[0], self.sums[1]) > _LARGEST_SUM)

    def accept(self) -> None:
        for r in THREAD_ROWS:
            self._total[r] = self._total[r] + self.sums[r]


class Fp8Softmax(Softmax):
    """Looks first, at half the usual cost. With e4m3's headroom, hoping was 2% to 8% slower."""

    def __init__(self) -> None:
        super().__init__(FP8_WEIGHTS)

    @cute.jit
    def advance_with(self, output: cute.Tensor, rows: cute.Tensor, scale: Float32) -> None:
        """Takes a further block, and rescales the output if need be."""
        if self._passes_limits([_peak_or_zero(rows, 0), _peak_or_zero(rows, 1)]):
            peaks = row_peaks(rows)
            if self._passes_limits(peaks):
                self._move_anchors(peaks, scale)
                scale_rows(output, self.rescale)
                self._settle(rows, scale)
        self._exponentiate(rows, scale)


def _peak_or_zero(rows: cute.Tensor, r: int) -> Float32:
    """Positive floats order as integers do, and Hopper's integer maximum takes three at once."""
    words = [ptx.compute("mov.b32", Int32, rows[r, i]) for i in range(row_length(rows))]
    return ptx.compute("mov.b32", Float32, reduce(ptx.maximum, words, Int32(0)))
