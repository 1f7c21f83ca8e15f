"""Rotary position embedding as differentiable functions and a module.

Where a gradient is being tracked, the in-place forms return a new tensor and leave theirs alone.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn._constants import HoldsConstants
from flash_attn.ops.triton.rotary import apply_rotary, checked_rotation
from oneflash._options import key_heads_beside
from oneflash._torch.earlier_releases import Applies, also_takes
from oneflash._torch.layers.rotary import rotate


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`cos` and `sin` hold one row for each of x's, and may have a batch axis."""
    cos, sin = (
        (table.repeat_interleave(2, -1) if interleaved else table.tile(2)).unsqueeze(-2)
        for table in (cos, sin)
    )
    turning, rest = x.tensor_split([cos.shape[-1]], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, rest], -1)


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    inplace = inplace and not _is_tracked(x)
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _rotate_parts(
    x: Tensor,
    parts: tuple[Any, ...],
    tables: list[tuple[Tensor, Tensor]],
    offsets: int | Tensor,
    interleaved: bool,
) -> Tensor:
    """`parts` index x's third axis. The last is the values', and has no tables."""
    indices = [(slice(None), slice(None), part) for part in parts]
    rotations = [
        checked_rotation(x[index], cos, sin, offsets, None, interleaved)
        for index, (cos, sin) in zip(indices, tables)
    ]
    return rotate(x, list(zip(indices, [*rotations, None])), not _is_tracked(x))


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
    """qkv is (batch, rows, 3, heads, dim), or has all the heads of q, k and v on one axis."""
    parts: tuple[Any, ...] = 0, 1, slice(2, None)
    if qkv.ndim == 4:
        key_heads = key_heads_beside(num_heads_q, qkv.shape[2])
        k_start, v_start = qkv.shape[2] - 2 * key_heads, qkv.shape[2] - key_heads
        parts = slice(k_start), slice(k_start, v_start), slice(v_start, None)
    key_tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate_parts(qkv, parts, [(cos, sin), key_tables], seqlen_offsets, interleaved)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """kv is (batch, rows, 2, heads, dim)."""
    return _rotate_parts(kv, (0, slice(1, None)), [(cos, sin)], seqlen_offsets, interleaved)


class ApplyRotaryEmb(Applies):
    function = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_(Applies):
    function = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_(Applies):
    function = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(HoldsConstants):
    """Rotates queries and keys, with xPos decay if `scale_base` is given.

    Without `pos_idx_in_fp32`, the angles have the type that the module is cast to.
    Subclasses in other projects rely on the private names.
    """

    inv_freq: Tensor
    scale: Tensor | None
    _cast: Tensor
    pos_idx_in_fp32 = True
    _constants = ("inv_freq", "scale")

    @also_takes("scale_base pos_idx_in_fp32 device")
    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        # Where there are values. A subclass may compute them from tensors of its own.
        here = "cpu" if torch.empty(0, device=device).is_meta else device
        decay = None if scale_base is None else (self._pair_fractions(here) + 0.4) / 1.4
        self._hold("inv_freq", self._compute_inv_freq(here), device)
        self._hold("scale", decay, device)
        if not pos_idx_in_fp32:  # it carries no values, and only follows the casts
            self.register_buffer("_cast", torch.empty(0, dtype=torch.float32), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _pair_fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._pair_fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        old = self._cos_cached
        usable = old is not None and (old.device, old.dtype) == (device, dtype)
        may_be_saved = self.training or torch.is_grad_enabled()
        if usable and seqlen <= self._seq_len_cached and not (may_be_saved and old.is_inference()):
            return
        # Mixed precision may have rounded the frequencies too coarsely for long sequences.
        is_exact = self.inv_freq.dtype == torch.float32 and not self.inv_freq.is_meta
        frequencies = self.inv_freq if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        precision = self._cast.dtype if "_cast" in self._buffers else torch.float32
        angles = positions.to(precision) * frequencies.to(positions.device, precision)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(angles) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (cos / decay).to(dtype),
                (sin / decay).to(dtype),
            )
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen

    @also_takes("qkv seqlen_offset")
    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns qkv rotated. With `kv`, the first argument is q alone, and both are returned."""
        self._settle(qkv.device)
        if max_seqlen is None:
            furthest = seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = int(furthest) + max(x.shape[1] for x in (qkv, kv) if x is not None)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        key_tables = tables if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, *key_tables, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *key_tables, self.interleaved, seqlen_offset)
