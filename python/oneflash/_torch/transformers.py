"""attn_implementation="onefa" for transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from oneflash._attention import attention

NAME = "onefa"  # transformers takes any name with "flash" in it for a kernel to download


def onefa_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The mask holds padding, windows and packing. It is None when causal alone says it all."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask, bias = attention_mask, position_bias
    if mask is not None:
        mask = mask[..., : key.shape[2]]
        if mask.is_floating_point():
            bias = mask if bias is None else mask + bias
            mask = None
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=bool(is_causal and attention_mask is None and query.shape[2] > 1),
        top_left=True,  # a static cache's unfilled rows come after the queries
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
        mask=mask,
        bias=bias,
    )
    return out, None


def register() -> None:
    AttentionInterface.register(NAME, onefa_attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
