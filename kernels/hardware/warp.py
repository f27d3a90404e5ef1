"""What the lanes of a warp do together."""

from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from . import ptx


def uniform(value: Any) -> Any:
    """Tells the assembler that all lanes agree on an integer, which keeps it in a uniform register.

    Other values pass through, so that it can be mapped over a record.
    """
    return Int32(cute.arch.make_warp_uniform(value)) if isinstance(value, Int32) else value


def first_lane() -> Boolean:
    return cute.arch.lane_idx() == 0


def elected_lane() -> Boolean:
    """Holds in one lane. On Hopper it is cheaper than the lane's index, which takes a register."""
    return ptx.asm("elect.sync _|$0, -1;", [Boolean])[0]


def reread_lane() -> Int32:
    """The lane's index, which the compiler may not hoist out of a loop and keep in a register."""
    return ptx.asm("mov.u32 $0, %laneid;", [Int32])[0]


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))


def count_bits(bits: Int32) -> Int32:
    return Int32(cute.arch.popc(bits))


def across_warp(operation: str, value: Int32) -> Int32:
    """The "add", "min" or "max" of all lanes' values."""
    return ptx.asm(f"redux.sync.{operation}.s32 $0, $1, -1;", [Int32], value)[0]


def any_bits(bits: Int32) -> Int32:
    """The bits that are set in any lane's word."""
    return ptx.asm("redux.sync.or.b32 $0, $1, -1;", [Int32], bits)[0]


def running_sums(values: list[Int32], limits: list[Int32] | None = None) -> list[Int32]:
    """The sums over the lanes up to and including this one. They saturate at `limits` under 2^30.

    The assembler keeps shuffles in order, so several sums overlap only if they go step by step.
    """
    lane = cute.arch.lane_idx()
    for distance in (1, 2, 4, 8, 16):
        below = [Int32(cute.arch.shuffle_sync(value, (lane - distance) & 31)) for value in values]
        values = [
            a + ptx.select(lane >= distance, b, 0) for a, b in zip(values, below, strict=True)
        ]
        if limits is not None:
            values = list(map(ptx.minimum, values, limits))
    return values


def float_sums(*values: Float32) -> tuple[Float32, ...]:
    """The sums over all lanes, with the same bits in each."""
    for distance in (1, 2, 4, 8, 16):
        values = tuple(value + cute.arch.shuffle_sync_bfly(value, distance) for value in values)
    return values


def from_neighbour(value: Int32, lane: int, lanes: int) -> Int32:
    """The value of the `lane`th of each run of `lanes` lanes. The index takes no register."""
    text = f"shfl.sync.idx.b32 $0, $1, {lane}, {(32 - lanes) << 8 | 31}, -1;"
    return ptx.asm(text, [Int32], value)[0]


def address_from_lane(address: Int64, lane: Int32) -> Int64:
    text = """{ .reg .b32 low, high; mov.b64 {low, high}, $1;
    shfl.sync.idx.b32 low, low, $2, 31, -1; shfl.sync.idx.b32 high, high, $2, 31, -1;
    mov.b64 $0, {low, high}; }"""
    return ptx.asm(text, [Int64], address, lane)[0]
