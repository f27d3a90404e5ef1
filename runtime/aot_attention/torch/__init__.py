"""The public functions for torch: under autograd, torch.compile and torch.export.

Importing this module defines the operators `torch.ops.aot_attention`. See docs/torch.md.
"""

# Under `python -m aot_attention run`, importing torch imports the modules below. So it comes first.
import torch as _torch

from .._versions import check_version as _check_version

_check_version(_torch)

from . import nsa
from ._activation import Activation, activate
from ._flex import from_flex_mask
from ._functions import (
    append_kv,
    apply_rotary,
    attention,
    attention_backward,
    attention_varlen,
    attention_varlen_backward,
    attention_with_kvcache,
    merge_states,
    mla_decode,
    selected_attention,
    selected_attention_backward,
    sparse_mla,
    store_kv,
)
from ._scaled_dot_product import scaled_dot_product_attention

__all__ = [
    "Activation",
    "activate",
    "append_kv",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "attention_with_kvcache",
    "from_flex_mask",
    "merge_states",
    "mla_decode",
    "nsa",
    "scaled_dot_product_attention",
    "selected_attention",
    "selected_attention_backward",
    "sparse_mla",
    "store_kv",
]
