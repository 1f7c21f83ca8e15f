"""The shared library, and the layout of the structs in include/oneflash.h."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from pathlib import Path
from typing import Any, NoReturn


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

MAX_RANK = 4
# An oneflash_tensor for each rank, with the unused extents as padding.
TENSOR_BY_RANK = tuple(
    struct.Struct("=Qii" + f"{rank}q{8 * (MAX_RANK - rank)}x" * 2) for rank in range(MAX_RANK + 1)
)


class Layout:
    """An argument struct: its size, flags and device, further scalars, then tensors."""

    def __init__(self, scalars: str, tensors: str) -> None:
        self.head = struct.Struct("=IIiiQ" + scalars)
        tensor_bytes = TENSOR_BY_RANK[0].size
        names = tensors.split()
        self.offsets = {name: self.head.size + i * tensor_bytes for i, name in enumerate(names)}
        self.size = self.head.size + len(names) * tensor_bytes


# The workspace and the back end are padding here, and so start as zero.
ATTENTION = Layout(
    "20x idqqqdd",
    """q k v out lse dout dq dk dv dlse delta dsinks dbias cu_seqlens_q cu_seqlens_k seqused_q
    seqused_k alibi_slopes sinks rng_state bias mask mask_tiles mask_bits block_table
    cache_batch_idx cache_leftpad k_new v_new cu_seqlens_k_new rotary_cos rotary_sin rotary_seqlens
    qv q_descale k_descale v_descale""",
)
MERGE = Layout("", "outs lses out lse")
DROPOUT = Layout("d", "rng_state keep")
WORKSPACE = struct.Struct("=QQ")
WORKSPACE_OFFSET = 24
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
        for name in ("oneflash_last_error", "oneflash_version", "oneflash_describe"):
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


def fail(status: int) -> NoReturn:
    message = library.oneflash_last_error().decode(errors="replace")
    raise _EXCEPTIONS.get(status, RuntimeError)(message)


def version() -> str:
    return str(library.oneflash_version().decode())


def describe(probe_gpus: bool) -> Any:
    return json.loads(library.oneflash_describe(int(probe_gpus)))
