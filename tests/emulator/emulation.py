"""Where the emulator was built, and its controls."""

import os
from pathlib import Path

import pytest
import targets

from oneflash import _abi

BUILD = Path(os.environ.get("ONEFLASH_EMULATOR", _abi.LIBRARY_PATH.parent))

needs_emulator = pytest.mark.skipif(not targets.EMULATED, reason="the library is not the emulator")


def kernels():
    """The family of each kernel in the manifest, by name."""
    if not targets.EMULATED:
        return {}
    return dict(line.split() for line in (BUILD / "kernels.txt").read_text().splitlines())


def launches():
    return {name: _abi.library.oneflash_emulator_launches(name.encode()) for name in kernels()}


def launched_by(action):
    """The names of the kernels that `action` launches."""
    before = launches()
    action()
    return [name for name, count in launches().items() if count > before[name]]


def activate(backend, chip, monkeypatch):
    target = targets.emulated(backend, chip)
    target.activate(monkeypatch)
    return target
