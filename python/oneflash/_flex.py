"""torch's flex_attention, on oneflash's kernels. docs/flex.md describes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from oneflash._arrays import Array, require_torch
from oneflash._imports import imported_torch


def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: Callable[..., Array] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, with the same arguments and meaning.

    Tensors are (batch, heads, rows, dim), and `block_mask` is torch's own BlockMask. Nothing needs
    compiling. A `score_mod` that the kernels lack is exact too, but slow, and warns once.
    `kernel_options` tune torch's kernels, and have no effect on these.
    """
    if imported_torch() is None:
        require_torch(query=query)
    import oneflash._torch.flex.function as function

    return function.call(
        query,
        key,
        value,
        score_mod,
        block_mask,
        scale,
        enable_gqa,
        return_lse,
        kernel_options,
        return_aux,
    )
