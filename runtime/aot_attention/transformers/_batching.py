"""Continuous batching, as in `generate_batch`: one row holds all the requests.

It runs under a second name, which has no mask function: the offsets say all there is to say.
"""

from functools import cache, wraps
from typing import Any

import torch
from transformers import AttentionInterface

from .._errors import InvalidArgument
from . import _attention


def register_batching(name: str) -> None:
    """Earlier versions put `paged|` before any name. Later ones take only names of their own."""
    if "paged|sdpa" in AttentionInterface():
        AttentionInterface.register(f"paged|{name}", attend_paged)
    else:  # The model updates the cache itself.
        AttentionInterface.register(f"{name}_paged", _attention.attend)
        _admit(name, f"{name}_paged")


@cache
def _admit(name: str, paged_name: str) -> None:
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @wraps(switch)
    def switch_to_cb_friendly_attn(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation == name:
            model.set_attn_implementation(paged_name)
            manager._original_attn_impl = name  # which it restores when it stops
        elif model.config._attn_implementation != paged_name:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn


def attend_paged(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    cache: Any = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Stores the new keys in the cache, which gathers those of each request."""
    if cache is None:
        raise InvalidArgument(
            "'paged|aot_attention' is for generate_batch, which gives it a cache: "
            "use 'aot_attention' for other calls"
        )
    k, v = cache.update(key, value, module.layer_idx, options["read_index"], options["write_index"])
    width = cache.sliding_windows[module.layer_idx]  # 1 stands for no window.
    if isinstance(offsets := options["cu_seq_lens_k"], dict):
        options["cu_seq_lens_k"] = offsets["full_attention" if width == 1 else "sliding_attention"]
    options |= {"is_causal": True, "sliding_window": None if width == 1 else width}
    k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    return _attention.attend(module, query, k, v, attention_mask, dropout, scaling, **options)
