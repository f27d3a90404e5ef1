"""What each architecture can do. Kernels ask this record, and never test a name."""

from dataclasses import dataclass
from typing import Protocol

from cutlass import cute


@dataclass(frozen=True)
class Target:
    has_tma: bool  # and with it the async proxy, and mbarriers that a warp can sleep on
    has_dependent_launch: bool  # a kernel may start before the one before it has ended
    has_fp8_conversions: bool
    has_tf32_rounding: bool  # in one instruction
    has_vector_reductions: bool  # red.global.add on two or four floats

    def launch_dependents(self) -> None:
        """Lets the next kernel start its prologue."""
        if self.has_dependent_launch:
            cute.arch.griddepcontrol_launch_dependents()

    def dependent_launch_wait(self) -> None:
        """Waits for the kernel before. Only prefetches and untrusted loads may precede it."""
        if self.has_dependent_launch:
            cute.arch.griddepcontrol_wait()

    def end_prologue(self) -> None:
        """Does both of the above, for a kernel whose warps all go on to use global memory."""
        self.launch_dependents()
        self.dependent_launch_wait()


_TARGETS = {
    "sm_80": Target(
        has_tma=False,
        has_dependent_launch=False,
        has_fp8_conversions=False,
        has_tf32_rounding=False,
        has_vector_reductions=False,
    ),
    "sm_90": Target(
        has_tma=True,
        has_dependent_launch=True,
        has_fp8_conversions=True,
        has_tf32_rounding=True,
        has_vector_reductions=True,
    ),
}


class _HasArch(Protocol):
    @property
    def arch(self) -> str: ...


def target_of(config: _HasArch) -> Target:
    return _TARGETS[config.arch]
