"""`aot_attention.nsa` for JAX."""

from .._api import nsa as _api
from ._calls import through_xla as _through_xla

__all__ = ["attention", "compressed_attention", "mean_pool", "select_blocks"]

attention = _through_xla(_api.attention)
compressed_attention = _through_xla(_api.compressed_attention)
mean_pool = _through_xla(_api.mean_pool)
select_blocks = _through_xla(_api.select_blocks)
