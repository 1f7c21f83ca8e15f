"""GPU kernels for the layers that flash-attn ships beside attention: see src/core/layers.h.

They take ordinary eager calls. For any other, each layer has the same in torch's operations, which
torch.compile fuses by itself.
"""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from oneflash import _abi
from oneflash._torch.arrays import TORCH, are_plain
from oneflash._torch.direct import is_traced
from oneflash._torch.handover import device_reason

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INDICES = (torch.int32, torch.int64)
_DEVICE = struct.Struct("iiP")
_ABSENT = (0,) * 6


def can_launch(first: Tensor, *others: Any) -> bool:
    """Whether the kernels can reach these tensors. Any that is no tensor is passed over."""
    if is_traced() or forward_ad._current_level >= 0:
        return False
    tensors = [first, *(each for each in others if isinstance(each, Tensor))]
    device = first.device
    return (
        are_plain(tensors)
        and all(each.device == device and each.numel() for each in tensors)
        and not device_reason(device)
        and TORCH.device(first)[0] == _abi.CUDA
    )


def rows_of(x: Tensor | None) -> tuple[int, ...]:
    """The Tensor of a matrix, or of a vector with an element for each row."""
    return _ABSENT if x is None else (x.data_ptr(), 0, x.stride(0), 0, 1, TORCH.code("", x.dtype))


def row_of(x: Tensor | None) -> tuple[int, ...]:
    """The Tensor of a vector that all rows share."""
    return _ABSENT if x is None else (x.data_ptr(), 0, 0, 0, 1, TORCH.code("", x.dtype))


def indices_of(x: Tensor | None) -> tuple[int, ...]:
    """The IndexArray of a vector, or of a single value for all."""
    if x is None:
        return _ABSENT[:4]
    return x.data_ptr(), x.stride(0) if x.numel() > 1 else 0, 0, TORCH.code("", x.dtype)


def with_adjacent_columns(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def may_overlap_itself(x: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(x.stride(), x.shape)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


class Layer:
    """`number` is its value of enum Layer. Its struct has tensors, index arrays, then scalars."""

    def __init__(self, number: int, tensors: int, index_arrays: int, scalars: str) -> None:
        self.number = number
        self.layout = struct.Struct("6q" * tensors + "4q" * index_arrays + scalars + "0q")

    def launch(self, like: Tensor, *fields: float) -> None:
        problem, device = self.layout.pack(*fields), _DEVICE.pack(*TORCH.device(like))
        if status := _abi.library.oneflash_private_layer(
            self.number, problem, len(problem), device
        ):
            _abi.fail(status)
