"""The keywords that vLLM's and SGLang's forks add to FlashAttention's functions."""

from typing import Any

import torch

from .._errors import InvalidArgument
from ._conventions import refuse, with_positive_infinity


def either(**spellings: Any) -> Any:
    """The value of an argument that has several names, or None."""
    given = [name for name in spellings if spellings[name] is not None]
    if len(given) > 1:
        raise InvalidArgument(f"{' and '.join(given)} mean the same: give only one")
    return spellings[given[0]] if given else None


def sinks(sinks: torch.Tensor | None, s_aux: torch.Tensor | None) -> Any:
    return sinks if s_aux is None else either(sinks=sinks, s_aux=s_aux)


def version(default: int, **spellings: int | None) -> int:
    """The same kernels serve each version. It decides only the LSE of a row that sees no key."""
    number = either(**spellings)
    if number not in (None, 2, 3, 4):
        raise InvalidArgument(f"{' or '.join(spellings)} must be 2, 3 or 4, not {number!r}")
    return number or default


def refuse_masks(ranks: int, rank: int, dynamic_causal: Any, mask_mod: Any, aux: Any) -> None:
    """vLLM passes these even when it does not use them."""
    if ranks == 1 and rank == 0 and dynamic_causal is None and mask_mod is None and aux is None:
        return
    refuse("cp_world_size", ranks, 1, "mask for keys that are interleaved across ranks")
    refuse("cp_rank", rank, 0, "other rank")
    refuse("dynamic_causal", dynamic_causal, None, "causal flag for each sequence")
    refuse("mask_mod", mask_mod, None, "compiler at run time")
    refuse("aux_tensors", aux, None, "mask_mod to read them")


def lse_as_in(version: int, lse: torch.Tensor) -> torch.Tensor:
    return with_positive_infinity(lse) if version == 2 else lse
