"""The other name of flash_attn_3.flash_attn_interface."""

from flash_attn_3.flash_attn_interface import (  # noqa: F401
    _flash_attn_backward,
    _flash_attn_forward,
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from oneflash._torch.dropin import maybe_contiguous  # noqa: F401
