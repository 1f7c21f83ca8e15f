"""Holds some of a GPU's multiprocessors, as a collective does that overlaps with attention."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

import torch

# Sleeps until *flag is set, or for 5 s.
_KERNEL = b"""
.version 6.3
.target sm_70
.address_size 64
.visible .entry hold(.param .u64 flag) {
  .reg .pred %waiting;
  .reg .u32 %released;
  .reg .u64 %address, %now, %deadline;
  ld.param.u64 %address, [flag];
  cvta.to.global.u64 %address, %address;
  mov.u64 %deadline, %globaltimer;
  add.u64 %deadline, %deadline, 5000000000;
again:
  nanosleep.u32 20000;
  ld.volatile.global.u32 %released, [%address];
  mov.u64 %now, %globaltimer;
  setp.lt.u64 %waiting, %now, %deadline;
  setp.eq.and.u32 %waiting, %released, 0, %waiting;
  @%waiting bra again;
  ret;
}
"""
_DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


@functools.cache
def _load() -> tuple[ctypes.c_void_p, int]:
    """The kernel, and the shared memory with which a block of it fills a multiprocessor."""
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    device, shared = ctypes.c_int(), ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(device), torch.cuda.current_device())
    attribute = _DEVICE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    _call("cuDeviceGetAttribute", ctypes.byref(shared), attribute, device)
    _call("cuModuleLoadData", ctypes.byref(module), _KERNEL)
    _call("cuModuleGetFunction", ctypes.byref(kernel), module, b"hold")
    _call("cuFuncSetAttribute", kernel, _FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    return kernel, shared.value


@contextlib.contextmanager
def multiprocessors(count: int) -> Iterator[None]:
    """Inside, wait for events and not for the whole device."""
    kernel, shared = _load()
    flag = torch.empty(1, dtype=torch.int32, device="cuda").fill_(0)
    stream = torch.cuda.Stream(priority=-1)  # from another pool than the racing stream
    torch.cuda.synchronize()
    address = ctypes.c_void_p(flag.data_ptr())
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    handle = ctypes.c_void_p(stream.cuda_stream)
    _call("cuLaunchKernel", kernel, count, 1, 1, 32, 1, 1, shared, handle, parameters, None)
    try:
        yield
    finally:
        flag.fill_(1)
        torch.cuda.synchronize()
