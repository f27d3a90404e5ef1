"""The wgmma products: one that is issued step by step, and a warpgroup's columns of the output."""

from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from aot_build.declaration import Parameters, Traced

from ...hardware import wgmma
from ...hardware.formats import ELEMENT_TYPES
from ...hardware.fragments import by_rows, scale_rows
from ...hardware.shared_memory import SharedTile
from ..rows import Results, store_rows
from ..work import Split
from .config import BOX, Config


class Steps(wgmma.Product):
    def step(self, a: cute.Tensor, b: cute.Tensor, result: cute.Tensor, accumulate: bool) -> None:
        """Issues 16 columns of A and B, with neither a fence nor a commit."""
        atom = cute.make_mma_atom(self._mma.op)
        atom.set(warpgroup.Field.ACCUMULATE, accumulate)
        cute.gemm(atom, result, *(cute.append_ones(x, up_to_rank=2) for x in (a, b)), result)


class Columns(Traced):
    """The output's columns from `first` to `end`."""

    def __init__(self, config: Config, first: int, end: int, *, weights_in_registers: bool) -> None:
        self._config, self._first = config, first
        element = ELEMENT_TYPES[config.latent_dtype]
        self._product = wgmma.Product(
            element, end - first, a_in_registers=weights_in_registers, transposed=True
        )
        self._tile = SharedTile(BOX.rows, (end - first) * 2)

    def clear(self) -> None:
        self._product.result.fill(0.0)

    def scale(self, factors: Any) -> None:
        scale_rows(by_rows(self._product.result), factors)

    def start(self, stage: Int32, words: cute.Tensor | None = None) -> None:
        """Adds a block's weights times its latents. Without `words`, the stage has the weights."""
        if words is None:
            weights = self._product.shared_a(stage + self._config.rotary_offset, BOX, 1)[
                None, 0, None, 0
            ]
        else:
            weights = self._product.register_a(words)
        values = self._product.shared_b(
            stage + self._config.stage.offset(0, self._first * 2), self._tile, 1
        )
        self._product.start(weights, values[None, 0, None, 0], accumulate=True)
        wgmma.commit()

    def store(self, p: Parameters, split: Split, row: Int32, factors: list[Float32]) -> None:
        results = Results(Int32(self._first), by_rows(self._product.result), factors)
        store_rows(self._config.dtype, p, split, row, results)
