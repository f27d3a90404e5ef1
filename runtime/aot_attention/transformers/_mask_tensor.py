"""The mask function. To a model, its result is the eager implementation's additive mask.

That tensor carries the `Mask` that the kernels take, and is filled only if the model reads it.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from ._mask import Mask, describe
from ._pattern import evaluate

_DEFAULTS = {
    "q_offset": 0,
    "kv_offset": 0,
    "mask_function": masking_utils.causal_mask_function,
    "attention_mask": None,
    "dtype": torch.float32,
    "device": "cpu",
}
# These do not depend on the values. torch.compile calls most of them on each of its inputs.
_METADATA = frozenset((
    "__hash__", "__len__", "__set__", "_is_view", "dim", "element_size", "get_device", "is_complex",
    "is_conj", "is_contiguous", "is_floating_point", "is_inference", "is_neg", "ndimension",
    "nelement", "numel", "size", "storage_offset", "stride", "untyped_storage",
))  # fmt: skip
_PROPERTIES_WITH_VALUES = ("H", "T", "data", "mH", "mT", "real")
# accelerate, FSDP and checkpointing call these on a layer's arguments.
_COPIES = frozenset(("clone", "contiguous", "cuda", "detach", "to"))


def make_mask(**arguments: Any) -> Any:
    """What transformers calls, once in a forward pass for each kind of layer."""
    arguments = {**_DEFAULTS, **arguments}
    description, dtype = describe(arguments), arguments["dtype"]
    if torch.compiler.is_compiling():  # The compiler drops the values if nothing reads them.
        mask = _additive(evaluate(arguments), dtype)
        mask.description = description
        return mask
    if isinstance(arguments["q_offset"], torch.Tensor):  # A static cache advances it in place.
        arguments["q_offset"] = arguments["q_offset"].clone()
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    return _lazy(shape, dtype, arguments["device"], description, arguments)


def description_of(mask: Any, shape: tuple[int, ...]) -> Mask | None:
    """None for a tensor that the model made itself, wrote to, or expects to be cut to `shape`."""
    if isinstance(mask, LazyMask) and not torch.compiler.is_compiling():
        is_written = mask.filled is not None and mask.filled._version
        return None if is_written or mask.extent != shape else mask.description
    description: Mask | None = getattr(mask, "description", None)
    return None if description is None or tuple(mask.shape) != shape else description


def values_of(mask: Any) -> Any:
    return mask.fill() if isinstance(mask, LazyMask) else mask


class LazyMask(torch.Tensor):  # type: ignore[misc]
    """Its own memory is one NaN, so a read that goes around torch's functions cannot look right."""

    description: Mask
    arguments: dict[str, Any]
    extent: tuple[int, ...]  # its shape, which is quicker to read here
    filled: Any  # its values, once they have been read

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", None), kwargs or {}
        if name in _METADATA or (name == "__get__" and not _has_values(function)):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name in _COPIES and isinstance(mask := args[0], LazyMask) and mask.filled is None:
            like = function(
                torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device), *args[1:], **kwargs
            )
            if like.is_floating_point() and not torch.compiler.is_compiling():
                return _lazy(mask.extent, like.dtype, like.device, mask.description, mask.arguments)
        args, kwargs = tree_map_only(LazyMask, values_of, (args, kwargs))
        return function(*args, **kwargs)

    def fill(self) -> Any:
        if torch.compiler.is_compiling():
            return _additive(evaluate(self.arguments).to(self.device), self.dtype)
        if self.filled is None:
            with torch.inference_mode(False):  # Only outside it do writes change the version.
                self.filled = _additive(evaluate(self.arguments).to(self.device), self.dtype)
        return self.filled


def _lazy(shape: Any, dtype: Any, device: Any, description: Mask, arguments: Any) -> Any:
    # Not `as_subclass`, which fails under a dispatch mode in torch 2.4.
    nans = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    mask = torch.Tensor._make_subclass(LazyMask, nans)
    mask.description, mask.arguments = description, arguments
    mask.extent, mask.filled = shape, None
    return mask


def _has_values(getter: Any) -> bool:
    names: tuple[str, ...] = _PROPERTIES_WITH_VALUES
    if not torch.compiler.is_compiling():  # torch 2.11 cannot trace a comparison with this one.
        names = (*names, "__cuda_array_interface__")
    return any([getter == getattr(torch.Tensor, name).__get__ for name in names])


def _additive(keep: torch.Tensor, dtype: Any) -> Any:
    return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
