"""Device addresses, and the checked regions of bytes behind them.

Each state space and each global allocation has a window of generic addresses to itself, so a
stray access lands in no other allocation. core/memory.h has the rest of the layout.
"""

from dataclasses import dataclass

import numpy as np

from .errors import MemoryFault
from .formats import Array

WINDOW = 1 << 40
WINDOWS = {"param": 3 * WINDOW, "const": 4 * WINDOW}
FIRST_GLOBAL_WINDOW = 16
SHARED_START = 1024  # the hardware reserves the first kilobyte
POISON = 0xFF  # NaN in every floating-point format


def window_of(address: int) -> int:
    """The nearest window, so that an underrun is blamed on the allocation that it missed."""
    return (address + WINDOW // 2) // WINDOW


@dataclass(eq=False)
class Region:
    """Bytes at a generic address."""

    name: str
    base: int
    data: Array

    def span(self, address: int, size: int) -> Array:
        offset = address - self.base
        if offset < 0 or offset + size > self.data.size:
            where = f"offset {offset} of {self.name}[{self.data.size}]"
            raise MemoryFault(f"out-of-bounds access: {size} bytes at {where}")
        return self.data[offset : offset + size]


class Memory:
    """Global memory. Kernels read and write the mapped NumPy arrays in place."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}  # by window
        self._bases: dict[tuple[int, int], int] = {}  # by host address and size
        self._next_window = FIRST_GLOBAL_WINDOW

    def map(self, data: Array, name: str) -> int:
        """Give a flat array of bytes an address that nothing has had before."""
        window, self._next_window = self._next_window, self._next_window + 1
        self.regions[window] = Region(name, window * WINDOW, data)
        return window * WINDOW

    def unmap(self, address: int) -> None:
        del self.regions[window_of(address)]

    def span(self, address: int, size: int) -> Array:
        """A checked view of consecutive bytes."""
        if region := self.regions.get(window_of(address)):
            return region.span(address, size)
        raise MemoryFault(f"out-of-bounds access: no global array is mapped near {address:#x}")

    def address(self, array: Array, name: str | None = None) -> int:
        """The device address of an array's first element. A view maps the whole of its base."""
        root, owner = array, array.base
        while owner is not None:
            root = owner if isinstance(owner, np.ndarray) else root
            owner = getattr(owner, "base", None)
        key = (root.ctypes.data, root.nbytes)
        if key not in self._bases:
            flat = root.ravel(order="K")
            if root.size and flat.ctypes.data != root.ctypes.data:
                raise ValueError("the array that owns the memory must be dense")
            name = name or f"global array {len(self.regions)}"
            self._bases[key] = self.map(flat.view(np.uint8), name)
        return int(self._bases[key] + array.ctypes.data - root.ctypes.data)
