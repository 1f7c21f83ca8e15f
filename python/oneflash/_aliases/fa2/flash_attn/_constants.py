"""Tensors that a module works out from its arguments, and that no checkpoint restores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class HoldsConstants(nn.Module):
    """Keeps the values of the non-persistent buffers that `_constants` names.

    A cast would round them, and the meta device would lose them for good. So they follow only the
    module's device, and while that is meta they wait as plain attributes, which loaders pass by.
    """

    _constants: tuple[str, ...] = ()

    def _hold(self, name: str, value: Tensor | None, device: Any = None) -> None:
        """`device` is None for torch's default."""
        placed = None if value is None else value.to(torch.empty(0, device=device).device)
        self.register_buffer(name, placed, persistent=False)
        if value is not None and not value.is_meta and getattr(self, name).is_meta:
            delattr(self, name)
            setattr(self, name, value)

    def _settle(self, device: torch.device) -> None:
        """Makes buffers of any that still wait, once an input has shown the module's device."""
        for name in self._constants:
            if name not in self._buffers and name not in self._parameters:
                self._hold(name, getattr(self, name), device)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self._constants:
            vars(self).pop(name, None)
        super().register_buffer(name, tensor, persistent)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        saved = self._buffers.keys() - self._non_persistent_buffers_set
        values = {name: getattr(self, name) for name in self._constants if name not in saved}
        super()._apply(fn, recurse)
        for name, value in values.items():
            if value is None or value.is_meta or name in self._parameters:
                continue
            device = fn(value).device
            if name in self._buffers or device != value.device:
                self._hold(name, value, device)
        return self
