"""Each public function, as a direct call in eager code and as an operator when it is traced."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec

import torch

from .._api import backward, cache, decode, forward, merge, mla, rotary, sparse, sparse_backward
from .._api.declaration import adapter_module, declaration_of
from .._api.derivatives import RULES
from .._arrays.frameworks import GradientRefused
from .._errors import Error, Unsupported
from ._eager import Recorder, has_dispatch_mode, is_traced
from ._flops import register_flops
from ._gradients import register_gradient
from ._jagged import attend_jagged
from ._operator import OPERATORS, Operator
from ._seeds import with_seed
from ._shards import call_on_shards, is_dtensor

_Parameters = ParamSpec("_Parameters")
_Tensor = torch.Tensor
_AUTOCAST = ("q", "k", "v", "q_latent", "q_rope")  # They lead their signatures.
_INCREMENTS_LISTS = torch.__version__ >= "2.5"  # It compares as a version does.
_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled


def _search_for_gradients(*args: Any, **kwargs: Any) -> bool:
    """For torch 2.4, which has no native function for this."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, _Tensor) and value.requires_grad:
            return True
    return False


_any_requires_grad = getattr(torch._C, "_any_requires_grad", _search_for_gradients)


def needs_gradient(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _is_grad_enabled() and _any_requires_grad(*args, **kwargs)


def _autocast(value: Any) -> Any:
    """Only float32 is cast: a caller who passes 16 bits or FP8 has chosen a format already."""
    if not isinstance(value, _Tensor) or value.dtype != torch.float32 or value.is_meta:
        return value
    place = value.device.type
    return value.to(torch.get_autocast_dtype(place)) if torch.is_autocast_enabled(place) else value


def _mark_written(arrays: Iterable[Any]) -> None:
    """So that autograd refuses a backward pass that saved their old values."""
    tensors = [array for array in arrays if isinstance(array, _Tensor)]
    if _INCREMENTS_LISTS:
        torch._C._increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():
            torch._C._increment_version(tensor)


_ADAPTED: dict[str, Callable[..., Any]] = {}  # by the operation's name
_RECORDERS: dict[str, Recorder] = {}  # of the functions that have a backward pass


def _call_watched(
    operator: Operator, first: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Jagged tensors and DTensors are unwrapped, and any other call goes to the operator."""
    if is_dtensor(first):
        return call_on_shards(operator, _ADAPTED[operator.name], operator.schema.bind(args, kwargs))
    if isinstance(first, _Tensor) and first.is_nested:
        if operator.name != "attention":
            raise Unsupported(f"{operator.name} takes no nested tensor: pass its values()")
        return attend_jagged(_ADAPTED["attention_varlen"], operator.schema.bind(args, kwargs))
    return operator.call(args, kwargs)


def adapt(function: Callable[_Parameters, Any]) -> Callable[_Parameters, Any]:
    operator = Operator(declaration_of(function))
    if operator.results:
        register_gradient(operator)
        register_flops(operator)
    if operator.name in RULES:
        _RECORDERS[operator.name] = Recorder(operator, _ADAPTED.__getitem__)
    recorder = _RECORDERS.get(operator.name, operator)
    positional = operator.schema.positional
    first = positional[0]
    returns_new, written = bool(operator.results), frozenset(operator.destinations)
    cast = tuple(name for name in positional if name in _AUTOCAST) if first in _AUTOCAST else ()
    cast = cast if returns_new else ()
    draws_seeds = operator.has_backward_kernel

    @wraps(function)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        if cast and _is_autocasting():
            args = (*[_autocast(value) for value in args[: len(cast)]], *args[len(cast) :])
            kwargs = {n: _autocast(value) if n in cast else value for n, value in kwargs.items()}
        tensor: Any = args[0] if args else kwargs.get(first)
        if draws_seeds and kwargs.get("dropout"):
            kwargs = with_seed(tensor, kwargs)
        if is_traced(tensor) or has_dispatch_mode():
            return _call_watched(operator, tensor, args, kwargs)
        if _is_grad_enabled() and _any_requires_grad(*args, **kwargs):
            return recorder.call(args, kwargs)
        try:  # A meta tensor, or a `view` that requires grad, is refused before any launch.
            results = function(*args, **kwargs)
        except Error as error:
            if not isinstance(error, GradientRefused) and not tensor.is_meta:
                raise
        else:
            if not returns_new:
                _mark_written(results)
            elif kwargs and not written.isdisjoint(kwargs):
                _mark_written([kwargs.get(name) for name in written])
            return results
        return operator.call(args, kwargs)

    adapted.__module__ = adapter_module(__package__, function)
    _ADAPTED[operator.name] = adapted
    return adapted


def call_deterministically(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The function of this name, with the deterministic backward pass whatever torch's setting."""
    args = [*[_autocast(value) for value in args[:3]], *args[3:]]
    if kwargs.get("dropout"):
        kwargs = with_seed(args[0], kwargs)
    if is_traced(args[0]) or has_dispatch_mode():
        return OPERATORS[name].call(args, kwargs, deterministic=True)
    if needs_gradient(args, kwargs):
        return _RECORDERS[name].call(args, kwargs, deterministic=True)
    return _ADAPTED[name](*args, **kwargs)


_merge_stacked, _merge_separate = adapt(merge.merge_states), adapt(merge.merge_separate_states)


@wraps(_merge_stacked)
def merge_states(outs: Any, lses: Any, **kwargs: Any) -> Any:
    if isinstance(outs, (list, tuple)):
        return _merge_separate(**merge.name_parts(outs, lses, **kwargs))
    return _merge_stacked(outs, lses, **kwargs)


attention = adapt(forward.attention)
attention_varlen = adapt(forward.attention_varlen)
attention_with_kvcache = adapt(decode.attention_with_kvcache)
append_kv = adapt(cache.append_kv)
store_kv = adapt(cache.store_kv)
apply_rotary = adapt(rotary.apply_rotary)
mla_decode = adapt(mla.mla_decode)
sparse_mla = adapt(mla.sparse_mla)
attention_backward = adapt(backward.attention_backward)
attention_varlen_backward = adapt(backward.attention_varlen_backward)
selected_attention = adapt(sparse.selected_attention)
selected_attention_backward = adapt(sparse_backward.selected_attention_backward)
