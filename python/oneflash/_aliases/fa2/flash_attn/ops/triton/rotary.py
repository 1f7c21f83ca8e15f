"""Rotary position embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from oneflash._arrays import require_torch
from oneflash._options import integer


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


def _positions(
    x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each row's position, and for packed rows whether it belongs to a sequence."""
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return rows + (offsets.reshape(-1, 1) if isinstance(offsets, Tensor) else offsets), None
    bounds = cu_seqlens.long().contiguous()
    sequence = torch.searchsorted(bounds[1:-1], rows, right=True)
    if isinstance(offsets, Tensor):
        offsets = offsets.expand(len(bounds) - 1)[sequence]
    return rows - bounds[sequence] + offsets, (bounds[0] <= rows) & (rows < bounds[-1])


def _angles(
    x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        end = offsets + x.shape[1]
        if offsets < 0 or end > len(cos):
            raise ValueError(
                f"cos has {len(cos)} rows, but positions {offsets} to {end} are needed"
            )
        return cos[offsets:end], sin[offsets:end]
    positions, inside = _positions(x, offsets, cu_seqlens)
    # Reading positions back would stall a GPU, so one outside the tables gives NaN.
    clamped = positions.clamp(0, len(cos) - 1)
    cos = cos[clamped].masked_fill((clamped != positions).unsqueeze(-1), torch.nan)
    sin = sin[clamped]
    if inside is None:
        return cos, sin
    return cos.masked_fill(~inside[:, None], 1), sin.masked_fill(~inside[:, None], 0)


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
    half = cos.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (t.to(wide).unsqueeze(-2) for t in _angles(x, cos, sin, offsets, cu_seqlens))
    if conjugate:
        sin = -sin
    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b = x[..., first], x[..., second]
    turned = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(a * sin, b, cos)
    out = x if inplace else x.clone()
    out[..., first], out[..., second] = turned
    return out
