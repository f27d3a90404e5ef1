"""An attention implementation for Hugging Face transformers. See docs/transformers.md."""

import transformers as _transformers

from .._versions import check_version as _check_version

_check_version(_transformers)

from ._attention import attend as _attend
from ._batching import register_batching as _register_batching
from ._loading import check_models as _check_models
from ._mask_tensor import make_mask as _make_mask

__all__ = ["register"]

_NAME = "aot_attention"


def register() -> str:
    """Makes the kernels known to transformers, and returns the name for `attn_implementation=`."""
    _transformers.AttentionInterface.register(_NAME, _attend)
    _register_batching(_NAME)
    _transformers.AttentionMaskInterface.register(_NAME, _make_mask)
    _check_models(_NAME)
    return _NAME
