"""The interface of flash-attn 2, served by oneflash. This is not the work of its authors."""

import atexit
import pkgutil

from flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from oneflash import _hint

# Libraries accept only a narrow range, and some misread a suffix. Ours is oneflash.__version__.
__version__ = "2.8.3"
# flash-attn 4 installs itself as flash_attn.cute, in another folder.
__path__ = pkgutil.extend_path(__path__, __name__)
__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

atexit.register(_hint.explain_at_exit)
