"""Score modifiers: the one hook between a block's products and its softmax."""

from typing import NamedTuple, TypeAlias

from cutlass import Boolean, Float32, Int32, cute

from aot_build.declaration import Parameters, Traced

from ..hardware import ptx
from ..hardware.fragments import THREAD_ROWS, column_offset, row_length, scale_rows
from .arrays import load_any_float

# One factor for each of a thread's two rows, or one for both.
Scales: TypeAlias = tuple[Float32, ...]


class Place(NamedTuple):
    """What the first of a thread's scores in a row stands for, counted within its sequence."""

    batch: Int32
    head: Int32
    position: Int32  # of the query
    key: Int32


class ScoreModifiers(Traced):
    """Scales a block of products, caps it, and adds bias and ALiBi. Each is a run-time branch.

    A kernel says where its scores lie, and how it reads a bias. Element i of a row lies
    `column_offset(i)` keys after its `place`, or that many queries if the scores are transposed.
    """

    is_transposed = False

    def __init__(self, p: Parameters, is_float32: bool = False) -> None:
        self.p, self._tanh = p, ptx.precise_tanh if is_float32 else ptx.tanh

    def place(self, r: int) -> Place:
        raise NotImplementedError

    def slope(self, r: int) -> Float32:
        """A kernel with registers to spare may keep this for a whole tile."""
        return read_slope(self.p, self.place(r))

    def add_bias(self, rows: cute.Tensor, scales: Scales) -> None:
        """Leaves scores * scales + bias. By default the kernel takes no bias."""
        scale_rows(rows, (scales[0], scales[-1]))

    def keep_tanh(self, rows: cute.Tensor) -> None:
        """Receives the softcap's tanh, whose derivative the backward pass needs."""

    @cute.jit
    def apply(self, rows: cute.Tensor, scales: Scales) -> None:
        """Takes products to scores in natural units."""
        if self.p.softcap != 0.0:
            scales = self._cap(rows, scales)
        self.add_bias(rows, scales)
        if self.p.alibi_slopes != 0:
            self._add_alibi(rows)

    def _cap(self, rows: cute.Tensor, scales: Scales) -> Scales:
        factors = [scale / self.p.softcap for scale in scales]
        for i in range(row_length(rows)):
            for r, factor in zip(THREAD_ROWS, (factors[0], factors[-1]), strict=True):
                rows[r, i] = self._tanh(rows[r, i] * factor)
        self.keep_tanh(rows)
        return (self.p.softcap,) * len(scales)

    def _add_alibi(self, rows: cute.Tensor) -> None:
        direction = 1.0 if self.is_transposed else -1.0
        for r in THREAD_ROWS:
            place, slope = self.place(r), self.slope(r)
            distance = Float32(place.position - place.key)
            for i in range(row_length(rows)):
                gap = ptx.absolute(distance + direction * column_offset(i))
                rows[r, i] = ptx.fma(gap, -slope, rows[r, i])


def read_slope(p: Parameters, place: Place, wanted: Boolean | bool = True) -> Float32:
    return load_any_float(p, "alibi_slopes", wanted, batch=place.batch, head=place.head)


def scale_exactly(rows: cute.Tensor, scale: Float32) -> None:
    """Rounds each product, so that the two passes find the same score, and huge ones cancel."""
    for i in range(row_length(rows)):
        for r in THREAD_ROWS:
            rows[r, i] = ptx.unfused_product(rows[r, i], scale)
