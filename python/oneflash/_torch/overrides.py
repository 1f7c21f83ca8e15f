"""Replaces kernels of torch's own operators, until told to stop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class Overrides:
    def __init__(self) -> None:
        self.library = torch.library.Library("aten", "IMPL")
        self.operators: list[Any] = []

    def add(self, name: str, kernel: Callable[..., Any], key: str, **options: Any) -> None:
        self.library.impl(name, kernel, key, **options)
        self.operators.append(getattr(torch.ops.aten, name).default)
        self._forget_choices()

    def remove(self) -> None:
        self.library._destroy()
        self._forget_choices()

    def _forget_choices(self) -> None:
        """Tracers dispatch in Python, which would go on choosing the kernels that it first saw."""
        for operator in self.operators:
            operator._dispatch_cache.clear()
