"""`flash_attn.layers.rotary`."""

from typing import Any

import torch
from torch import Tensor

from ...._errors import InvalidArgument
from ..ops.triton.rotary import apply_rotary
from ..ops.triton.rotary import rotate_with_torch as apply_rotary_emb_torch

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair (a, b) into (-b, a)."""
    axis, sizes = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x.unflatten(-1, sizes).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Any:
    """Rotates x. As in the original, the tables get no gradient."""
    tables = cos.detach(), sin.detach()
    own = _writable(x) if inplace else x
    out = apply_rotary(own, *tables, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)
    return out if own is x else _written_back(x, out)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates the queries and keys in place.

    qkv is (batch, seqlen, 3, heads, dim), or (batch, seqlen, num_heads_q + 2 kv_heads, dim).
    """
    q: Any = 0
    k: Any = 1
    if qkv.ndim != 5:
        if num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
            raise InvalidArgument(
                f"qkv has shape {tuple(qkv.shape)}, so num_heads_q must be given, and leave as "
                f"many heads for the keys as for the values, but it is {num_heads_q}"
            )
        q, k = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    key_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    own = _writable(qkv)
    apply_rotary_emb(own[:, :, q], cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(own[:, :, k], *key_tables, interleaved, True, seqlen_offsets)
    return _written_back(qkv, own)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the keys of (batch, seqlen, 2, kv_heads, dim) in place."""
    own = _writable(kv)
    apply_rotary_emb(own[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return _written_back(kv, own)


def _writable(x: Tensor) -> Tensor:
    """A copy if autograd forbids writing x, which the original does behind its back."""
    root = x if x._base is None else x._base
    return x.clone() if torch.is_grad_enabled() and root.requires_grad and root.is_leaf else x


def _written_back(x: Tensor, result: Tensor) -> Tensor:
    if result is not x:
        with torch.no_grad():
            x.copy_(result)
    return result


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Keeps the tables, and rotates in place. With `scale_base` it is xPos.

    The private names are the original's too, since models subclass it and read them.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """With `kv`, the first argument is only the queries, and both are returned."""
        if max_seqlen is None:  # The host waits for a tensor's largest offset.
            farthest = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = qkv.shape[1] + int(farthest)
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        key_tables = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, *key_tables, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *key_tables, self.interleaved, seqlen_offset)

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Any:
        return 1.0 / self.base ** self._fractions(device)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        kept = self._cos_cached
        is_current = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        if (
            is_current
            and seqlen <= self._seq_len_cached
            and not (self.training and kept.is_inference())
        ):
            return
        self._seq_len_cached = seqlen
        # A model that was cast to 16 bits has rounded its frequencies too coarsely.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None:
            decay = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / decay).to(dtype),
                (sin / decay).to(dtype),
            )
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
