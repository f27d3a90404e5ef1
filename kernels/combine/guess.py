"""Reads a record of common/split_kv.py while the kernel that writes it still runs.

All that a combine kernel does after its wait adds to the call's time. So it reads its record
early, and works out its addresses by it. That is only a guess, since the workspace arrives dirty.
After the wait it loads the record again, together with the splits, and stores nothing unless the
two agree. If they do not, it starts over.
"""

from cutlass import Boolean, Int32, Int64, cute

from aot_build.declaration import Parameters, Traced

from ..common.split_kv import CutRequest, Tokens, decode_record, record_address
from ..hardware import memory, ptx
from ..hardware.ptx import select
from ..hardware.target import Target
from ..hardware.warp import ballot, from_neighbour

_WORDS = 4


class GuessedRecord(Traced):
    """Whole warps use it. A lane keeps one word of the record."""

    def __init__(self, p: Parameters, target: Target, index: Int32) -> None:
        self._p, self._target, self._index = p, target, index
        self._address = record_address(p, index) + Int64(cute.arch.lane_idx() % _WORDS * 4)
        self._guess, self._latest = (cute.make_rmem_tensor(1, Int32) for _ in range(2))
        self._guess[0] = self._latest[0] = self._load()
        self._has_waited = cute.make_rmem_tensor(1, Int32)
        self._has_waited[0] = Int32(not target.has_dependent_launch)

    def read(self) -> tuple[CutRequest, Tokens, Int32]:
        """The guess, and how many rows it merges. Whatever it is, they lie in the workspace."""
        p, index = self._p, self._index
        words = [from_neighbour(self._guess[0], word, 32) for word in range(_WORDS)]
        cut, tokens = decode_record(p, index, words)
        end = cut.second_slot + cut.splits - 1
        is_free = (cut.second_slot > 0) & (cut.second_slot <= index) & (index < end)
        fits = select(p.splits == 0, is_free & (end <= p.partitions), cut.splits <= p.splits)
        rows = ptx.clamp(tokens.number * p.heads, 0, p.partial_rows)
        return cut, tokens, select(fits & (cut.splits > 1), rows, 0)

    @cute.jit
    def wait(self) -> None:
        """It must precede the loads of any splits, and `revise`."""
        if self._has_waited[0] == 0:
            self._target.dependent_launch_wait()
            self._latest[0] = self._load()
            self._has_waited[0] = Int32(1)

    def holds(self) -> Boolean:
        """Whether nothing has yet shown the guess to be wrong."""
        return ballot(self._guess[0] != self._latest[0]) == 0

    def revise(self) -> Boolean:
        """Makes the guess right, and returns whether it was wrong."""
        was_wrong = ~self.holds()
        self._guess[0] = self._latest[0]
        return was_wrong

    def _load(self) -> Int32:
        return memory.load_bytes(self._address, 4, relaxed=True)[0]
