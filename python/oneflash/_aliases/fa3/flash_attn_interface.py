"""The other name of flash_attn_3.flash_attn_interface."""

from flash_attn_3.flash_attn_interface import *  # noqa: F403
from flash_attn_3.flash_attn_interface import (  # noqa: F401
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)
