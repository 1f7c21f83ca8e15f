"""The shared library, and the constants of include/oneflash.h."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any, NoReturn

from oneflash._errors import Part, error_of


class UnsupportedError(NotImplementedError):
    """The call is valid, but this build, device or forced back end cannot serve it."""

    __module__ = "oneflash"


CPU, CUDA = 0, 1
FORWARD, BACKWARD = 0, 1
BACKENDS = ("auto", "cpu", "simt", "mma", "sm90")
MASK_TILE = 128
WORKSPACE_ALIGNMENT = 256
WORKSPACE_TOO_SMALL = 5

CAUSAL = 1 << 0
WINDOW = 1 << 1
TOP_LEFT = 1 << 2
SCALE = 1 << 3
DETERMINISTIC = 1 << 4
CENTER_KEYS = 1 << 5
EMPTY_LSE_POSITIVE = 1 << 6
ROTARY_INTERLEAVED = 1 << 7
SPARSE_MASK = 1 << 8
MAX_SCORES = 1 << 9
TANGENTS = 1 << 10
FINE_MASK = 1 << 11
SUM_OF_DK_DV = 1 << 12
WHOLE_ROWS = 1 << 13

# Keyed by the name that torch, NumPy and ml_dtypes share.
DTYPES = {
    "float32": 1,
    "float16": 2,
    "bfloat16": 3,
    "float8_e4m3fn": 4,
    "int32": 5,
    "int64": 6,
    "bool": 7,
}

PLAN = struct.Struct("=IiQ")

_EXCEPTIONS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    4: UnsupportedError,
    7: MemoryError,
}


def _library_path() -> Path:
    override = os.environ.get("ONEFLASH_LIBRARY")
    if override:
        return Path(override).resolve()
    names = {"win32": "oneflash.dll", "darwin": "liboneflash.dylib"}
    name = names.get(sys.platform, "liboneflash.so")
    # An editable install has two folders: the checkout's, and one for what was built.
    paths = [Path(folder).resolve() / "lib" / name for folder in sys.modules["oneflash"].__path__]
    return next(filter(Path.exists, paths), paths[0])


def load(path: Path) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(path))
        for name in ("oneflash_last_error_parts", "oneflash_version", "oneflash_describe"):
            getattr(loaded, name).restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"oneflash cannot load its library, {path}: {error}. "
            "Reinstall oneflash, or set ONEFLASH_LIBRARY to a built library."
        ) from error
    return loaded


LIBRARY_PATH = _library_path()
# No argtypes: ctypes passes bytes as a pointer and int as an int, and checking them costs time.
library = load(LIBRARY_PATH)


def fail(status: int, swapped: Container[str] = ()) -> NoReturn:
    """Raises the last error. The middle axes of `swapped` are the other way round."""
    parts = []
    for part in json.loads(library.oneflash_last_error_parts().decode(errors="replace")):
        axes = part.get("axes", ())
        if len(axes) == 4 and part["axes_of"] in swapped:
            part["text"] = f"({axes[0]}, {axes[2]}, {axes[1]}, {axes[3]})"
        parts.append(Part(part["text"], "argument" in part))
    raise error_of(_EXCEPTIONS.get(status, RuntimeError), parts)


def version() -> str:
    return str(library.oneflash_version().decode())


def describe(probe_gpus: bool) -> Any:
    return json.loads(library.oneflash_describe(int(probe_gpus)))
