"""The GPUs that the stand-in can pretend to be."""

from typing import NamedTuple

KIB = 1024
DEFAULT_SHARED_BYTES = 48 * KIB  # what a kernel may have without asking


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block may have
    multiprocessors: int = 3  # few, so that a persistent kernel loops over tiles at small shapes
    l2_bytes: int = 50 * KIB**2
    memory_bytes: int = 80 * KIB**3

    def runs(self, target: str) -> bool:
        """Whether a cubin for a target such as sm_80 or sm_90a loads on this GPU."""
        major, minor = divmod(int(target.removeprefix("sm_").removesuffix("a")), 10)
        if target.endswith("a") or (8, 7) in (self.capability, (major, minor)):  # a Jetson
            return (major, minor) == self.capability
        return major == self.capability[0] and minor <= self.capability[1]

    def attributes(self) -> dict[int, int]:
        """Values by CUdevice_attribute."""
        return {
            1: 1024,  # MAX_THREADS_PER_BLOCK
            8: DEFAULT_SHARED_BYTES,  # MAX_SHARED_MEMORY_PER_BLOCK
            10: 32,  # WARP_SIZE
            16: self.multiprocessors,  # MULTIPROCESSOR_COUNT
            38: self.l2_bytes,  # L2_CACHE_SIZE
            75: self.capability[0],  # COMPUTE_CAPABILITY_MAJOR
            76: self.capability[1],  # COMPUTE_CAPABILITY_MINOR
            81: self.shared_bytes + KIB,  # MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
            97: self.shared_bytes,  # MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            115: 1,  # MEMORY_POOLS_SUPPORTED
            120: int(self.capability >= (9, 0)),  # CLUSTER_LAUNCH
        }


H100 = Gpu("Stand-in H100", (9, 0), 227 * KIB)
A100 = Gpu("Stand-in A100", (8, 0), 163 * KIB)
RTX_3090 = Gpu("Stand-in RTX 3090", (8, 6), 99 * KIB)
GPUS = {
    "sm_75": Gpu("Stand-in T4", (7, 5), 64 * KIB),
    "sm_80": A100,
    "sm_86": RTX_3090,
    "sm_87": Gpu("Stand-in Orin", (8, 7), 163 * KIB),
    "sm_89": Gpu("Stand-in L4", (8, 9), 99 * KIB),
    "sm_90": H100,
    "sm_100": Gpu("Stand-in B200", (10, 0), 227 * KIB),
    "sm_120": Gpu("Stand-in RTX 5090", (12, 0), 99 * KIB),
}
