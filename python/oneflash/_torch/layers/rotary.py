"""Rotary position embedding, of a whole tensor or of parts of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneflash._torch import layers
from oneflash._torch.arrays import TORCH, mark_written

_KERNEL = layers.Layer(0, 4, 2, "9if")


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    offsets: int | Tensor  # one, or one for each sequence
    cu_seqlens: Tensor | None
    interleaved: bool
    conjugate: bool


# An index of each part, and how it turns. Together they cover the tensor; None leaves one as it is.
Parts = Sequence[tuple[Any, "Rotation | None"]]


def _positions(x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor | None]:
    """Each row's position, and for packed rows whether it belongs to a sequence."""
    offsets = rotation.offsets
    rows = torch.arange(x.shape[-3], device=x.device)
    if rotation.cu_seqlens is None:
        return rows + (offsets.reshape(-1, 1) if isinstance(offsets, Tensor) else offsets), None
    bounds = rotation.cu_seqlens.long().contiguous()
    sequence = torch.searchsorted(bounds[1:-1], rows, right=True)
    if isinstance(offsets, Tensor):
        offsets = offsets.expand(len(bounds) - 1)[sequence]
    return rows - bounds[sequence] + offsets, (bounds[0] <= rows) & (rows < bounds[-1])


def _angles(x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
    cos, sin, offsets, cu_seqlens, *_ = rotation
    if cu_seqlens is None and not isinstance(offsets, Tensor):
        return cos[offsets : offsets + x.shape[1]], sin[offsets : offsets + x.shape[1]]
    positions, inside = _positions(x, rotation)
    # Reading positions back would stall a GPU, so one outside the tables gives NaN.
    clamped = positions.clamp(0, len(cos) - 1)
    cos = cos[clamped].masked_fill((clamped != positions).unsqueeze(-1), torch.nan)
    sin = sin[clamped]
    if inside is None:
        return cos, sin
    return cos.masked_fill(~inside[:, None], 1), sin.masked_fill(~inside[:, None], 0)


def _turn_with_torch(x: Tensor, out: Tensor, rotation: Rotation) -> None:
    half = rotation.cos.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (t.to(wide).unsqueeze(-2) for t in _angles(x, rotation))
    if rotation.conjugate:
        sin = -sin
    first, second = slice(0, half), slice(half, 2 * half)
    if rotation.interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b = x[..., first], x[..., second]
    turned = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(a * sin, b, cos)
    out[..., first], out[..., second] = turned


def _fits_kernel(x: Tensor, rotation: Rotation) -> bool:
    cos, sin, offsets, cu_seqlens, *_ = rotation
    return (
        layers.can_launch(x, cos, sin, offsets, cu_seqlens)
        and all(each.dtype in layers.FLOATS for each in (x, cos, sin))
        and not (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
        and all(
            each.dtype in layers.INDICES and each.ndim < 2
            for each in (offsets, cu_seqlens)
            if isinstance(each, Tensor)
        )
        and (isinstance(offsets, Tensor) or abs(offsets) < 2**31)
        and x.numel() // x.shape[-1] * (x.shape[-1] // 16 + 2) < 2**30
    )


def _launch(x: Tensor, out: Tensor, rotation: Rotation) -> None:
    def heads_of(each: Tensor) -> tuple[int, ...]:
        return each.data_ptr(), *(0, *each.stride())[-4:], TORCH.code("x", each.dtype)

    cos, sin = map(layers.with_adjacent_columns, rotation[:2])
    offsets, cu_seqlens = rotation[2:4]
    shape = (1, *x.shape)[-4:]
    _KERNEL.launch(
        x,
        *heads_of(x),
        *heads_of(out),
        *layers.rows_of(cos),
        *layers.rows_of(sin),
        *layers.indices_of(cu_seqlens),
        *layers.indices_of(offsets if isinstance(offsets, Tensor) else None),
        0 if isinstance(offsets, Tensor) else offsets,
        shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1,
        *shape,
        cos.shape[1],
        cos.shape[0],
        rotation.interleaved,
        -1.0 if rotation.conjugate else 1.0,
    )


def _part(x: Tensor, index: Any) -> Tensor:
    return x if index is ... else x[index]


def _rotated(x: Tensor, parts: Parts) -> Tensor:
    x = layers.with_adjacent_columns(x)
    out = torch.empty_like(x)
    if out.stride(-1) != 1:
        out = x.new_empty(x.shape)
    for index, rotation in parts:
        if rotation is None:
            out[index] = x[index]
        else:
            _launch(_part(x, index), _part(out, index), rotation)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Parts) -> Tensor:
        ctx.parts = [(index, r and r._replace(conjugate=not r.conjugate)) for index, r in parts]
        # Only so that autograd notices if they are overwritten.
        tensors = (each for _, r in parts for each in r or () if isinstance(each, Tensor))
        ctx.save_for_backward(*(each for each in tensors if not each.is_inference()))
        return _rotated(x, parts)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return rotate(dout, ctx.parts, False), None


def rotate(x: Tensor, parts: Parts, inplace: bool) -> Tensor:
    """Each part is (batch, rows, heads, dim), or with `cu_seqlens` (tokens, heads, dim)."""
    turning = [(index, rotation) for index, rotation in parts if rotation is not None]
    if not all(_fits_kernel(_part(x, index), rotation) for index, rotation in turning):
        out = x if inplace else x.clone()
        for index, rotation in turning:
            _turn_with_torch(_part(x, index), _part(out, index), rotation)
        return out
    if x.requires_grad and torch.is_grad_enabled():
        out = _Rotate.apply(x, parts)
    elif inplace and x.stride(-1) == 1 and not layers.may_overlap_itself(x):
        for index, rotation in turning:
            _launch(_part(x, index), _part(x, index), rotation)
        mark_written([x])
        return x
    else:
        out = _rotated(x, parts)
    return x.copy_(out) if inplace else out
