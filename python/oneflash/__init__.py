"""Exact attention on NVIDIA GPUs and CPUs, for torch, NumPy and CuPy."""

import sys as _sys

from oneflash import distributed
from oneflash._abi import UnsupportedError
from oneflash._abi import version as _version
from oneflash._activate import activate, deactivate
from oneflash._attention import attention, cache_attention, dropout_mask, varlen_attention
from oneflash._block_mask import BlockMask
from oneflash._merge import merge
from oneflash._plans import record_plans
from oneflash._sdpa import scaled_dot_product_attention

__version__ = _version()
__all__ = [
    "BlockMask",
    "UnsupportedError",
    "activate",
    "attention",
    "cache_attention",
    "deactivate",
    "distributed",
    "dropout_mask",
    "merge",
    "record_plans",
    "scaled_dot_product_attention",
    "varlen_attention",
]

if _sys.modules.get("torch") is not None:
    # An exported program names our operators, so they must exist before any call is made.
    from oneflash._torch import operators as _operators  # noqa: F401
