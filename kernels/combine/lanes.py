"""Merges four columns of a row's splits, which 2^lane_bits neighbouring lanes share.

In each round, each lane loads several splits at once, so most merges cost one trip to L2.
"""

from cutlass import Int32, Int64, cute

from aot_build.declaration import Parameters, Traced

from ..common.merge import LaneGroup, LaneShape, State, merge
from ..common.split_kv import CutRequest, Partial
from ..hardware import ptx


class LaneSplits(Traced):
    """Finds a lane's splits, and touches no memory until `merge`. It may have none in `cut`."""

    def __init__(
        self,
        p: Parameters,
        shape: LaneShape,
        cut: CutRequest,
        row: Int32,
        column: Int32,
        lane_bits: Int32,
    ) -> None:
        self._shape, lanes = shape, Int32(1) << lane_bits
        split = cute.arch.lane_idx() & lanes - 1
        self._lane_bits, self._count = lane_bits, (cut.splits - split + lanes - 1) >> lane_bits
        self._first = Partial.at(p, cut.slot(split), row, column).pinned()
        self._second = Partial.at(p, cut.second_slot + split + lanes - 1, row, column).pinned()
        self._zero = p.out_dim >> 31
        rows = Int64(p.partial_rows) << Int64(lane_bits)
        self._step = Partial(rows * Int64(p.out_dim * 4), rows * 4)

    @cute.jit
    def merge(self) -> State:
        """Whole warps call it."""
        state, left, first, second = State.empty(4), self._count, self._first, self._second
        while left > 0:
            loaded, first, second = self._load_round(first, second, left)
            state = merge([state, *loaded])
            left -= self._shape.depth
        cute.arch.sync_warp()
        lanes = LaneGroup(self._lane_bits, self._shape.most_bits, distance=1)
        return lanes.add(merge([state], lanes.largest(state.maximum)))

    def _load_round(
        self, first: Partial, second: Partial, left: Int32
    ) -> tuple[list[State], Partial, Partial]:
        """Also returns where the next round's first two splits lie."""
        loaded = []
        for i in range(self._shape.depth):
            loaded.append(self._tied(first.load(left > i)))
            first, second = second, Partial(*map(ptx.opaque_sum, second, self._step))
        return loaded, first, second

    def _tied(self, state: State) -> State:
        """Makes the LSE seem to depend on the values, or ptxas would load them in a later trip."""
        word = ptx.as_word(state.maximum) | ptx.as_word(state.values[0]) & self._zero
        return state._replace(maximum=ptx.as_float(word))
