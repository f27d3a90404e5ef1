"""Merges four columns of a row's splits, which 2^lane_bits neighbouring lanes share.

In each round, each lane loads LANE_SPLITS splits at once, so most merges cost one trip to L2.
"""

from cutlass import Int32, cute

from aot_build.declaration import Parameters

from ..common.merge import LaneGroup, State, merge
from ..common.split_kv import LANE_SPLITS, MOST_LANE_BITS, CutRequest, load_partial


@cute.jit
def merge_splits(
    p: Parameters, cut: CutRequest, row: Int32, column: Int32, lane_bits: Int32
) -> State:
    """Whole warps call it. A lane with nothing to merge has no splits in `cut`."""
    state, split = State.empty(4), cute.arch.lane_idx() & (1 << lane_bits) - 1
    while split < cut.splits:
        state = merge([state, *_load_round(p, cut, row, column, split, lane_bits)])
        split += LANE_SPLITS << lane_bits
    cute.arch.sync_warp()
    lanes = LaneGroup(lane_bits, MOST_LANE_BITS, distance=1)
    return lanes.add(merge([state], lanes.largest(state.maximum)))


def _load_round(
    p: Parameters, cut: CutRequest, row: Int32, column: Int32, first: Int32, lane_bits: Int32
) -> list[State]:
    splits = [first + (Int32(i) << lane_bits) for i in range(LANE_SPLITS)]
    return [load_partial(p, cut.slot(split), row, column, split < cut.splits) for split in splits]
