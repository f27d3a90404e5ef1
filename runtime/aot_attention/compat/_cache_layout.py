"""Forms of a KV cache that FlashAttention takes, in the forms that the kernels take."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from . import _conventions
from ._cache_update import Cache

_VECTOR = 8  # elements of 16 bits


def call(
    function: Callable[..., Any],
    deterministic: bool,
    q: Any,
    k: Any,
    v: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """Like FlashAttention 2, attends to a padded copy of a cache whose head dim is not aligned."""
    if k.ndim != 4 or k.shape[3] % _VECTOR == 0 or not q.shape[-1] == k.shape[3] == v.shape[-1]:
        return _conventions.call(function, deterministic, q, k, v, *args, **options)
    dim, destination = k.shape[3], options.pop("out", None)
    if options["scale"] is None:
        options["scale"] = dim**-0.5
    q, k, v = (pad(each, (0, -dim % _VECTOR)) for each in (q, k, v))
    results = _conventions.call(function, deterministic, q, k, v, *args, **options)
    out = (results[0] if options["return_lse"] else results)[..., :dim]
    out = out if destination is None else destination.copy_(out)
    return (out, results[1]) if options["return_lse"] else out


def as_pages(cache: Cache, batch: int, left_padding: torch.Tensor | None) -> Cache:
    """The same keys by a page table and lengths alone. A row of a contiguous cache is one page."""
    k, v, lengths, table, indices = cache
    if table is None and indices is None:
        indices = torch.arange(batch, dtype=torch.int32, device=k.device)
    if indices is not None:
        table = indices[:, None] if table is None else table[indices.clamp(0, table.shape[0] - 1)]
    assert table is not None
    size, capacity = k.shape[1], table.shape[1] * k.shape[1]
    if lengths is None:
        lengths = table.new_full((batch,), capacity)
    if left_padding is None:
        return Cache(k, v, lengths, table, None)
    # With pages of one token, a sequence can start anywhere.
    first = left_padding.clamp(0, capacity)
    places = first[:, None] + torch.arange(capacity, dtype=torch.int32, device=k.device)
    places = places.clamp(max=capacity - 1)
    slots = table.gather(1, (places // size).long()) * size + places % size
    lengths = (lengths.clamp(max=capacity) - first).clamp(min=0)
    return Cache(k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], lengths, slots, None)
