"""Which token and head a consumer thread's two rows stand for."""

from cutlass import Int32, cute

from aot_build.declaration import Parameters, Traced

from ...common import ptx


class Rows(Traced):
    def __init__(self, p: Parameters, warp: Int32) -> None:
        self.warp = warp  # among the consumer warps; it owns 16 rows of the tile
        self._pack = p.pack
        self.tokens = [ptx.divide(self.row(r), p.pack)[0] for r in (0, 1)]
        self.first_token, self.last_token = (
            Int32(cute.arch.shuffle_sync(token, lane))
            for token, lane in zip(self.tokens, (0, 31), strict=True)
        )

    def row(self, r: int) -> Int32:
        return self.warp * 16 + (cute.arch.lane_idx() >> 2) + 8 * r

    def head(self, r: int) -> Int32:
        """Counted from the tile's first."""
        return self.row(r) - self.tokens[r] * self._pack
