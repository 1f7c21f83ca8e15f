"""Exact attention on NVIDIA GPUs and CPUs, for torch, NumPy and CuPy."""

import sys as _sys

from oneflash._abi import UnsupportedError
from oneflash._abi import version as _version
from oneflash._attention import attention, cache_attention, dropout_mask, varlen_attention
from oneflash._block_mask import BlockMask
from oneflash._merge import merge

__version__ = _version()
__all__ = [
    "BlockMask",
    "UnsupportedError",
    "attention",
    "cache_attention",
    "dropout_mask",
    "merge",
    "varlen_attention",
]

if _sys.modules.get("torch") is not None:
    # An exported program names our operators, so they must exist before any call is made.
    import oneflash._torch.dispatch  # noqa: F401
