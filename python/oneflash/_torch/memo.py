"""Remembers what was worked out for tensors, to reuse it for others of the same metadata."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

_MOST_KEYS = 256
_MOST_FOR_A_KEY = 8

# torch.compile's guard compares a tensor's type, dispatch keys, dtype, device, requires_grad, shape
# and strides in a fraction of the time that Python takes to read them. It keeps no tensor alive.
_Guard: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_passes: Any = getattr(_Guard, "check", None)
_strides_of: Any = Tensor.stride


_memos: list[Memo[Any]] = []


def forget() -> None:
    for memo in _memos:
        memo.entries.clear()


def _guard(x: Tensor, free_axis: int | None) -> Any:
    if free_axis is None:
        return _Guard(x, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    sizes = [None if axis == free_axis else size for axis, size in enumerate(x.shape)]
    strides = [None] * (x.ndim - 1) + [x.stride(-1)]
    return _Guard(x, dynamic_dims_sizes=[sizes], dynamic_dims_strides=[strides])


class Memo(Generic[Value]):
    """Threads may share one: at worst an entry is made twice."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, list[tuple[list[Any], Value]]] = {}
        _memos.append(self)

    def find(self, key: Hashable, tensors: Sequence[Any]) -> Value | None:
        """`key` holds all else that the value depends on, the number of tensors included."""
        try:  # a guard ends the process if a tensor has no strides, as a nested one has not
            [*map(_strides_of, tensors)]
            entries = self.entries.get(key, ())
        except (RuntimeError, TypeError):  # or the key cannot be hashed
            return None
        for guards, value in entries:
            if all(map(_passes, guards, tensors)):
                return value
        return None

    def keep(
        self,
        key: Hashable,
        tensors: Iterable[Tensor],
        value: Value,
        free_axes: Mapping[int, int] | None = None,
    ) -> Value:
        """`free_axes` gives, by a tensor's place, an axis whose extent the value does not need."""
        try:  # one for each, since a guard over several refuses the same tensor twice
            guards = [_guard(x, (free_axes or {}).get(place)) for place, x in enumerate(tensors)]
        except TypeError:  # the class is private: without it calls are only slower
            return value
        if len(self.entries) >= _MOST_KEYS:
            self.entries.clear()
        self.entries[key] = [(guards, value), *self.entries.get(key, ())[: _MOST_FOR_A_KEY - 1]]
        return value
