"""What a program can tell of the kernel that torch would have chosen for a call."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from oneflash._arrays import Arrays
from oneflash._torch import dispatch

Order = tuple[int, ...]  # of (batch, heads, rows, dim) in memory, outermost first
HEADS_FIRST: Order = (0, 1, 2, 3)
ROWS_FIRST: Order = (0, 2, 1, 3)


class Kernel(enum.IntEnum):
    """The values of torch's SDPBackend."""

    NONE = -1
    MATH = 0
    FLASH = 1
    EFFICIENT = 2
    CUDNN = 3


def order_of(strides: Sequence[Any]) -> Order:
    return (*sorted(range(3), key=lambda axis: -strides[axis]), 3)


def strides_in(order: Order, shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def _order_like(x: Tensor) -> Order:
    strides = x.stride()
    return order_of(torch.empty_like(x).stride() if 0 in strides else strides)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For asking torch a question, out of sight of modes and transforms."""
    with temporarily_clear_interpreter_stack(), _disable_current_modes():
        yield


@functools.cache
@unobserved()
def _cpu_flash_follows_query() -> bool:
    """Older releases of torch always put rows first."""
    x = torch.zeros(1, 2, 2, 1, dtype=torch.float32, device="cpu")
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return bool(operator._op_dk(torch._C.DispatchKey.CPU, x, x, x)[0].is_contiguous())


def out_order(kernel: Kernel, q: Tensor) -> Order:
    if kernel == Kernel.FLASH and q.is_cpu and not _cpu_flash_follows_query():
        return ROWS_FIRST
    if kernel == Kernel.MATH or (kernel == Kernel.FLASH and q.is_cuda and q.shape[3] % 8):
        return HEADS_FIRST  # torch pads a copy of such a query
    return ROWS_FIRST if kernel == Kernel.EFFICIENT else _order_like(q)


def gradient_order(kernel: Kernel, x: Tensor) -> Order:
    if kernel == Kernel.EFFICIENT or (kernel == Kernel.FLASH and x.is_cpu):
        return ROWS_FIRST
    return out_order(kernel, x)


def imitate(kernel: Kernel, arrays: Arrays, is_differentiated: bool) -> dispatch.Imitation:
    q, v = arrays["q"], arrays["v"]
    out_strides = (("out", strides_in(out_order(kernel, q), (*q.shape[:3], v.shape[3]))),)
    if not is_differentiated:
        return dispatch.Imitation(out_strides)
    inputs = [(name, arrays[name]) for name in "qkv"]
    return dispatch.Imitation(
        out_strides,
        tuple(("d" + name, strides_in(gradient_order(kernel, x), x.shape)) for name, x in inputs),
    )


def unsaved(kernel: Kernel, tensors: Sequence[Tensor]) -> range:
    """Which of query, key, value and mask torch's backward would not need.

    A program may overwrite those, or have made them in inference mode, so ours needs copies.
    """
    query, last = tensors[0], tensors[-1]
    pads_heads = kernel == Kernel.FLASH and query.is_cuda and query.shape[-1] % 8
    if kernel == Kernel.MATH or pads_heads:
        return range(len(tensors))
    *outer, inner = last.stride() or (1,)
    pads_mask = kernel == Kernel.EFFICIENT and (inner != 1 or any(x % 8 for x in outer))
    return range(3, len(tensors) if last.dtype == torch.bool or pads_mask else 3)


def copy_to_save(x: Tensor, is_mask: bool) -> Tensor:
    if is_mask and not x.requires_grad and 0 in x.stride():  # keep it as small as it was
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return x.clone(memory_format=torch.contiguous_format)
