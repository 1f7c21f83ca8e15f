"""The older interface to dropout, a residual sum and a norm. ops.triton.layer_norm does the work.

Each function returns the normalised sum; with `prenorm` also the sum itself; and with
`return_dropout_mask` also uint8 masks of what was kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flash_attn.ops.triton.layer_norm import _dropped, _sum_dtype, _widened, layer_norm_fn
from oneflash._torch.earlier_releases import Applies


def _as_bytes(keep: Tensor | None, like: Tensor) -> Tensor:
    return torch.ones_like(like, dtype=torch.uint8) if keep is None else keep.to(torch.uint8)


def _results(normals: list[Any], total: Tensor | None, masks: list[Tensor]) -> Any:
    results = [*normals, *([] if total is None else [total]), *masks]
    return results[0] if len(results) == 1 else tuple(results)


def _dropout_add_norm(
    is_rms_norm: bool,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None,
    prenorm: bool,
    residual_in_fp32: bool,
    return_dropout_mask: bool,
    rowscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: int = 0,
) -> Any:
    """A subset gives each row of the sum its row in x0 or in the result, from 1; 0 is none."""
    x, keep = x0, None
    if layerscale is not None or x0_subset is not None:
        (x, keep), dropout_p = _dropped(_widened(x0), dropout_p), 0.0
    if layerscale is not None:
        x = x * layerscale
    if x0_subset is not None:
        rows = x.flatten(0, -2) * rowscale_const
        x = torch.cat([rows.new_zeros(1, rows.shape[1]), rows])[x0_subset.long().flatten()]
        x = x.view(-1, *x0.shape[1:])
    results = layer_norm_fn(
        x,
        weight,
        bias,
        None if residual is None else residual.reshape(x.shape),
        eps=epsilon,
        dropout_p=dropout_p,
        rowscale=rowscale,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
        return_dropout_mask=return_dropout_mask,
        out_dtype=x0.dtype,
    )
    normal, *rest = results if isinstance(results, tuple) else (results,)
    if return_dropout_mask and dropout_p:
        keep = rest[-2]
    if out_subset is not None:
        rows = normal.new_zeros(out_numrows + 1, normal.shape[-1])
        rows = rows.index_add(0, out_subset.long().flatten(), normal.flatten(0, -2))
        normal = rows[1:].view(-1, *x0.shape[1:])
    total = rest[0].to(_sum_dtype(x0, residual, residual_in_fp32)) if prenorm else None
    return _results([normal], total, [_as_bytes(keep, x0)] if return_dropout_mask else [])


def _dropout_add_two_norms(
    is_rms_norm: bool,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool,
    residual_in_fp32: bool,
    return_dropout_mask: bool,
) -> Any:
    *normals, total, keep0, keep1 = layer_norm_fn(
        x0,
        weight0,
        bias0,
        residual,
        x1,
        weight1,
        bias1,
        epsilon,
        dropout_p,
        prenorm=True,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
        return_dropout_mask=True,
    )
    masks = [_as_bytes(keep, x0) for keep in (keep0, keep1) if return_dropout_mask]
    return _results([*normals, None][:2], total if prenorm else None, masks)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Any:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


def dropout_add_layer_norm(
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
        False, *inputs, prenorm, residual_in_fp32, return_dropout_mask, rowscale
    )


def dropout_add_layer_norm_subset(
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
    return _dropout_add_norm(False, *(*inputs, *flags, None, *subsets))


def dropout_add_layer_norm_parallel_residual(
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
    return _dropout_add_two_norms(False, *inputs, prenorm, residual_in_fp32, return_dropout_mask)


def _flags(given: Sequence[Any]) -> tuple[Any, ...]:
    """Whether it is an RMS norm, then the other flags, from the order that the classes take."""
    residual_in_fp32, prenorm, is_rms_norm, return_mask = [*given] + [False] * (4 - len(given))
    return is_rms_norm, prenorm, residual_in_fp32, return_mask


class DropoutAddLayerNormFn(Applies):
    @staticmethod
    def function(*args: Any) -> Any:
        (rowscale, layerscale, *settings), (is_rms_norm, *flags) = args[4:8], _flags(args[8:])
        return _dropout_add_norm(*(is_rms_norm, *args[:4], *settings, layerscale, *flags, rowscale))


class DropoutAddLayerNormSubsetFn(Applies):
    @staticmethod
    def function(*args: Any) -> Any:
        is_rms_norm, *flags = _flags(args[11:])
        inputs, subsets = (*args[:4], *args[7:9], args[4]), (*args[5:7], *args[9:11])
        arguments: list[Any] = [is_rms_norm, *inputs, *flags, None, *subsets]
        return _dropout_add_norm(*arguments)


class DropoutAddLayerNormParallelResidualFn(Applies):
    @staticmethod
    def function(*args: Any) -> Any:
        is_rms_norm, *flags = _flags(args[9:])
        return _dropout_add_two_norms(*(is_rms_norm, *args[:9], *flags))


class _DropoutAddNorm(nn.Module):
    bias: Tensor | None
    _is_rms_norm: bool

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        bias = None if self._is_rms_norm else nn.Parameter(torch.empty_like(self.weight))
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        return layer_norm_fn(
            x0,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.p if self.training else 0.0,
            prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
            is_rms_norm=self._is_rms_norm,
        )


class DropoutAddLayerNorm(_DropoutAddNorm):
    _is_rms_norm = False
