"""Serves flash-attn's functions with torch's own kernels, on a device that oneflash does not serve.

`faster` has the calls that come here although it does.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.amp.autocast_mode import is_autocast_available

from oneflash import _abi, _calls, _plans
from oneflash._arrays import Arrays, Device, View
from oneflash._errors import wrong
from oneflash._fields import ATTENTION
from oneflash._options import Options
from oneflash._torch.arrays import TorchArrays, are_plain, require_strided
from oneflash._torch.direct import is_traced
from oneflash._torch.handover import dense, ragged

SWITCH = "ONEFLASH_FORCE_TORCH"
# Every call reads it, and os.environ.get raises and catches an exception when it is not set.
read_switch = functools.partial(os.environ._data.get, os.environ.encodekey(SWITCH))  # type: ignore[attr-defined]


@functools.cache
def _refusal(device: torch.device) -> str | None:
    if device.type in ("cpu", "meta"):
        return None
    if device.type != "cuda":
        return f"oneflash has no kernels for the device {device}"
    index = device.index or 0
    if torch.version.hip:
        return f"oneflash has no kernels for cuda:{index}, a ROCm device"
    if index >= torch.cuda.device_count():  # a fake tensor, traced for another machine
        return None
    cuda = _abi.describe(True)["cuda"]
    gpus = cuda.get("devices") or []
    error = gpus[index]["error"] if index < len(gpus) else cuda.get("error") or "it is not listed"
    return (
        error and f"oneflash cannot use cuda:{index}, {torch.cuda.get_device_name(index)}: {error}"
    )


def device_reason(device: torch.device) -> str | None:
    """Why calls on `device` go to torch, in words that name it. None if oneflash serves it."""
    if read_switch() and os.environ[SWITCH] not in ("", "0") and device.type != "meta":
        return f"{SWITCH} is set, so {device} counts as a device that oneflash does not serve"
    return _refusal(device)


# torch.compiler.assume_constant_result, which would import the compiler.
device_reason._dynamo_marked_constant = True  # type: ignore[attr-defined]


def reason(q: Any, is_module: bool = False) -> str | None:
    """Why all such calls of flash-attn's public functions or modules go to torch."""
    if not isinstance(q, Tensor):
        return None
    if is_module and q.dtype == torch.float64:  # upstream's modules have a path in plain torch
        return f"oneflash has no float64 kernels for {q.device}"
    return device_reason(q.device)


def refuse(what: str, why: str) -> NoReturn:
    raise _abi.UnsupportedError(f"torch's attention cannot provide {what}, and {why}")


class _Unread(TorchArrays):
    """Tensors anywhere, for a plan on the CPU, which checks a call and reads no contents."""

    def device(self, array: Tensor) -> Device:
        return _abi.CPU, 0, 0

    def view(self, name: str, array: Tensor, device: torch.device) -> View:
        """With addresses far apart: on MPS a tensor's own are handles, which seem to overlap."""
        _, dtype, shape, strides = super().view(name, array, device)
        return (1 + list(ATTENTION.fields).index(name)) << 44, dtype, shape, strides


def _check(options: Options, arrays: Arrays) -> None:
    q = arrays["q"]
    shape = (*q.shape[:-1], *arrays["v"].shape[-1:])
    extra = {"out": q.new_empty(shape, dtype=dense.result_dtype(q))}
    if options.dropout:
        extra["rng_state"] = q.new_empty(2, dtype=torch.int64)
    with contextlib.suppress(_abi.UnsupportedError):  # ONEFLASH_BACKEND, which has no say here
        _calls.plan(_Unread(), options, {**arrays, **extra}, _abi.FORWARD)


def _without_autocast(kind: str) -> contextlib.AbstractContextManager[Any]:
    """The inputs have their type already, and the scores must stay in float32."""
    if kind in ("cpu", "cuda") or is_autocast_available(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


class _Appended(torch.autograd.Function):
    """No gradient passes through a cache to the rows that were written into it."""

    @staticmethod
    def forward(
        ctx: Any, results: tuple[Tensor, Tensor], *sources: Tensor
    ) -> tuple[Tensor, Tensor]:
        return results

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise wrong(ValueError, "k_new", "is given, but only the forward pass takes it")


@_disable_dynamo  # the lengths are data
def _attend_ragged(options: Options, arrays: Arrays, want_lse: bool, why: str) -> Any:
    if arrays["q"].is_cuda and torch.cuda.is_current_stream_capturing():
        refuse("lengths or offsets inside a CUDA graph", why)
    _plans.record_handover(why)
    if "k_new" not in arrays:
        return ragged.attend(options, arrays, want_lse)
    with torch.no_grad():
        results = ragged.attend(options, arrays, want_lse)
    return _Appended.apply(results, *arrays.values())


def attend(options: Options, arrays: Arrays, want_lse: bool, why: str) -> tuple[Tensor, Tensor]:
    """As dispatch.attend, for the options that flash-attn has and a dense `mask` of four axes."""
    q = arrays["q"]
    require_strided(arrays)
    if "indices" in arrays:
        refuse("gather_kv_indices", why)
    if q.dtype != torch.float64 and not is_traced() and are_plain(arrays.values()):
        _check(options, arrays)
    is_dense = q.ndim == 4 and not any(name in arrays for name in ragged.INDICES)
    with _without_autocast(q.device.type):
        if is_dense:
            _plans.record_handover(why)
            out, lse = dense.attend(options, arrays, want_lse)
        else:
            out, lse = _attend_ragged(options, arrays, want_lse, why)
    if out.requires_grad and not is_traced():
        out.register_hook(lambda _: _plans.record_handover(why, "backward"))
    if want_lse and options.flags & _abi.EMPTY_LSE_POSITIVE:
        lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    return out, lse
