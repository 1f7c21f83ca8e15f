"""Defines the operators as soon as torch is imported, since saved programs name them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from oneflash._torch import flops

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor[] score_tensors, Tensor[] mask_tensors, "
    "Tensor[] block_lists, str score_mod, SymInt[] score_numbers, str mask_mod, "
    "SymInt[] mask_numbers, SymInt[] block_size, str origins, float scale"
)


def _on_demand(name: str) -> Callable[..., Any]:
    """Most programs never need the rest of this package."""

    def call(*args: Any, **kwargs: Any) -> Any:
        import oneflash._torch.flex.operators as operators

        return getattr(operators, name)(*args, **kwargs)

    return call


def _define(direction: str, schema: str) -> None:
    # In a CUDA graph a mask would be converted at every replay, so torch.compile is to keep it out.
    wanted = ("pt2_compliant_tag", "needs_fixed_stride_order", "cudagraph_unsafe")
    tags = tuple(getattr(torch.Tag, each) for each in wanted if hasattr(torch.Tag, each))
    name = f"oneflash::flex_{direction}"
    torch.library.define(name, schema, tags=tags)
    torch.library.impl(name, ("cpu", "cuda"), _on_demand(direction))
    torch.library.register_fake(name, _on_demand(f"fake_{direction}"))
    flops.count_if_attention(getattr(torch.ops.oneflash, f"flex_{direction}"), heads_first=True)


_define("forward", f"({_CALL}, bool wants_max) -> (Tensor, Tensor, Tensor)")
_define(
    "backward",
    f"({_CALL}, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, bool[] wanted) -> Tensor[]",
)
torch.library.register_autograd(
    "oneflash::flex_forward", _on_demand("differentiate"), setup_context=_on_demand("save")
)
