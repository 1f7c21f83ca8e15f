"""torch as an array library."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from oneflash import _abi
from oneflash._arrays import (
    Allocator,
    ArrayKind,
    Arrays,
    Device,
    View,
    contiguous_strides,
    refuse_device,
    refuse_dtype,
)
from oneflash._errors import wrong

_DTYPES_BY_NAME = {name: getattr(torch, name) for name in _abi.DTYPES}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_IS_ROCM = bool(torch.version.hip)
_DTYPE_CODES = {dtype: _abi.DTYPES[name] for name, dtype in _DTYPES_BY_NAME.items()}


def _public_current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private getter builds no Stream object, which saves a few microseconds a call.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_current_stream)
# Inductor's allocators pass the dispatcher by, which halves the time of an allocation.
_empty_cpu = getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None)
_empty_cuda = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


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
        code = self.code(name, array.dtype)
        try:
            return array.data_ptr(), code, array.shape, array.stride()
        except RuntimeError as error:
            raise wrong(TypeError, name, f"must be an ordinary strided tensor: {error}") from None

    def dtype(self, name: str) -> Any:
        return _DTYPES_BY_NAME[name]

    def code(self, name: str, dtype: torch.dtype) -> int:
        return _DTYPE_CODES.get(dtype) or refuse_dtype(name, dtype)

    address = staticmethod(Tensor.data_ptr)  # type: ignore[assignment]

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        return self.allocator(like)(shape, contiguous_strides(shape), dtype)

    def allocator(self, like: Tensor) -> Allocator:
        """For real tensors only: no tracer sees it."""
        index = like.get_device()
        quick = _empty_cpu if index < 0 else index == torch._C._cuda_getDevice() and _empty_cuda
        return quick or (
            lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)
        )

    def borrow(self, like: Tensor, size: int, stream: int) -> tuple[Any, int]:
        """Bare memory takes half the time of a tensor."""
        if like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
            address = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
            return address, address
        return super().borrow(like, size, stream)

    def give_back(self, borrowed: Any) -> None:
        if type(borrowed) is int:
            torch._C._cuda_cudaCachingAllocator_raw_delete(borrowed)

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


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether all are ordinary tensors, whose values lie in memory as they are.

    Others are subclasses, meta tensors, vmap's batches, autograd's zeros, and lazily negated views
    such as z.conj().imag. torch's dispatcher turns those into ordinary ones.
    """
    try:
        for tensor in tensors:
            if type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or tensor.is_nested:
                return False
            if not tensor.untyped_storage().data_ptr() and (tensor.numel() or tensor.is_meta):
                return False
    except RuntimeError:  # it has no storage
        return False
    return True


def require_strided(arrays: Arrays) -> None:
    """For a call that becomes an operator, since the dispatcher's errors name no argument."""
    device = None
    for name, tensor in arrays.items():
        if not isinstance(tensor, Tensor):
            TORCH.refuse_kind(name, tensor)
        if tensor.is_nested:
            raise wrong(TypeError, name, "is a nested tensor: pass its values to varlen_attention")
        if tensor.layout != torch.strided:
            raise wrong(
                TypeError, name, f"must be an ordinary strided tensor, but is {tensor.layout}"
            )
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            refuse_device(name, tensor.device, device)


def _mark_each(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)


# Lets autograd notice that what it saved of these tensors is gone.
mark_written: Callable[[Sequence[Tensor]], None] = (
    torch._C._increment_version if torch.__version__ >= "2.6" else _mark_each
)
