"""Replaces a folder whole, or not at all."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty <folder>.new, which takes the place of `folder` if the block succeeds.

    What was there becomes <folder>.old. After a failure, <folder>.new stays to be looked at.
    """
    new, old = (folder.with_name(f"{folder.name}.{age}") for age in ("new", "old"))
    shutil.rmtree(new, ignore_errors=True)
    new.mkdir(parents=True)
    yield new
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    new.rename(folder)
