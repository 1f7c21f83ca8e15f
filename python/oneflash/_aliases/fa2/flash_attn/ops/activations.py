"""Activations. Each `_bwd` form takes the incoming gradient and returns the input's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oneflash._torch.earlier_releases import Applies


def gelu_fwd(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def gelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    gradient: Tensor = torch.ops.aten.gelu_backward(g.to(x.dtype), x, approximate="tanh")
    return gradient


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(y + bias).to(y.dtype)


def bias_gelu_back(g: Tensor, y: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """y is (rows, features). Returns the gradients of y and of bias."""
    gradient = gelu_bwd(g, y + bias)
    return gradient.to(y.dtype), gradient.sum(0, dtype=bias.dtype)


def relu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return g.masked_fill(x < 0, 0).to(x.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive  # autocast would widen square()


def sqrelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return (x.relu() * g * 2).to(x.dtype)


def swiglu_fwd(x: Tensor, y: Tensor) -> Tensor:
    return functional.silu(x) * y


def swiglu_bwd(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(g, y)
    if torch.is_grad_enabled() and x.requires_grad:  # torch's fused form has no derivative
        share = x.sigmoid()
        return g * y * share * (1 + x * (1 - share)), swiglu_fwd(x, g)
    return torch.ops.aten.silu_backward(g * y, x.to(dtype)), swiglu_fwd(x, g)


class SwiGLUFunction(torch.autograd.Function):
    """Keeps only its inputs, where autograd would also keep silu(x)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        return swiglu_fwd(x, y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, y = ctx.saved_tensors
        return swiglu_bwd(x, y, gradient)


class GeLUFunction(Applies):
    function = staticmethod(bias_gelu)


class FastGeLUFunction(Applies):
    function = staticmethod(gelu_fwd)


swiglu = SwiGLUFunction.apply
bias_gelu_impl = bias_gelu
fast_gelu_impl = gelu_fwd
