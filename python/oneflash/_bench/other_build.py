"""Calls another build of the library, of any release.

The binding needs a library as new as itself. This speaks the first release's C ABI, which every
later one accepts.
"""

from __future__ import annotations

import ctypes
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oneflash import UnsupportedError

_HEAD = struct.Struct("=IIiiQ QQ iidqqqdd")
_WORKSPACE_OFFSET = 24
_TENSOR = struct.Struct("=Qii8q")
_PLAN = struct.Struct("=IiQ")
_TENSOR_NAMES = """q k v out lse dout dq dk dv dlse delta dsinks dbias cu_seqlens_q cu_seqlens_k
    seqused_q seqused_k alibi_slopes sinks rng_state bias mask mask_tiles mask_bits block_table
    cache_batch_idx cache_leftpad k_new v_new cu_seqlens_k_new rotary_cos rotary_sin rotary_seqlens
    qv q_descale k_descale v_descale"""
_OFFSETS = {name: _HEAD.size + i * _TENSOR.size for i, name in enumerate(_TENSOR_NAMES.split())}
_SIZE = _HEAD.size + len(_OFFSETS) * _TENSOR.size
_DTYPE_NAMES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "int64", "bool")
_DTYPES = {getattr(torch, name): code for code, name in enumerate(_DTYPE_NAMES, 1)}
_CAUSAL, _WINDOW, _DETERMINISTIC, _SPARSE_MASK = 1, 2, 16, 256
_UNSUPPORTED = 4


def _pack(
    causal: bool = False,
    window: tuple[int, int] | None = None,
    deterministic: bool = False,
    softcap: float = 0.0,
    dropout: float = 0.0,
    **tensors: Any,
) -> bytearray:
    flags = causal * _CAUSAL | bool(window) * _WINDOW | deterministic * _DETERMINISTIC
    if hasattr(tensors.get("mask"), "tiles"):
        mask = tensors.pop("mask")
        tensors.update(mask_tiles=mask.tiles, mask_bits=mask.bits)
        flags |= mask._hints & _SPARSE_MASK
    q = tensors["q"]
    device = (0, torch.get_num_threads(), 0)
    if q.is_cuda:
        device = (1, q.get_device(), torch.cuda.current_stream(q.device).cuda_stream)
    call = bytearray(_SIZE)
    scalars = (0, 0, 0.0, *(window or (-1, -1)), 0, softcap, dropout)
    _HEAD.pack_into(call, 0, _SIZE, flags, *device, 0, 0, *scalars)
    for name, x in tensors.items():
        if x is not None:
            unused = (0,) * (4 - x.ndim)
            view = (x.data_ptr(), _DTYPES[x.dtype], x.ndim, *x.shape, *unused, *x.stride(), *unused)
            _TENSOR.pack_into(call, _OFFSETS[name], *view)
    return call


class OtherBuild:
    """Has those of oneflash's functions and arguments that the rows use."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        if not hasattr(self.library, "oneflash_get_plan"):
            raise ValueError(f"ONEFLASH_LIBRARY is {str(path)!r}, but must be a build of oneflash")
        self.library.oneflash_last_error.restype = ctypes.c_char_p

    def _check(self, status: int) -> None:
        if status:
            kind = UnsupportedError if status == _UNSUPPORTED else RuntimeError
            raise kind(self.library.oneflash_last_error().decode(errors="replace"))

    def run(self, backward: bool, **arguments: Any) -> None:
        call = _pack(**arguments)
        plan = ctypes.create_string_buffer(_PLAN.pack(_PLAN.size, 0, 0))
        self._check(self.library.oneflash_get_plan(bytes(call), int(backward), plan))
        if size := _PLAN.unpack_from(plan)[2]:
            workspace = arguments["q"].new_empty(size + 256, dtype=torch.uint8)
            address = -(-workspace.data_ptr() // 256) * 256
            struct.pack_into("=QQ", call, _WORKSPACE_OFFSET, address, size)
        function = self.library.oneflash_backward if backward else self.library.oneflash_forward
        self._check(function(bytes(call)))

    def attention(self, q: Tensor, k: Tensor, v: Tensor, bias: Any = None, **options: Any) -> Any:
        return _Attention.apply(self, options, q, k, v, bias)

    def varlen_attention(self, q: Tensor, k: Tensor, v: Tensor, cu: Tensor, **options: Any) -> Any:
        return self.attention(q, k, v, cu_seqlens_q=cu, cu_seqlens_k=cu, **options)

    def cache_attention(self, q: Tensor, k: Tensor, v: Tensor, used: Tensor, **options: Any) -> Any:
        return self.attention(q, k, v, seqused_k=used, **options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, build: OtherBuild, options: dict[str, Any], *inputs: Tensor) -> Tensor:
        q, k, v, bias = inputs
        dtype = torch.bfloat16 if q.element_size() == 1 else q.dtype
        out, lse = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype), None
        if any(ctx.needs_input_grad):
            lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
            ctx.save_for_backward(*inputs, out, lse)
            ctx.build, ctx.options = build, options
        build.run(False, q=q, k=k, v=v, bias=bias, out=out, lse=lse, **options)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(zip(("q", "k", "v", "bias", "out", "lse"), ctx.saved_tensors))
        gradients: dict[str, Tensor | None] = {
            f"d{name}": torch.empty_like(saved[name]) if needed else None
            for name, needed in zip(saved, ctx.needs_input_grad[2:])
        }
        ctx.build.run(True, dout=dout, **saved, **gradients, **ctx.options)
        return None, None, *gradients.values()
