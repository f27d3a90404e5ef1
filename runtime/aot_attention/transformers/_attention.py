"""The attention functions that models call."""

from typing import Any

import torch

from .._errors import InvalidArgument, Unsupported
from ..torch import _functions
from ..torch._heads_first import attend_heads_first
from ._mask import Mask
from ._mask_tensor import description_of, values_of
from ._packing import offsets_of_positions, ranges_of_offsets

_DECODE_TOKENS = 8
_HALVES = (torch.float16, torch.bfloat16)
_REFUSED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "the weights are never stored",
    "cache": "a paged cache needs the name 'paged|aot_attention'",
}
_RARE_OPTIONS = frozenset((*_REFUSED, "indices", "block_indices"))
_is_autocasting = torch._C._is_any_autocast_enabled


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, seqlen, dim) tensors, and returns (batch, seqlen, heads, dim)."""
    if (
        query.dtype not in _HALVES
        or not query.dtype == key.dtype == value.dtype
        or _is_autocasting()
    ):
        dtype = _working_dtype(module, query)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    mask = _read_mask(module, attention_mask, query, key, options)
    bias = mask.keep if position_bias is None else _add(mask.keep, position_bias)
    if not _RARE_OPTIONS.isdisjoint(options.keys()):
        _refuse(options)
        bias = _add(bias, _selection(module, query, key, options))
    # Every layer pays for each option on the host, so defaults are left out.
    scores: dict[str, Any] = {"scale": scaling, "causal": mask.causal}
    if mask.window != (None, None):
        scores["window"] = mask.window
    if mask.align != "bottom_right":
        scores["align"] = mask.align
    if mask.chunk is not None:
        scores["chunk"] = mask.chunk
    if softcap:
        scores["softcap"] = softcap
    if s_aux is not None:
        scores["sinks"] = s_aux
    if dropout:
        scores["dropout"] = dropout

    ranges, packing = mask.ranges, _packing(mask, query, options)
    if packing is not None:
        batch, _, queries, _ = query.shape
        is_given = options.get("cu_seq_lens_k") is not None
        keys = key.shape[2] if is_given else queries  # The rest of a static cache is empty.
        if bias is None and ranges is None and mask.chunk is None and mask.is_token is None:
            if keys != key.shape[2]:
                key, value = key[:, :, :keys], value[:, :, :keys]
            q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
            out = _functions.attention_varlen(q, k, v, *packing, **scores)
            return out.unflatten(0, (batch, queries)), None
        if queries != keys and (mask.causal or mask.window != (None, None)):
            raise Unsupported(
                "packed sequences with cached keys, as in generate_batch, cannot also have a "
                "position bias, an indexer, chunks or padding: use generate"
            )
        own = ranges_of_offsets(packing, batch, queries, keys, mask.is_token)
        ranges = own if ranges is None else own.clamp(ranges[..., :1], ranges[..., 1:])
    elif (
        bias is mask.keep
        and not dropout
        and _suits_the_cache_kernels(mask, query, key, value, s_aux)
    ):
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        lengths = {"cache_seqlens": mask.used_keys, "cache_leftpad": mask.first_key}
        return _functions.attention_with_kvcache(q, k, v, **lengths, **scores), None
    if bias is not None:
        scores["bias"] = bias if bias.dtype in (query.dtype, torch.bool) else bias.float()
    if mask.used_keys is not None:
        scores["seqused_k"] = mask.used_keys
    if ranges is not None:
        scores["key_ranges"] = ranges
    return attend_heads_first(query, key, value, scores, order=None), None


def _refuse(options: dict[str, Any]) -> None:
    for name, reason in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
            raise Unsupported(f"{name} is given, but {reason}. attn_implementation='eager' has it.")


def _working_dtype(module: torch.nn.Module, query: torch.Tensor) -> Any:
    """Under autocast and PEFT, a model of 16 bits may produce float32 queries."""
    if _is_autocasting() and torch.is_autocast_enabled(query.device.type):
        return torch.get_autocast_dtype(query.device.type)
    if query.dtype in _HALVES:
        return query.dtype
    for parameter in module.parameters():
        if parameter.dtype in _HALVES:
            return parameter.dtype
    config: Any = getattr(module, "config", None)
    if hasattr(config, "quantization_config") and config.dtype in _HALVES:
        return config.dtype
    return query.dtype


def _read_mask(
    module: torch.nn.Module, given: Any, q: torch.Tensor, k: torch.Tensor, options: dict[str, Any]
) -> Mask:
    """As in the eager implementation, a mask says all there is to say of causality and windows."""
    if given is None:
        causal, width = options.get("is_causal"), options.get("sliding_window")
        return Mask(
            causal=bool(getattr(module, "is_causal", True) if causal is None else causal),
            window=(None, None) if width is None else (width - 1, width - 1),
            may_be_packed=q.shape[2] == k.shape[2],
        )
    mask = description_of(given, (q.shape[0], 1, q.shape[2], k.shape[2]))
    if mask is not None:
        if mask.used_keys is None and mask.keep is None and mask.ranges is None:
            return mask  # `_packing` moves the offsets, and no other tensor comes without these.
        moved: list[Any] = [f.to(q.device) if isinstance(f, torch.Tensor) else f for f in mask]
        return Mask(*moved)
    if given.ndim != 4:
        raise InvalidArgument(
            f"this model passes an attention_mask of shape {tuple(given.shape)} that did not "
            "come from transformers' mask functions: use attn_implementation='sdpa'"
        )
    return Mask(keep=values_of(given)[..., : k.shape[2]])


def _selection(module: Any, q: torch.Tensor, k: torch.Tensor, options: dict[str, Any]) -> Any:
    """A boolean bias for the keys, or the blocks of keys, that a model's indexer chose."""
    keys = k.shape[2]
    if (indices := options.get("indices")) is not None:  # (batch, queries, slots)
        return _chosen(indices, keys)[:, None]
    if (indices := options.get("block_indices")) is not None:  # (batch, groups, queries, slots)
        size = module.indexer.block_size
        blocks = _chosen(indices, -(-keys // size)).repeat_interleave(size, -1)[..., :keys]
        return blocks.repeat_interleave(q.shape[1] // indices.shape[1], 1)
    return None


def _chosen(indices: torch.Tensor, count: int) -> torch.Tensor:
    """A negative index is an empty slot."""
    flags = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    return flags.scatter(-1, torch.where(indices < 0, count, indices).long(), True)[..., :count]


def _add(first: Any, second: Any) -> Any:
    """Two biases as one. Each is boolean, additive or None."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype == torch.bool:
        return (
            first & second if second.dtype == torch.bool else torch.where(first, second, -torch.inf)
        )
    return _add(second, first) if second.dtype == torch.bool else first + second


def _packing(
    mask: Mask, q: torch.Tensor, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The offsets of the queries and of the keys, if the batch is packed."""
    given = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if given[0] is not None or given[1] is not None:
        if given[0] is None or given[1] is None:
            raise InvalidArgument("give both cu_seq_lens_q and cu_seq_lens_k, or neither")
        return given[0].to(q.device, torch.int32), given[1].to(q.device, torch.int32)
    offsets, positions = mask.cu_seqlens, options.get("position_ids")
    if mask.may_be_packed and positions is not None:
        batch, _, length, _ = q.shape
        if length > 1 and positions.ndim == 2 and positions.shape[1] == length:
            offsets = offsets_of_positions(positions, batch)
    return None if offsets is None else (offsets.to(q.device),) * 2


def _suits_the_cache_kernels(mask: Mask, q: torch.Tensor, *others: Any) -> bool:
    """They split long keys and skip left padding, but have no bias, float32 or backward pass."""
    if mask.first_key is None and (
        mask.keep is not None or mask.ranges is not None or q.shape[2] > _DECODE_TOKENS
    ):
        return False
    if q.dtype not in _HALVES:
        return False
    if torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in (q, *others)]):
        return False
    return all([_is_addressable(cache) for cache in others[:2]])


def _is_addressable(cache: torch.Tensor) -> bool:
    offset = (
        0 if torch.compiler.is_compiling() else cache.storage_offset()
    )  # which cannot be traced
    steps = (*cache.stride()[:-1], cache.shape[-1], offset)
    return cache.stride(-1) == 1 and all([step % 8 == 0 for step in steps])
