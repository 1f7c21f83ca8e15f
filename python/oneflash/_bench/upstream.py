"""Finds the real FlashAttention-3 and 4, whose module names our own aliases share."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from oneflash._activate import activate, is_alias


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a build for another torch fails in many ways
        print(f"{name} is installed, but cannot be imported: {error}", file=sys.stderr)
        return None


@functools.cache
def fa3() -> Any:
    spec = importlib.util.find_spec("flash_attn_interface")
    return None if spec is None or is_alias(spec.origin) else _import(spec.name)


@functools.cache
def fa4() -> Any:
    """FA4 installs flash_attn/cute alone, which any whole flash_attn hides, and so does ours."""
    for entry in sys.path:
        folder = Path(entry, "flash_attn")
        if (folder / "cute" / "interface.py").is_file() and not is_alias(str(folder)):
            if "flash_attn" not in sys.modules:
                activate("fa2")  # so that the contestant "alias" can still be imported
            parent = importlib.import_module("flash_attn")
            parent.__path__ = [*dict.fromkeys([str(folder), *parent.__path__])]
            try:
                return _import("flash_attn.cute")
            finally:
                parent.__path__ = [*parent.__path__[1:], str(folder)]
    return None


def is_missing(peer: str) -> bool:
    return (peer == "fa3" and fa3() is None) or (peer == "fa4" and fa4() is None)
