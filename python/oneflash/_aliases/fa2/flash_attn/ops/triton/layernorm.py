"""What flash-attn called ops.triton.layer_norm until 2.4.2."""

from flash_attn.ops.triton.layer_norm import (  # noqa: F401
    LayerNormFn,
    LayerNormLinearFn,
    RMSNorm,
    layer_norm_fn,
    layer_norm_linear_fn,
    layer_norm_ref,
    rms_norm_fn,
    rms_norm_ref,
)
