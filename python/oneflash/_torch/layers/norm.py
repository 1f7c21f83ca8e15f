"""Dropout, a residual sum and a layer or RMS norm, in one kernel for each pass."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneflash import _abi
from oneflash._torch import layers
from oneflash._torch.arrays import TORCH

_KERNEL = layers.Layer(2, 12, 1, "4i3f")
_TENSORS = "x residual total out weight bias rowscale stats keep dtotal dweight dbias".split()
_MOST_COLUMNS = 8192  # that a thread block holds


class Norm(NamedTuple):
    """See NormProblem in src/core/layers.h."""

    is_rms: bool
    eps: float
    weight_shift: float
    dropout: float
    out_dtype: torch.dtype
    total_dtype: torch.dtype
    returns_total: bool
    returns_keep: bool


def fits_kernel(
    norm: Norm,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rowscale: Tensor | None,
) -> bool:
    tensors = [each for each in (x, residual, weight, bias, rowscale) if each is not None]
    return (
        layers.can_launch(*tensors)
        and all(isinstance(each, Tensor) and each.dtype in layers.FLOATS for each in tensors)
        and norm.out_dtype in layers.FLOATS
        and x.ndim > 0
        and x.shape[-1] <= _MOST_COLUMNS
        and x.numel() // x.shape[-1] < 2**30
        and weight.shape == x.shape[-1:]
        and (bias is None or bias.shape == weight.shape)
        and (residual is None or residual.shape == x.shape)
        and (rowscale is None or not rowscale.requires_grad)
    )


def _launch(norm: Norm, rng_state: Tensor | None, **tensors: Any) -> None:
    """Every tensor but weight, bias and rowscale is a matrix."""
    fields: list[int] = []
    for name in _TENSORS:
        describe = layers.row_of if name in ("weight", "bias") else layers.rows_of
        fields += describe(tensors.get(name))
    out, partials = tensors["out"], tensors.get("dweight")
    sizes = (*out.shape, 0 if partials is None else partials.shape[0])
    _KERNEL.launch(out, *fields, *layers.indices_of(rng_state), *sizes, *norm[:4])


def _matrix(x: Tensor | None) -> Any:
    return None if x is None else layers.with_adjacent_columns(x.reshape(-1, x.shape[-1]))


def _vector(x: Tensor | None) -> Any:
    return None if x is None else layers.with_adjacent_columns(x)


@functools.cache
def _multiprocessors(device_index: int) -> int:
    return int(_abi.describe(True)["cuda"]["devices"][device_index]["multiprocessors"])


def _partials(x: Tensor) -> int:
    """As many rows as the GPU takes at once, each of which sums a part of dweight."""
    columns = x.shape[-1]
    held = -(-columns // 512) * 512 if columns > 512 else 1 << (max(columns, 16) - 1).bit_length()
    at_once = _multiprocessors(TORCH.device(x)[1]) * (_MOST_COLUMNS // held)
    return min(x.numel() // columns, at_once)


def _forward(
    norm: Norm, rng_state: Tensor | None, is_tracked: bool, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Returns out, total, keep and stats. total is None where it is x, or nothing needs it."""
    x, residual, weight, bias, rowscale = inputs
    is_x = residual is None and rowscale is None and not norm.dropout
    converts = norm.returns_total and norm.total_dtype != x.dtype
    stores_total = converts if is_x else norm.returns_total or is_tracked
    out = x.new_empty(x.shape, dtype=norm.out_dtype)
    total = x.new_empty(x.shape, dtype=norm.total_dtype) if stores_total else None
    keep = x.new_ones(x.shape, dtype=torch.bool) if norm.returns_keep and norm.dropout else None
    stats = x.new_empty((x.numel() // x.shape[-1], 2), dtype=torch.float32) if is_tracked else None
    matrices = {"x": x, "residual": residual, "total": total, "out": out, "keep": keep}
    _launch(
        norm,
        rng_state,
        **{name: _matrix(each) for name, each in matrices.items()},
        weight=_vector(weight),
        bias=_vector(bias),
        rowscale=rowscale,
        stats=stats,
    )
    return out, total, keep, stats


def _backward_with_torch(ctx: Any, dout: Tensor, dtotal: Tensor | None) -> tuple[Any, ...]:
    """For higher derivatives and batched gradients."""
    norm = ctx.norm
    total, weight, rowscale, rng_state, _ = ctx.saved_tensors
    centred, dout = total.float(), dout.float()
    g = dout * (weight.float() + norm.weight_shift)
    if not norm.is_rms:
        centred = centred - centred.mean(-1, keepdim=True)
    rstd = (centred.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    normal = centred * rstd
    along = normal * (g * normal).mean(-1, keepdim=True)
    dresidual = rstd * (g - along if norm.is_rms else g - along - g.mean(-1, keepdim=True))
    dx = dresidual = dresidual if dtotal is None else dresidual + dtotal
    if rowscale is not None:
        dx = dx * rowscale.view(*total.shape[:-1], 1)
    if norm.dropout:
        with torch._C._DisableFuncTorch():
            again = (total.detach(), None, weight.detach(), None, None)
            keep = _forward(norm._replace(returns_keep=True), rng_state, False, again)[2]
        dx = dx * keep / (1 - norm.dropout)
    return dx, dresidual, (dout * normal).sum_to_size(weight.shape), dout.sum_to_size(weight.shape)


def _backward(ctx: Any, dout: Tensor, dtotal: Tensor | None) -> tuple[Any, ...]:
    norm = ctx.norm
    total, weight, rowscale, rng_state, stats = ctx.saved_tensors
    wants_dresidual, _, wants_dbias = ctx.needs_input_grad[2:5]
    dx = total.new_empty(total.shape, dtype=ctx.x_dtype)
    is_alike = rowscale is None and not norm.dropout and dx.dtype == total.dtype
    dresidual = total.new_empty(total.shape) if wants_dresidual and not is_alike else None
    parts = stats.new_empty((1 + wants_dbias, _partials(total), total.shape[-1]))
    matrices = {"x": dx, "residual": dresidual, "total": total, "out": dout, "dtotal": dtotal}
    _launch(
        norm,
        rng_state,
        **{name: _matrix(each) for name, each in matrices.items()},
        weight=_vector(weight),
        rowscale=rowscale,
        stats=stats,
        dweight=parts[0],
        dbias=parts[1] if wants_dbias else None,
    )
    sums = parts.sum(1)
    return dx, dx if is_alike else dresidual, sums[0], sums[-1]


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, *inputs: Any) -> tuple[Any, ...]:
        x, _, weight, _, rowscale, rng_state = inputs
        out, total, keep, stats = _forward(norm, rng_state, True, inputs[:5])
        ctx.save_for_backward(x if total is None else total, weight, rowscale, rng_state, stats)
        ctx.norm, ctx.x_dtype = norm, x.dtype
        ctx.set_materialize_grads(False)
        return out, total, keep

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dtotal: Any, _: Any) -> tuple[Any, ...]:
        if dout is None and dtotal is None:
            return (None,) * 7
        dout = torch.zeros_like(dtotal) if dout is None else dout
        is_plain = not torch.is_grad_enabled() and layers.can_launch(dout, dtotal)
        found = (_backward if is_plain else _backward_with_torch)(ctx, dout, dtotal)
        wanted = ctx.needs_input_grad[1:5]
        return None, *(each if wish else None for each, wish in zip(found, wanted)), None, None


def normalise(
    norm: Norm,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    rowscale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns out, total and the dropout mask, of which the last two count only if asked for."""
    if rowscale is not None:
        rowscale = rowscale.reshape(x.numel() // x.shape[-1])
    inputs = x, residual, weight, bias, rowscale
    rng_state = TORCH.draw_rng_state(x) if norm.dropout else None
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        out, total, keep = _Normalise.apply(norm, *inputs, rng_state)
    else:
        out, total, keep, _ = _forward(norm, rng_state, False, inputs)
    return out, x if total is None else total, keep
