"""The chips on which torch has a clearly faster kernel: it uses tensor cores that ours cannot."""

from __future__ import annotations

import functools
import operator
import os
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes

from oneflash import _abi
from oneflash._arrays import Arrays
from oneflash._options import Options
from oneflash._torch.arrays import are_plain
from oneflash._torch.derivatives import is_transformed
from oneflash._torch.handover.dense import window_of

SWITCH = "ONEFLASH_OWN_KERNELS"
_MOST_FOR_DECODE = 16  # queries: memory is the limit then, and tensor cores give no lead
_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # from torch 2.7


class Rival(NamedTuple):
    backend: int  # the value of an SDPBackend
    dtypes: tuple[torch.dtype, ...]
    name: str


_ON_VOLTA = Rival(
    SDPBackend.EFFICIENT_ATTENTION.value, (torch.float16,), "memory-efficient kernel in float16"
)
_ON_BLACKWELL = Rival(
    SDPBackend.CUDNN_ATTENTION.value, (torch.float16, torch.bfloat16), "cuDNN kernel in 16 bits"
)
_RIVALS = {"sm_70": _ON_VOLTA, "sm_100": _ON_BLACKWELL, "sm_103": _ON_BLACKWELL}


def _architecture(device: torch.device) -> str:
    """By the library's word, since torch's would raise where its own CUDA cannot start."""
    if device.type != "cuda" or torch.version.hip:
        return ""
    gpus, index = _abi.describe(True)["cuda"].get("devices") or [], device.index or 0
    return str(gpus[index]["architecture"]) if index < len(gpus) else ""  # a fake tensor's


@functools.cache
def rival_on(device: torch.device) -> Rival | None:
    return _RIVALS.get(_architecture(device)) if os.environ.get(SWITCH, "") in ("", "0") else None


def explain(device: torch.device, dtype: torch.dtype | None = None) -> str | None:
    """Why calls on the device may go to torch, in that type or in any."""
    rival = rival_on(device)
    if rival is None or dtype not in (None, *rival.dtypes):
        return None
    if _is_exporting():  # the program may run on another chip, and with any length
        return None
    return f"torch's {rival.name} is faster on {device} ({SWITCH}=1 keeps calls with oneflash)"


def reason_for_backend(backend: int, query: Tensor) -> str | None:
    """For a call of scaled_dot_product_attention that torch would give to that SDPBackend."""
    rival = rival_on(query.device)
    if rival is None or backend != rival.backend or query.shape[-2] <= _MOST_FOR_DECODE:
        return None
    return explain(query.device, query.dtype)


def _reason_for_heads(
    device: torch.device, dtype: torch.dtype, dims: tuple[int, int], needs_gradient: bool
) -> str | None:
    with _disable_current_modes():
        q, v = (
            torch.empty(1, 1, 128, dim, dtype=dtype, device=device, requires_grad=needs_gradient)
            for dim in dims
        )
        try:
            return reason_for_backend(torch._fused_sdp_choice(q, q, v), q)
        except RuntimeError:  # the program has turned all of torch's kernels off
            return None


# torch.compiler.assume_constant_result, which would import the compiler.
explain._dynamo_marked_constant = True  # type: ignore[attr-defined]
_reason_for_heads._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_plain(options: Options, q: Tensor, k: Tensor) -> bool:
    """Whether it is one call of torch's fused kernel, with no mask."""
    left, right = window_of(options)
    if options.softcap or options.chunk or options.dropout or options.flags & _abi.DETERMINISTIC:
        return False
    if options.flags & _abi.SCALE and options.scale <= 0:
        return False
    is_unmasked = left < 0 and (right < 0 or (right == 0 and q.shape[1] == k.shape[1]))
    return is_unmasked and q.shape[1] > _MOST_FOR_DECODE and q.numel() > 0 and k.numel() > 0


def _is_aligned(x: Tensor) -> bool:
    """Otherwise torch raises, or stores all the scores."""
    *outer, inner = x.stride()
    if inner != 1 or any(step % 8 for step in outer):
        return False
    return torch.compiler.is_compiling() or (are_plain([x]) and x.data_ptr() % 16 == 0)


def reason_for_call(options: Options, arrays: Arrays) -> str | None:
    """For a call of flash-attn's public functions or modules that returns no lse."""
    q = arrays["q"]
    if len(arrays) != 3 or not explain(q.device, q.dtype):
        return None
    if is_transformed():  # torch's fused kernels have no tangents
        return None
    tensors = q, k, v = q, arrays["k"], arrays["v"]
    if not all(isinstance(x, Tensor) and x.ndim == 4 and x.dtype == q.dtype for x in tensors):
        return None
    if not (_is_plain(options, q, k) and all(map(_is_aligned, tensors))):
        return None
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    dims = operator.index(q.shape[3]), operator.index(v.shape[3])  # constants, if they were symbols
    return _reason_for_heads(q.device, q.dtype, dims, needs_gradient)
