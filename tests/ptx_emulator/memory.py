"""Device addresses, and the checked regions of bytes behind them.

Each state space and each global allocation has a window of generic addresses to itself, so a
stray access lands in no other allocation. A shared address holds its block's rank in the cluster.
"""

from dataclasses import dataclass

import numpy as np

from .errors import MemoryFault
from .formats import Array

WINDOW = 1 << 40
WINDOWS = {"generic": 0, "global": 0, "shared": WINDOW, "shared::cluster": WINDOW}
WINDOWS |= {"local": 2 * WINDOW, "param": 3 * WINDOW, "const": 4 * WINDOW}
FIRST_GLOBAL_WINDOW = 16
RANK_SHIFT = 24
SHARED_START = 1024  # the hardware reserves the first kilobyte
POISON = 0xFF  # NaN in every floating-point format


def poison(*shape: int) -> Array:
    return np.full(shape, POISON, np.uint8)


def window_of(address: int) -> int:
    """The nearest window, so that an underrun is blamed on the allocation that it missed."""
    return (address + WINDOW // 2) // WINDOW


def swizzle(addresses: Array, span: int) -> Array:
    """Permute the 16-byte chunks of shared addresses within a span of 32, 64 or 128 bytes."""
    return addresses ^ ((addresses >> 3) & (span - 16)) if span else addresses


@dataclass(eq=False)
class Region:
    """Bytes at a generic address. Local memory has a row of `data` for each lane."""

    name: str
    base: int
    data: Array
    alive: bool = True

    def check(self, address: int, size: int, align: int) -> None:
        offset, limit = address - self.base, self.data.shape[-1]
        if not self.alive:
            raise MemoryFault(f"access to {self.name} after that block has exited")
        if offset < 0 or offset + size > limit:
            problem = "out-of-bounds access"
        elif address % align:
            problem = f"misaligned access (needs a multiple of {align})"
        else:
            return
        raise MemoryFault(f"{problem}: {size} bytes at offset {offset} of {self.name}[{limit}]")

    def span(self, address: int, size: int, align: int) -> Array:
        """A checked view of consecutive bytes."""
        self.check(address, size, align)
        return self.data[address - self.base :][:size]

    def rows(self, size: int) -> Array:
        """A view of the bytes as rows of `size`."""
        return self.data[..., : self.data.shape[-1] // size * size].reshape(-1, size)

    def index(self, addresses: Array, size: int) -> Array:
        """The checked indices into `rows(size)` of naturally aligned addresses."""
        index, misaligned = np.divmod(addresses - self.base, size)
        bad = misaligned | (index.view(np.uint64) >= self.data.shape[-1] // size)
        if np.count_nonzero(bad) or not self.alive:
            self.check(int(addresses.flat[(bad != 0).argmax()]), size, size)
        return np.asarray(index)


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
            return region.span(address, size, 1)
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
