"""Native Sparse Attention: the whole operator, and its pieces. See docs/sparse.md.

The selected branch by itself is `aot_attention.selected_attention`.
"""

from ._api.nsa import attention, compressed_attention, mean_pool, select_blocks

__all__ = ["attention", "compressed_attention", "mean_pool", "select_blocks"]
