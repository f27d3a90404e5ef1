"""What each function means, in NumPy and float64.

The functions take the public functions' arguments, with host arrays (of ml_dtypes types too) or
`DeviceArray`s, and return new float64 arrays. They change no argument. Those that only say how a
GPU should work or where it should write (`pack_gqa`, `num_splits`, `max_seqlen_*`, `out`, `lse`,
`workspace`, `stream`) are accepted, so that one argument list serves both, and change no result.
"""

from . import nsa
from ._backward import attention_backward, attention_varlen_backward
from ._cache import append_kv, store_kv
from ._decode import attention_with_kvcache
from ._forward import attention, attention_varlen
from ._merge import merge_states
from ._mla import mla_decode, sparse_mla
from ._rotary import apply_rotary
from ._sparse import selected_attention
from ._sparse_backward import selected_attention_backward

__all__ = [
    "append_kv",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "attention_with_kvcache",
    "merge_states",
    "mla_decode",
    "nsa",
    "selected_attention",
    "selected_attention_backward",
    "sparse_mla",
    "store_kv",
]
