"""Sends torch's own `scaled_dot_product_attention` to the kernels.

It takes the place of the function's kernel in torch's dispatcher. So it serves every caller, in
Python or C++, however the function was imported, and it runs after autocast. Replacing only the
flash operators would not do: torch prefers cuDNN to them on Hopper, and they take no mask.
"""

import warnings
from collections import Counter
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.attention
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .._api import backward, forward
from .._errors import Error, Unsupported
from .._launch.explain import explain
from ._eager import PLAIN_TENSORS
from ._functions import needs_gradient
from ._heads_first import HEADS_OUTSIDE, TOKENS_OUTSIDE, Order, attend_heads_first, order_of
from ._scaled_dot_product import attend_broadcast, is_batched
from ._shards import is_dtensor

_OPERATOR = "scaled_dot_product_attention"
_SERVED_TYPES = PLAIN_TENSORS | {FakeTensor, FunctionalTensor}
_activations: list["Activation"] = []
_undo = ExitStack()


class Activation:
    """What `activate` returns. `print` shows its counts.

    `served` is the number of calls that ran on our kernels, and `left` counts by reason those that
    stayed with torch. A compiled call counts each time that it is traced, and not when it runs.
    """

    def __init__(self) -> None:
        self.served = 0
        self.left: Counter[str] = Counter()

    def remove(self) -> None:
        """torch's kernels return once every activation has been removed."""
        if self in _activations:
            _activations.remove(self)
            if not _activations:
                _undo.close()

    def __enter__(self) -> "Activation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __str__(self) -> str:
        title = f"{_OPERATOR}: {self.served} served, {self.left.total()} left with torch"
        return "\n".join([title, *(f"  {n}: {reason}" for reason, n in self.left.most_common())])


def activate() -> Activation:
    """From now on torch's `scaled_dot_product_attention` runs on our kernels, where they serve.

    Call it before `torch.compile`'s first call. See docs/switching.md.
    """
    if not _activations:
        _replace_kernel()
    _activations.append(Activation())
    return _activations[-1]


if hasattr(torch.nn.attention, "register_flash_attention_impl"):
    torch.nn.attention.register_flash_attention_impl("AOT_ATTENTION", register_fn=activate)


def _replace_kernel() -> None:
    if not hasattr(torch.library, "get_kernel"):
        raise Unsupported(f"activate() needs torch 2.9 or later, and this is {torch.__version__}")
    import torch.compiler.config as compiler_config

    original = torch.library.get_kernel(f"aten::{_OPERATOR}", "CPU")  # One serves every device.

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            out = _attend(*args, **kwargs)
        except Error as error:
            for activation in _activations:
                activation.left[str(error)] += 1
        else:
            for activation in _activations:
                activation.served += 1
            return out
        return original.call_boxed(keyset, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    _undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        untraced = torch._disable_dynamo(kernel)
        library.impl(_OPERATOR, untraced, "CompositeImplicitAutograd", with_keyset=True)
    _undo.callback(_refusal.cache_clear)

    # MultiheadAttention's fused path for inference computes masked attention by itself.
    _undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)

    # The compiler's caches on disk know a graph by its calls, which are the same either way.
    tag = compiler_config.cache_key_tag
    _undo.callback(setattr, compiler_config, "cache_key_tag", tag)
    compiler_config.cache_key_tag = f"{tag}+aot_attention"


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Raises, before any launch, for a call that must stay with torch."""
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    _check(tensors, dropout_p, is_causal)
    options: dict[str, Any] = {"scale": scale, "causal": is_causal, "align": "top_left"}
    if dropout_p:
        options["dropout"] = dropout_p
    if not is_batched(query, key, value, enable_gqa):
        return attend_broadcast(query, key, value, attn_mask, enable_gqa, options).contiguous()
    options["bias"] = attn_mask
    order = _result_order(query, key, value, attn_mask, is_causal, enable_gqa)
    return attend_heads_first(query, key, value, options, order)


def _gpu_of(tensor: torch.Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def _is_served_shard(tensor: Any) -> bool:
    """A DTensor that is divided in another way may be in torch's own context parallelism."""
    if not is_dtensor(tensor) or tensor.ndim != 4:
        return False
    return all(p.is_replicate() or p.is_shard(0) or p.is_shard(1) for p in tensor.placements)


def _check(tensors: tuple[torch.Tensor, ...], dropout_p: float, is_causal: bool) -> None:
    query, key, value, *masks = tensors
    if (gpu := _gpu_of(query)) is None:
        raise Unsupported(f"the tensors are on {query.device.type}, not on a CUDA GPU")
    for tensor in tensors:
        if (type(tensor) not in _SERVED_TYPES or tensor.is_nested) and not _is_served_shard(tensor):
            kind = "nested tensor" if tensor.is_nested else type(tensor).__name__
            raise Unsupported(f"an argument is a {kind}")
    if torch._C._are_functorch_transforms_active():
        raise Unsupported("the call is under a transform of torch.func")
    cuda = torch.backends.cuda
    if not (
        cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    ):
        raise Unsupported("the program has turned torch's fused kernels off")
    # torch refuses these itself, in its own words.
    if masks and is_causal:
        raise Unsupported("the call has both attn_mask and is_causal")
    if not query.dtype == key.dtype == value.dtype or query.itemsize == 1:
        raise Unsupported(f"the dtypes are {query.dtype}, {key.dtype} and {value.dtype}")
    if min(query.ndim, value.ndim) < 2:
        raise Unsupported("an argument has fewer than two axes")
    reason = _refusal(
        gpu, query.dtype, int(query.shape[-1]), int(value.shape[-1]),
        masks[0].dtype if masks else None, dropout_p, needs_gradient(tensors, {}),
    )  # fmt: skip
    if reason:
        raise Unsupported(reason)


@cache
def _refusal(
    gpu: int,
    dtype: Any,
    dim: int,
    value_dim: int,
    mask_dtype: Any,
    dropout: float,
    is_training: bool,
) -> str | None:
    """Asks the planners, since it is too late once a graph runs or the backward pass has begun."""
    q, v = (SimpleNamespace(shape=(1, 128, 1, width), dtype=dtype) for width in (dim, value_dim))
    lse = SimpleNamespace(shape=(1, 1, 128), dtype=torch.float32)
    bias = mask_dtype and SimpleNamespace(shape=(128, 128), dtype=mask_dtype)
    options: dict[str, Any] = {"bias": bias, "dropout": dropout, "seed": 0, "device": gpu}
    try:
        explain(forward.attention, q, q, v, **options)
        if is_training:
            explain(backward.attention_backward, v, q, q, v, v, lse, **options)
    except Error as error:
        return str(error)
    return None


def _result_order(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
) -> Order:
    """The layout that torch would give the result, since callers take views of it.

    Its fused kernels follow the query's order of axes. The memory-efficient one, which is left when
    the others refuse a mask or a value's width, always has the heads inside the tokens. It alone
    takes float32 and head dims over 256, and leaves grouped heads to the plain arithmetic.
    """
    strides = query.stride()
    if strides[3] != 1:  # Only torch's plain arithmetic takes it.
        return HEADS_OUTSIDE
    if query.is_cuda and (query.itemsize == 4 or query.shape[3] > 256):
        return TOKENS_OUTSIDE if query.shape[1] == key.shape[1] else HEADS_OUTSIDE
    order = order_of(strides)
    is_efficient = (
        order != TOKENS_OUTSIDE
        and (mask is not None or query.shape[3] != value.shape[3])
        and type(query) in PLAIN_TENSORS
        and torch._fused_sdp_choice(query, key, value, mask, 0.0, is_causal, enable_gqa=enable_gqa)
        == int(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION)
    )
    return TOKENS_OUTSIDE if is_efficient else order
