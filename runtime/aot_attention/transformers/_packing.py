"""Sequences packed into the rows of a batch."""

import weakref
from typing import Any

import torch

_latest: tuple[Any, ...] = (lambda: None,)  # position_ids, its version and batch, and the offsets


def may_read(tensor: torch.Tensor) -> bool:
    """Whether the host may wait for a tensor's values."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def offsets_of_segments(segments: torch.Tensor) -> torch.Tensor | None:
    """cu_seqlens over the flattened batch, for (batch, seqlen) numbers that change between them."""
    return _offsets(segments[:, 1:] != segments[:, :-1])


def offsets_of_positions(position_ids: torch.Tensor, batch: int) -> torch.Tensor | None:
    """cu_seqlens if the positions restart. Every layer asks, and only the first waits."""
    global _latest
    is_versioned = may_read(position_ids) and not position_ids.is_inference()
    if (
        is_versioned
        and _latest[0]() is position_ids
        and _latest[1] == (position_ids._version, batch)
    ):
        return _latest[2]
    offsets = None
    if not (may_read(position_ids) and _only_rise(position_ids)):
        offsets = _offsets(_restarts(position_ids).expand(batch, -1))
    if is_versioned:
        _latest = (weakref.ref(position_ids), (position_ids._version, batch), offsets)
    return offsets


def _only_rise(position_ids: torch.Tensor) -> bool:
    """The usual case takes one copy to the host, where `_restarts` takes 16 launches."""
    positions = position_ids.cpu().numpy()
    return bool((positions[:, 1:] > positions[:, :-1]).all())


def _restarts(position_ids: torch.Tensor) -> torch.Tensor:
    """Whether each token but the first starts a sequence: it has a packed row's lowest position.

    A row is packed if its positions fall back to their lowest. Left padding does not count, whether
    it repeats the lowest position, as in 0 0 0 1 2, or another, as in 1 1 0 1 2.
    """
    is_lowest = position_ids == position_ids.amin(1, keepdim=True)
    follows_padding = (position_ids != position_ids[:, :1]).cumsum(1)[:, :-1] == 0
    follows_padding[:, 0] = False  # One token repeats nothing: it may end an earlier sequence.
    falls = is_lowest[:, 1:] & ~is_lowest[:, :-1] & ~follows_padding
    return is_lowest[:, 1:] & falls.any(1, keepdim=True)


def _offsets(restarts: torch.Tensor) -> torch.Tensor | None:
    """`restarts` leaves out each row's first token, which always starts a sequence.

    None if every row is one sequence.
    """
    numbers = torch.nn.functional.pad(restarts, (1, 0), value=True).flatten().cumsum(0)
    # Where the count cannot be read, there is room for a sequence a token, and the rest are empty.
    count = int(numbers[-1]) if may_read(numbers) else numbers.shape[0]
    if count == restarts.shape[0]:
        return None
    wanted = torch.arange(1, count + 2, device=numbers.device)
    return torch.searchsorted(numbers, wanted, out_int32=True)


def ranges_of_offsets(
    offsets: tuple[torch.Tensor, torch.Tensor], batch: int, queries: int, keys: int, is_token: Any
) -> torch.Tensor:
    """`key_ranges` that keep the sequences apart, for the offsets of the queries and the keys."""
    of_queries = _numbers(offsets[0], batch, queries, is_token if queries == keys else None)
    of_keys = _numbers(offsets[1], batch, keys, is_token)
    sides = [torch.searchsorted(of_keys, of_queries, right=right) for right in (False, True)]
    return torch.stack(sides, -1).int()


def _numbers(offsets: torch.Tensor, batch: int, length: int, is_token: Any) -> torch.Tensor:
    """Each token's sequence. Offsets that end at the count of real tokens leave out the padding."""
    places = torch.arange(batch * length, device=offsets.device)
    if is_token is not None:
        counts = is_token.flatten().cumsum(0)
        places = torch.where(offsets[-1] == counts[-1], counts - 1, places)
    return torch.searchsorted(offsets, places, right=True).view(batch, length)
