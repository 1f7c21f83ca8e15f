"""Exact attention on NVIDIA GPUs and CPUs, for torch, NumPy, CuPy and JAX (oneflash.jax)."""

import importlib as _importlib

from oneflash import distributed
from oneflash._abi import UnsupportedError
from oneflash._abi import version as _version
from oneflash._activate import activate, deactivate
from oneflash._attention import attention, cache_attention, dropout_mask, varlen_attention
from oneflash._block_mask import BlockMask
from oneflash._flex import flex_attention
from oneflash._imports import when_imported as _when_imported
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
    "flex_attention",
    "merge",
    "record_plans",
    "scaled_dot_product_attention",
    "varlen_attention",
]

_when_imported("torch", lambda _: _importlib.import_module("oneflash._torch.startup"))
