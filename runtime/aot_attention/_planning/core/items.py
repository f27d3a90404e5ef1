"""Launches of the memory-bound kernels, which give a thread one item of a four-axis space."""

import math
from collections.abc import Mapping, Sequence

from ..._catalog import Kernel
from ..._errors import Unsupported
from ..._plan import Address, Argument
from .builder import PlanBuilder, ceil_div

# How kernels/support/formats.py numbers the dtypes.
DTYPE_CODES = {"float16": 0, "bfloat16": 1, "float32": 2, "float8_e4m3fn": 3}
_MAX_BLOCKS = 2**31 - 1
_DIVISOR_NAMES = [(f"extent_{axis}", f"reciprocal_{axis}", f"shift_{axis}") for axis in (1, 2, 3)]


def reciprocal_of(divisor: int) -> tuple[int, int]:
    """With its shift: n // divisor == n * reciprocal >> (62 + shift) for every n below 2^62."""
    shift = (divisor - 1).bit_length()
    return ceil_div(1 << 62 + shift, divisor), shift


def launch_items(
    builder: PlanBuilder,
    kernel: Kernel,
    extents: Sequence[int],
    arguments: Mapping[str, Argument],
    threads_per_item: int = 1,
    feeds: Address | None = None,
) -> None:
    """Covers four extents, of which the last runs fastest. An empty space adds no step."""
    items = math.prod(extents)
    if not items:
        return
    blocks = ceil_div(items * threads_per_item, kernel.threads)
    if blocks > _MAX_BLOCKS:
        raise Unsupported(f"{kernel.family} would need {blocks} blocks: split the call")
    space: dict[str, Argument] = {"items": items}
    for names, extent in zip(_DIVISOR_NAMES, extents[1:], strict=True):
        space.update(zip(names, (extent, *reciprocal_of(extent)), strict=True))
    builder.launch(kernel, blocks, {**space, **arguments}, feeds=feeds)
