"""The plainest call, in the least host time: q, k and v alone, with no gradient to record.

Anything else, and anything wrong, is left to the general path, which also words the errors.
"""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from oneflash import _abi, _calls
from oneflash._calls import Arrays
from oneflash._options import Options
from oneflash._torch import operators
from oneflash._torch.arrays import TORCH
from oneflash._torch.derivatives import in_forward_mode

_CODES = {getattr(torch, name): _abi.DTYPES[name] for name in ("float32", "float16", "bfloat16")}
_SIZE = _abi.ATTENTION.size
_FILLED = _abi.ATTENTION.head.format + 4 * _abi.TENSOR_BY_RANK[4].format[1:]  # q, k, v and out
_pack = struct.Struct(f"{_FILLED}{_SIZE - struct.calcsize(_FILLED)}x").pack


def attend(options: Options, arrays: Arrays, want_lse: bool) -> Tensor | None:
    """The output, or None if the call is not plain."""
    if want_lse or len(arrays) != 3:
        return None
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    if (
        operators.is_traced()
        or not (type(q) is type(k) is type(v) is Tensor)
        or in_forward_mode()
        or (q.is_neg() or k.is_neg() or v.is_neg())
        or options.heads_first
        or options.dropout
        or ((q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled())
    ):
        return None
    dtype, shape, k_shape, v_shape = q.dtype, q.shape, k.shape, v.shape
    code = _CODES.get(dtype)
    if (
        code is None
        or not (dtype is k.dtype is v.dtype and q.device == k.device == v.device)
        or not (len(shape) == len(k_shape) == len(v_shape) == 4 and shape[3] == v_shape[3])
        or (dtype is torch.float32 and torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"))
        or q.is_meta
    ):
        return None
    try:
        device = TORCH.device(q)
        out = TORCH.empty(q, shape, dtype)
        call = _pack(
            _SIZE, options.flags, *device, *options[2:],
            q.data_ptr(), code, 4, *shape, *q.stride(),
            k.data_ptr(), code, 4, *k_shape, *k.stride(),
            v.data_ptr(), code, 4, *v_shape, *v.stride(),
            out.data_ptr(), code, 4, *shape, *out.stride(),
        )  # fmt: skip
    except RuntimeError:
        return None
    _calls.submit_forward(TORCH, q, call)
    return out
