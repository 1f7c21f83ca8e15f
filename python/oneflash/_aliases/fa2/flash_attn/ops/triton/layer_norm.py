"""Dropout, a residual sum and a layer or RMS norm, computed in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oneflash._arrays import require_torch
from oneflash._torch.earlier_releases import Applies, also_takes
from oneflash._torch.layers.norm import Norm, fits_kernel, normalise


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _check_dropout(share: float) -> None:
    if not 0 <= share < 1:
        raise ValueError(f"dropout_p is {share}, but must be at least 0 and below 1")


def _sum_dtype(x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    if residual is not None:
        return residual.dtype
    return torch.float32 if residual_in_fp32 else x.dtype


def _dropped(x: Tensor, share: float, keep: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    _check_dropout(share)
    if not share:
        return x, None
    keep = torch.rand_like(x) >= share if keep is None else keep
    return x * keep / (1 - share), keep


def _sum_with_torch(
    x: Tensor, x1: Tensor | None, residual: Tensor | None, rowscale: Tensor | None, dropout: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    total = _widened(x) if rowscale is None else _widened(x) * rowscale.reshape(*x.shape[:-1], 1)
    total, keep = _dropped(total, dropout)
    keep1 = None
    if x1 is not None:
        other, keep1 = _dropped(_widened(x1), dropout)
        total = total + other
    return total if residual is None else total + residual, keep, keep1


def _norm_with_torch(norm: Norm, total: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    function: Any = functional.rms_norm if norm.is_rms else functional.layer_norm
    normal: Tensor = function(total, total.shape[-1:], eps=norm.eps)
    value = normal * (_widened(weight) + norm.weight_shift if norm.weight_shift else weight)
    return value if bias is None else value + bias


def _delivered(value: Tensor, dtype: torch.dtype, destination: Tensor | None) -> Tensor:
    return value.to(dtype) if destination is None else destination.copy_(value)


@also_takes(
    "residual_in_fp32 is_rms_norm return_dropout_mask out residual_out",
    "residual eps dropout_p prenorm residual_in_fp32 is_rms_norm return_dropout_mask",
    "residual eps prenorm residual_in_fp32 is_rms_norm",
)
def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalises dropout(x * rowscale) + dropout(x1) + residual.

    Returns the result; then a second one under `weight1`; with `prenorm` the sum itself; and with
    `return_dropout_mask` the masks of x and x1. A single value is not wrapped in a tuple.
    """
    require_torch(x=x, weight=weight)
    _check_dropout(dropout_p)
    norm = Norm(
        bool(is_rms_norm),
        eps,
        float(zero_centered_weight),
        dropout_p,
        (out_dtype or x.dtype) if out is None else out.dtype,
        _sum_dtype(x, residual if residual_out is None else residual_out, residual_in_fp32),
        prenorm or residual_out is not None,
        return_dropout_mask,
    )
    inputs = x, residual, weight, bias, rowscale
    if x1 is None and weight1 is None and fits_kernel(norm, *inputs):
        (normal, total, keep), keep1 = normalise(norm, *inputs), None
    else:
        total, keep, keep1 = _sum_with_torch(x, x1, residual, rowscale, dropout_p)
        normal = _norm_with_torch(norm, total, weight, bias)
    results: list[Tensor | None] = [_delivered(normal, norm.out_dtype, out)]
    if weight1 is not None:
        results.append(_norm_with_torch(norm, total, weight1, bias1).to(out_dtype or x.dtype))
    if norm.returns_total:
        results += [_delivered(total, norm.total_dtype, residual_out)] * prenorm
    if return_dropout_mask:
        results += [keep, keep1]
    return results[0] if len(results) == 1 else tuple(results)


@also_takes(
    "residual_in_fp32 return_dropout_mask out residual_out",
    "residual eps dropout_p prenorm residual_in_fp32 return_dropout_mask",
    "residual prenorm residual_in_fp32 eps",
)
def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    return layer_norm_fn(
        x,
        weight,
        bias,
        residual,
        x1,
        weight1,
        bias1,
        eps,
        dropout_p,
        rowscale,
        prenorm,
        residual_in_fp32,
        zero_centered_weight,
        True,
        return_dropout_mask,
        out_dtype,
        out,
        residual_out,
    )


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    normal, total = layer_norm_fn(
        x,
        norm_weight,
        norm_bias,
        residual,
        eps=eps,
        prenorm=True,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
    )
    bias = None if linear_bias is None else linear_bias.to(normal.dtype)
    out = functional.linear(normal, linear_weight.to(normal.dtype), bias)
    return (out, total) if prenorm else out


def _reference(is_rms_norm: bool) -> Callable[..., Any]:
    @also_takes(
        "prenorm dropout_mask dropout_mask1 upcast",
        "residual eps dropout_p prenorm dropout_mask upcast",
        "residual eps prenorm upcast",
    )
    def reference(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        x1: Tensor | None = None,
        weight1: Tensor | None = None,
        bias1: Tensor | None = None,
        eps: float = 1e-6,
        dropout_p: float = 0.0,
        rowscale: Tensor | None = None,
        prenorm: bool = False,
        zero_centered_weight: bool = False,
        dropout_mask: Tensor | None = None,
        dropout_mask1: Tensor | None = None,
        upcast: bool = False,
    ) -> Any:
        """layer_norm_fn under given dropout masks. Without `upcast`, the sum has x's type."""
        total = x.float() if upcast else x
        total = total if rowscale is None else total * rowscale[..., None]
        total, _ = _dropped(total, dropout_p, dropout_mask)
        if x1 is not None:
            total = total + _dropped(x1.to(total.dtype), dropout_p, dropout_mask1)[0]
        if residual is not None:
            total = (total + residual).to(total.dtype)
        return layer_norm_fn(
            total,
            weight,
            bias,
            weight1=weight1,
            bias1=bias1,
            eps=eps,
            prenorm=prenorm,
            zero_centered_weight=zero_centered_weight,
            is_rms_norm=is_rms_norm,
            out_dtype=x.dtype,
        )

    return reference


layer_norm_ref, rms_norm_ref = _reference(False), _reference(True)


class LayerNormFn(Applies):
    function = staticmethod(layer_norm_fn)


class LayerNormLinearFn(Applies):
    function = staticmethod(layer_norm_linear_fn)


class RMSNorm(torch.nn.Module):
    @also_takes("dropout_p device dtype", "eps device dtype")
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return rms_norm_fn(
            x,
            self.weight,
            None,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
            zero_centered_weight=self.zero_centered_weight,
        )
