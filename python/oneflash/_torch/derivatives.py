"""Refuses the derivatives that oneflash lacks, which torch would silently take for zero."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from oneflash._abi import UnsupportedError
from oneflash._arrays import Arrays

Gradients = tuple[Tensor, ...]


def in_forward_mode() -> bool:
    """Whether forward_ad.dual_level or torch.func.jvp is at work."""
    return forward_ad._current_level >= 0


def has_tangent(value: object) -> bool:
    return (
        in_forward_mode()
        and isinstance(value, Tensor)
        and forward_ad.unpack_dual(value).tangent is not None
    )


def refuse_tangents(arrays: Arrays) -> None:
    if in_forward_mode():
        for name, array in arrays.items():
            if has_tangent(array):
                raise UnsupportedError(
                    f"{name} has a tangent, but oneflash has no forward-mode derivative (jvp): "
                    "use backward or torch.autograd.grad"
                )


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Gradients], *sources: Tensor) -> Gradients:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError(
            "oneflash cannot differentiate twice: detach the gradients that came through it"
        )


def first_order(compute: Callable[[], Gradients], sources: Iterable[Tensor]) -> Gradients:
    """The gradients that `compute` makes from `sources`. Differentiating them raises.

    torch's once_differentiable looks only at the incoming gradient, and not at saved tensors.
    """
    if not torch.is_grad_enabled():  # as in any backward without create_graph
        return compute()
    gradients: Gradients = _FirstOrder.apply(compute, *sources)
    return gradients
