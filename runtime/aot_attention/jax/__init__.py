"""The public functions for JAX: eagerly, and under jit, vmap, shard_map and grad.

See docs/jax.md.
"""

import jax as _jax

from .._versions import check_version as _check_version

_check_version(_jax)

from .._api import backward as _backward
from .._api import cache as _cache
from .._api import decode as _decode
from .._api import forward as _forward
from .._api import merge as _merge
from .._api import mla as _mla
from .._api import rotary as _rotary
from .._api import sparse as _sparse
from .._api import sparse_backward as _sparse_backward
from . import nsa
from ._calls import through_xla as _through_xla
from ._dot_product import dot_product_attention
from ._flax import flax_attention
from ._segments import segment_ranges

__all__ = [
    "append_kv",
    "apply_rotary",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "attention_with_kvcache",
    "dot_product_attention",
    "flax_attention",
    "merge_states",
    "mla_decode",
    "nsa",
    "segment_ranges",
    "selected_attention",
    "selected_attention_backward",
    "sparse_mla",
    "store_kv",
]

attention = _through_xla(_forward.attention)
attention_varlen = _through_xla(_forward.attention_varlen)
attention_backward = _through_xla(_backward.attention_backward)
attention_varlen_backward = _through_xla(_backward.attention_varlen_backward)
attention_with_kvcache = _through_xla(_decode.attention_with_kvcache)
append_kv = _through_xla(_cache.append_kv)
store_kv = _through_xla(_cache.store_kv)
apply_rotary = _through_xla(_rotary.apply_rotary)
merge_states = _through_xla(_merge.merge_states)
mla_decode = _through_xla(_mla.mla_decode)
sparse_mla = _through_xla(_mla.sparse_mla)
selected_attention = _through_xla(_sparse.selected_attention)
selected_attention_backward = _through_xla(_sparse_backward.selected_attention_backward)
