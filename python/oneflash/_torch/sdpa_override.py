"""Routes torch's own attention operator through oneflash.

It replaces the operator's kernels and not the Python function, so it also reaches code that
imported the function earlier, and torch's own modules.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from oneflash._sdpa import scaled_dot_product_attention
from oneflash._torch.derivatives import has_tangent

_MAX_HEAD_DIM = 1024
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Ordinary tensors, and what torch.compile stands in for them.
_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

_libraries: list[torch.library.Library] = []


def _takes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
) -> bool:
    tensors = [tensor for tensor in (query, key, value, attn_mask) if tensor is not None]
    return (
        all(type(tensor) in _TYPES and not tensor.is_nested for tensor in tensors)
        and query.dtype in _DTYPES
        and all(x.ndim >= 2 and 0 < x.shape[-1] <= _MAX_HEAD_DIM for x in (query, value))
        and dropout_p < 1
        and not (query.is_cuda and torch.version.hip)
        and not torch._C._are_functorch_transforms_active()
        and not any(map(has_tangent, tensors))
    )


def _route(*args: Any, **kwargs: Any) -> Any:
    if _takes(*args):
        return scaled_dot_product_attention(*args, **kwargs)
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)


def install() -> None:
    if not _libraries:
        library = torch.library.Library("aten", "IMPL")
        for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
            library.impl("scaled_dot_product_attention", _route, key)
        _libraries.append(library)


def remove() -> None:
    if _libraries:
        _libraries.pop()._destroy()
