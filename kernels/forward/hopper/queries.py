"""Rewrites a consumer warp's 16 rows of Q in shared memory. The caller fences before wgmma."""

import cutlass
from cutlass import Constexpr, Int32, cute, select_

from ...common.narrowing import narrow_row
from ...hardware import memory, ptx
from ...hardware.fragments import THREAD_ROWS
from ...hardware.shared_memory import Buffer
from .rows import Rows


@cute.jit
def sign_queries(config: Constexpr, q: Buffer, number: Int32, rows: Rows, sign: Int32) -> None:
    """Negates or clears them, so that the softmax sees a positive scale."""
    layout = q.tile
    sign_bits = Int32(-0x7F7F7F80 if config.is_fp8 else -0x7FFF8000)
    own = q.slot_address(number) + rows.warp * (16 * layout.span)
    for index in cutlass.range(cute.arch.lane_idx(), 4 * layout.row_bytes, 32, unroll=1):
        box, word = ptx.divide(index, 4 * layout.span)
        address = own + box * layout.box_bytes + word * 4
        memory.store(address, Int32(select_(sign < 0, memory.load(address) ^ sign_bits, 0)))
    cute.arch.sync_warp()


def narrow_queries(q: Buffer, number: Int32, rows: Rows, factors: cute.Tensor) -> None:
    """Takes them to float16, and sets the factors of the thread's two rows of scores."""
    layout = q.tile
    # A lane has 32 bytes in every 128, so that the lanes of two rows use different banks.
    steps = [start + half for start in range(0, layout.row_bytes, 128) for half in (0, 16)]
    for r in THREAD_ROWS:
        own = q.slot_address(number) + layout.offset(rows.row(r), (cute.arch.lane_idx() & 3) * 32)
        addresses = [layout.moved(own, 0, byte) for byte in steps]
        words = [word for address in addresses for word in memory.load_vector(address, Int32, 4)]
        words, factors[r] = narrow_row(words, prefers_one=True)
        for i, address in enumerate(addresses):
            memory.store(address, *words[4 * i : 4 * i + 4])
