"""torch's scaled_dot_product_attention, on oneflash's kernels."""

from __future__ import annotations

from oneflash._arrays import Array, require_torch
from oneflash._imports import imported_torch


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """torch.nn.functional.scaled_dot_product_attention, with the same arguments and meaning.

    Tensors are (..., heads, rows, dim). A bool `attn_mask` shows the keys where it is True, and a
    float one is added to the scores. `is_causal` is aligned to the top left.
    """
    if imported_torch() is None:
        require_torch(query=query)
    import oneflash._torch.sdpa.function as function

    return function.call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
