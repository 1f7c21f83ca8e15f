"""Routes a call on torch tensors: to an operator, to autograd or straight to the library."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oneflash import _calls
from oneflash._calls import Arrays
from oneflash._options import Options
from oneflash._torch import operators
from oneflash._torch.arrays import TORCH
from oneflash._torch.derivatives import refuse_tangents
from oneflash._torch.plain import attend as attend_plainly

__all__ = ["attend", "attend_plainly", "autocast", "dropout_mask", "merge"]

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, names: tuple[str, ...], *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        arrays = dict(zip(names, tensors))
        out, lse = _calls.forward(TORCH, options, arrays)
        operators.save_call(ctx, options, arrays, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad[2:]
        return (None, None, *operators.differentiate_call(ctx, dout, dlse, ctx.names, needed))


def autocast(arrays: Arrays, is_cache: bool = False) -> Arrays:
    """Under autocast, gives float32 or mixed inputs one 16-bit type. A cache keeps its own."""
    device_type = "cuda" if arrays["q"].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return arrays
    names = [
        name
        for name in ("q", "k", "v", "qv", "k_new", "v_new")
        if isinstance(arrays.get(name), Tensor) and arrays[name].dtype in _CASTABLE
    ]
    dtypes = [arrays[name].dtype for name in names]
    if is_cache and "k" in names:
        dtype = arrays["k"].dtype
        names = [name for name in names if name not in ("k", "v")]
    elif all(other == dtypes[0] and other != torch.float32 for other in dtypes):
        return arrays
    else:
        dtype = torch.get_autocast_dtype(device_type)
    return {name: array.to(dtype) if name in names else array for name, array in arrays.items()}


def _needs_gradient(arrays: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if isinstance(array, Tensor) and array.requires_grad:
                return True
    return False


def attend(options: Options, arrays: Arrays, want_lse: bool = True) -> tuple[Tensor, Tensor]:
    refuse_tangents(arrays)
    if options.dropout and "rng_state" not in arrays:
        arrays = {**arrays, "rng_state": TORCH.draw_rng_state(arrays["q"])}
    differentiable = _needs_gradient(arrays.values())
    if differentiable and _needs_gradient([arrays.get("alibi_slopes")]):
        raise ValueError(
            "alibi_slopes requires a gradient, but gets none: detach it, or pass a learned bias "
            "as bias"
        )
    result: tuple[Tensor, Tensor]
    if operators.is_intercepted(arrays.values()):
        if "k_new" in arrays:
            with torch.no_grad():
                result = torch.ops.oneflash.append_and_forward(*operators.flatten(options, arrays))
        else:
            result = torch.ops.oneflash.forward(*operators.flatten(options, arrays))
    elif differentiable:
        result = Attention.apply(options, tuple(arrays), *arrays.values())
    else:
        result = _calls.forward(TORCH, options, arrays, want_lse)
    return result


def merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    arrays = {"outs": outs, "lses": lses}
    refuse_tangents(arrays)
    if _needs_gradient(arrays.values()) or operators.is_intercepted(arrays.values()):
        result: tuple[Tensor, Tensor] = torch.ops.oneflash.merge(outs, lses, dtype)
        return result
    return _calls.merge(TORCH, outs, lses, dtype)


def dropout_mask(rng_state: Tensor, shape: list[int], dropout: float) -> Tensor:
    keep: Tensor = torch.ops.oneflash.dropout_mask(rng_state, shape, dropout)
    return keep
