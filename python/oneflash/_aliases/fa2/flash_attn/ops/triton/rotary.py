"""Rotary position embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from oneflash._arrays import require_torch
from oneflash._options import integer
from oneflash._torch.layers.rotary import Rotation, rotate


def _checked_offsets(offsets: int | Tensor, batch: int) -> int | Tensor:
    if isinstance(offsets, (int, torch.SymInt)):
        return offsets
    if not isinstance(offsets, Tensor):
        return integer("seqlen_offsets", offsets)
    if offsets.is_floating_point():
        raise TypeError(f"seqlen_offsets has dtype {offsets.dtype}, but must hold integers")
    if offsets.numel() not in (1, batch):
        raise ValueError(f"seqlen_offsets has shape {tuple(offsets.shape)}, but must be ({batch},)")
    return offsets


def checked_rotation(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor,
    cu_seqlens: Tensor | None,
    interleaved: bool,
    conjugate: bool = False,
) -> Rotation:
    require_torch(x=x, cos=cos, sin=sin)
    if cu_seqlens is not None:
        require_torch(cu_seqlens=cu_seqlens)
    if not x.is_floating_point():
        raise TypeError(f"x has dtype {x.dtype}, but must hold floats")
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must have 4 axes, or 3 when cu_seqlens is given"
        )
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}, but must both be "
            f"(positions, at most {x.shape[-1] // 2})"
        )
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    offsets = _checked_offsets(seqlen_offsets, batch)
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        end = offsets + x.shape[1]
        if offsets < 0 or end > len(cos):
            raise ValueError(
                f"cos has {len(cos)} rows, but positions {offsets} to {end} are needed"
            )
    return Rotation(cos, sin, offsets, cu_seqlens, bool(interleaved), bool(conjugate))


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first 2 * cos.shape[1] features of x, in float32.

    x is (batch, rows, heads, dim), or with `cu_seqlens` (tokens, heads, dim). `conjugate` turns the
    other way.
    """
    rotation = checked_rotation(x, cos, sin, seqlen_offsets, cu_seqlens, interleaved, conjugate)
    return rotate(x, [(..., rotation)], inplace)
