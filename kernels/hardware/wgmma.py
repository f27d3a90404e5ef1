"""Warpgroup matrix products on swizzled tiles, and the layout of their accumulators."""

from typing import Any

from cutlass import AddressSpace, Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from aot_build.declaration import Traced

from .shared_memory import SharedTile

ROWS = 64  # of one warpgroup's product
THREADS = 128


class Product(Traced):
    """One warpgroup's 64 x `columns` product A Bᵀ. `transposed` means that B is stored as Bᵀ.

    With `parts`, that many instructions share the columns: one's operands must fit the registers
    that the kernel is launched with.
    """

    def __init__(
        self,
        element: Any,
        columns: int,
        *,
        a_in_registers: bool = False,
        transposed: bool = False,
        parts: int = 1,
    ) -> None:
        self._element, self._transposed = element, transposed
        sources = warpgroup.OperandSource
        self._mma = hopper_helpers.make_trivial_tiled_mma(
            element,
            element,
            OperandMajorMode.K,
            OperandMajorMode.MN if transposed else OperandMajorMode.K,
            Float32,
            (1, 1, 1),
            (ROWS, columns // parts),
            sources.RMEM if a_in_registers else sources.SMEM,
        )
        self.result = cute.make_rmem_tensor(self._mma.partition_shape_C((ROWS, columns)), Float32)

    def shared_a(self, address: Int32, tile: SharedTile, stages: int) -> cute.Tensor:
        """Indexed [atom, group of 64 rows, k, stage]."""
        tiles = self._tiles(address, tile, stages, transposed=False)
        return self._mma.make_fragment_A(self._mma.get_slice(0).partition_A(tiles))

    def shared_b(self, address: Int32, tile: SharedTile, stages: int) -> cute.Tensor:
        """Indexed [atom, 0, k, stage]."""
        tiles = self._tiles(address, tile, stages, self._transposed)
        return self._mma.make_fragment_B(self._mma.get_slice(0).partition_B(tiles))

    def register_a(self, words: cute.Tensor) -> cute.Tensor:
        """Four words for each step along k, indexed [atom, k]."""
        atom = (32 // self._element.width, 2, 2)
        layout = cute.make_layout((atom, cute.size(words) // 4))
        return cute.make_tensor(cute.recast_ptr(words.iterator, dtype=self._element), layout)

    def start(
        self, a: cute.Tensor, b: cute.Tensor, accumulate: Boolean | bool = False, steps: int = 0
    ) -> None:
        """Issues result = A Bᵀ, or +=, without committing it. `steps` takes only the first k.

        a and b are indexed [atom, k], or b [atom, part, k].
        """
        atom = cute.make_mma_atom(self._mma.op)
        warpgroup.fence()
        for k in range(steps or cute.size(a, mode=[1])):
            atom.set(warpgroup.Field.ACCUMULATE, accumulate if k == 0 else True)
            slices = a[None, k], b[None, k] if cute.rank(b) == 2 else b[None, None, k]
            a_step, b_step = (cute.append_ones(x, up_to_rank=2) for x in slices)
            cute.gemm(atom, self.result, a_step, b_step, self.result)

    def _tiles(self, address: Int32, tile: SharedTile, stages: int, transposed: bool) -> Any:
        kind = getattr(warpgroup.SmemLayoutAtomKind, f"{'MN' if transposed else 'K'}_SW{tile.span}")
        atom = warpgroup.make_smem_layout_atom(kind, self._element)
        columns = tile.row_bytes * 8 // self._element.width
        if transposed:
            layout = cute.tile_to_shape(atom, (columns, tile.rows, stages), (1, 0, 2))
        else:
            layout = cute.tile_to_shape(atom, (tile.rows, columns, stages), (0, 1, 2))
        pointer = cute.make_ptr(self._element, address, AddressSpace.smem, assumed_align=1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, self._element), layout.outer)


commit = warpgroup.commit_group
wait = warpgroup.wait_group
