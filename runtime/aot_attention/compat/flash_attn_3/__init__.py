"""FlashAttention 3's `flash_attn_interface`. See docs/compat.md."""

from .._install import PACKAGES as _PACKAGES
from ._interface import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from ._passes import _flash_attn_backward as _flash_attn_backward
from ._passes import _flash_attn_forward as _flash_attn_forward

__version__ = _PACKAGES["flash_attn_interface"][2]
__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
