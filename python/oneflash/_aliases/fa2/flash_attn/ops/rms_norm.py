"""ops.layer_norm, without the centring."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flash_attn.ops.layer_norm import _dropout_add_norm, _dropout_add_two_norms, _DropoutAddNorm
from flash_attn.ops.triton import layer_norm


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Any:
    return layer_norm.rms_norm_fn(x, weight, None, eps=epsilon)


def dropout_add_rms_norm(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    inputs = x0, residual, weight, bias, dropout_p, epsilon, layerscale
    return _dropout_add_norm(
        True, *inputs, prenorm, residual_in_fp32, return_dropout_mask, rowscale
    )


def dropout_add_rms_norm_subset(
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: int = 0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    inputs = x0, residual, weight, bias, dropout_p, epsilon, layerscale
    flags = prenorm, residual_in_fp32, return_dropout_mask
    subsets = x0_subset, out_subset, rowscale_const, out_numrows
    return _dropout_add_norm(True, *(*inputs, *flags, None, *subsets))


def dropout_add_rms_norm_parallel_residual(
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    inputs = x0, x1, residual, weight0, bias0, weight1, bias1, dropout_p, epsilon
    return _dropout_add_two_norms(True, *inputs, prenorm, residual_in_fp32, return_dropout_mask)


class RMSNorm(layer_norm.RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(_DropoutAddNorm):
    _is_rms_norm = True
