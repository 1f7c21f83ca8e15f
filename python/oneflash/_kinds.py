"""Tells which library an array belongs to."""

from __future__ import annotations

import sys

from oneflash._arrays import ArrayKind, CupyArrays, NumpyArrays, is_torch, type_name


def plain_kind_of(name: str, array: object) -> NumpyArrays:
    """The kind of an array that is not torch's. Its library is loaded already, so none is."""
    for module_name, kind in (("numpy", NumpyArrays), ("cupy", CupyArrays)):
        module = sys.modules.get(module_name)
        if module is not None and isinstance(array, module.ndarray):
            return kind(module)
    raise TypeError(
        f"{name} is {type_name(array)}, but must be a torch tensor, a NumPy array or a CuPy array"
    )


def kind_of(name: str, array: object) -> ArrayKind:
    if is_torch(array):
        from oneflash._torch.arrays import TORCH

        return TORCH
    return plain_kind_of(name, array)
