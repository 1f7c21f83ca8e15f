"""The interface of flash-attn 4, served by oneflash. This is not the work of its authors."""

from .interface import (
    BlockScales,
    TensorwiseScales,
    flash_attn_func,
    flash_attn_varlen_func,
)

__version__ = "0.0.0"  # as upstream's reads
__all__ = ["BlockScales", "TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]
