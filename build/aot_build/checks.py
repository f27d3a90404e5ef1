"""Holds a compiled kernel to its declaration and its architecture."""

import re
from collections.abc import Sequence

from .cubin import CubinFacts
from .declaration import PARAMETER_BYTES, Declaration
from .errors import BuildError

# For one block. sm_86 and sm_89 run sm_80 cubins with 99 KiB: the planner picks ones that fit.
SHARED_LIMITS = {"sm_80": 163 * 1024, "sm_90": 227 * 1024}


def check_parameters(declaration: Declaration, facts: CubinFacts, unread: Sequence[str]) -> None:
    """`unread` names the parameters that a DSL kernel never asked for."""
    declared = [PARAMETER_BYTES[kind] for kind in declaration.parameters.values()]
    if facts.parameter_bytes == declared:
        return
    message = (
        f"it declares {len(declared)} parameters of sizes {declared}, but its cubin takes "
        f"{len(facts.parameter_bytes)} of sizes {facts.parameter_bytes}."
    )
    dropped = len(declared) - len(facts.parameter_bytes)
    if dropped > 0:
        message += "\nThe compiler drops parameters that have no effect: use or undeclare them."
    if unread:
        message += f"\nNever read: {', '.join(unread)}."
    if dropped > len(unread):
        message += f"\nRead, but to no effect: {dropped - len(unread)} of the others."
    raise BuildError(message)


def check_shared_memory(arch: str, dynamic_bytes: int, static_bytes: int = 0) -> None:
    if dynamic_bytes + static_bytes > SHARED_LIMITS[arch]:
        raise BuildError(
            f"its shared memory of {dynamic_bytes} dynamic and {static_bytes} static bytes does "
            f"not fit the {SHARED_LIMITS[arch]} of {arch}: use smaller tiles or fewer stages"
        )


def check_dependent_launch(declaration: Declaration, ptx: str) -> None:
    waits = re.search(r"^[^/\n]*\bgriddepcontrol\.wait\b", ptx, re.MULTILINE) is not None
    if waits != declaration.waits_for_predecessor:
        raise BuildError(
            f"it declares waits_for_predecessor={declaration.waits_for_predecessor}, "
            f"but its PTX has {'a' if waits else 'no'} griddepcontrol.wait"
        )
