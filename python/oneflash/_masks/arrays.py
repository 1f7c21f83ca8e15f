"""The few operations that NumPy, CuPy and torch spell differently."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from oneflash._arrays import Array, is_torch


def host(array: Array) -> Any:
    """A NumPy array with the same contents."""
    if is_torch(array):
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def is_on_host(array: Array) -> bool:
    return bool(array.is_cpu if is_torch(array) else not hasattr(array, "get"))


def module_of(like: Array | None) -> Any:
    if is_torch(like):
        import torch

        return torch
    return importlib.import_module("cupy" if hasattr(like, "get") else "numpy")


def on_device_of(like: Any) -> contextlib.AbstractContextManager[Any]:
    """CuPy works on its current device, wherever the operands are."""
    return contextlib.nullcontext() if is_torch(like) or is_on_host(like) else like.device


def _placing(like: Any) -> dict[str, Any]:
    return {"device": like.device} if is_torch(like) else {}


def beside(like: Array | None, array: Any) -> Array:
    """A NumPy array, moved to the library and device of `like`."""
    with on_device_of(like):
        return module_of(like).asarray(array, **_placing(like))


def arange(like: Array | None, count: int) -> Array:
    xp = module_of(like)
    return xp.arange(count, dtype=xp.int64, **_placing(like))


def zeros(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    xp = module_of(like)
    return xp.zeros(shape, dtype=getattr(xp, dtype), **_placing(like))


def cast(array: Array, dtype: str) -> Array:
    return array.to(getattr(module_of(array), dtype)) if is_torch(array) else array.astype(dtype)


def contiguous(array: Array) -> Array:
    return array.contiguous() if is_torch(array) else module_of(array).ascontiguousarray(array)


def spread(begins: Any, ends: Any) -> tuple[Any, Any]:
    """Every integer of some ranges, in order: the index of its range, and itself."""
    import numpy

    lengths = numpy.maximum(ends - begins, 0)
    owners = numpy.repeat(numpy.arange(len(lengths)), lengths)
    return owners, numpy.arange(len(owners)) + (begins - lengths.cumsum() + lengths)[owners]


def mark(flags: Array, places: Array) -> None:
    """Sets flags[row, places[row]] to 1."""
    if is_torch(flags):
        flags.scatter_(1, places, 1)  # assigning a number by index would wait for a GPU
    else:
        flags[arange(flags, len(flags))[:, None], places] = 1
