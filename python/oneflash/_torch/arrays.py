"""torch as an array library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash import _abi
from oneflash._arrays import ArrayKind, Device, View, refuse_device, refuse_dtype

_DTYPES_BY_NAME = {name: getattr(torch, name) for name in _abi.DTYPES}
_IS_ROCM = bool(torch.version.hip)
_DTYPE_CODES = {dtype: _abi.DTYPES[name] for name, dtype in _DTYPES_BY_NAME.items()}


def _public_current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private getter builds no Stream object, which saves a few microseconds a call.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)


class TorchArrays(ArrayKind):
    description = "a torch tensor"

    def device(self, array: Tensor) -> Device:
        if array.is_cuda and not _IS_ROCM:
            index = array.get_device()
            return _abi.CUDA, index, _current_stream(index)
        if array.is_cpu:
            return _abi.CPU, torch.get_num_threads(), 0
        raise _abi.UnsupportedError(
            f"the tensors are on device {array.device}; oneflash runs on CPUs and NVIDIA GPUs"
        )

    def place(self, array: Tensor) -> torch.device:
        return array.device

    def view(self, name: str, array: Tensor, device: torch.device) -> View:
        if not isinstance(array, Tensor):
            self.refuse_kind(name, array)
        if array.device != device:
            refuse_device(name, array.device, device)
        code = _DTYPE_CODES.get(array.dtype) or refuse_dtype(name, array.dtype)
        try:
            return array.data_ptr(), code, array.shape, array.stride()
        except RuntimeError as error:
            raise TypeError(f"{name} must be an ordinary strided tensor: {error}") from None

    def dtype(self, name: str) -> Any:
        return _DTYPES_BY_NAME[name]

    def empty(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if dtype is like.dtype and shape:
            return like.new_empty(*shape)  # torch parses this form faster
        return like.new_empty(shape, dtype=dtype)

    def full(self, like: Tensor, count: int, value: int) -> Tensor:
        return like.new_full((count,), value, dtype=torch.int64)

    def draw_rng_state(self, like: Tensor) -> Tensor:
        # Drawn on the device, so that every replay of a CUDA graph gets a fresh one.
        return torch.randint(0, 2**62, (2,), dtype=torch.int64, device=like.device)

    def stack(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(arrays))

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()


TORCH = TorchArrays()
