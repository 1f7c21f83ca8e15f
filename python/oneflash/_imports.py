"""Acts once another module is imported, without importing it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], object]]] = {}
known_torch: ModuleType | None = None  # see _torch/startup.py


def imported_torch() -> Any:
    """torch, or None. torch.compile copies sys.modules to trace it, and fails if that changes."""
    return known_torch if known_torch is not None else sys.modules.get("torch")


class _Finder:
    """Finds nothing itself: it adds to the loader that another finder gives."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            # The import is the program's, and must not fail for our sake. What failed here fails
            # again where oneflash needs it.
            with contextlib.suppress(Exception):
                action(module)


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action` with the module: now, or as its import ends."""
    module = sys.modules.get(name)
    if module is not None:
        action(module)
        return
    _waiting.setdefault(name, []).append(action)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
