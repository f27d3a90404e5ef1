"""Each public function, as a direct call in eager inference and as an operator otherwise."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch.autograd import forward_ad

from .._api import cache, decode, forward, merge, mla, rotary, sparse
from .._plan import Operation
from .._planning.append import APPEND_KV
from .._planning.decode import ATTENTION_WITH_KVCACHE
from .._planning.forward import ATTENTION, ATTENTION_VARLEN
from .._planning.merge import MERGE_STATES
from .._planning.mla import MLA_DECODE
from .._planning.rotary import APPLY_ROTARY
from .._planning.sparse import SELECTED_ATTENTION
from ._gradients import register_gradient
from ._operator import Operator

_Parameters = ParamSpec("_Parameters")
_Tensor = torch.Tensor
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing


def _adapt(
    function: Callable[_Parameters, Any], operation: Operation, *results: str
) -> Callable[_Parameters, Any]:
    operator = Operator(function, operation, results)
    if results:
        register_gradient(operator)
    first = operation.arrays[0]

    @wraps(function)
    def adapted(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Any:
        if (
            _is_compiling()
            or type(tensor := args[0] if args else kwargs.get(first)) is not _Tensor
            or tensor.is_meta
            or (_is_grad_enabled() and _any_requires_grad(*args, **kwargs))
            or _dispatch_modes()
            or _is_transformed()
            or _is_jit_tracing()
            or forward_ad._current_level >= 0
        ):
            return operator.call(args, kwargs)
        return function(*args, **kwargs)

    return adapted


attention = _adapt(forward.attention, ATTENTION, "out", "lse")
attention_varlen = _adapt(forward.attention_varlen, ATTENTION_VARLEN, "out", "lse")
attention_with_kvcache = _adapt(decode.attention_with_kvcache, ATTENTION_WITH_KVCACHE, "out", "lse")
append_kv = _adapt(cache.append_kv, APPEND_KV)
apply_rotary = _adapt(rotary.apply_rotary, APPLY_ROTARY, "out")
merge_states = _adapt(merge.merge_states, MERGE_STATES, "out", "lse")
mla_decode = _adapt(mla.mla_decode, MLA_DECODE, "out", "lse")
selected_attention = _adapt(sparse.selected_attention, SELECTED_ATTENTION, "out", "lse")
