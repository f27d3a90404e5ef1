"""An attention implementation for Hugging Face transformers. See docs/transformers.md."""

import transformers as _transformers

from .._versions import check_version as _check_version

_check_version(_transformers)

from ._attention import attend as _attend
from ._mask import describe_mask as _describe_mask

__all__ = ["register"]

_NAME = "aot_attention"


def register() -> str:
    """Makes the kernels known to transformers, and returns the name for `attn_implementation=`."""
    _transformers.AttentionInterface.register(_NAME, _attend)
    _transformers.AttentionMaskInterface.register(_NAME, _describe_mask)
    return _NAME
