"""Routes torch's own flex_attention through oneflash, for activate("flex").

It replaces the function's code and not its name, so it also reaches whoever imported or compiled
the function earlier, as transformers does.
"""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
from torch import Tensor

from oneflash import _plans
from oneflash._abi import UnsupportedError
from oneflash._torch.flex import function
from oneflash._torch.handover import device_reason

_replaced: Any = function.theirs.flex_attention  # type: ignore[attr-defined]
_torchs = types.FunctionType(
    _replaced.__code__, _replaced.__globals__, _replaced.__name__, _replaced.__defaults__
)
_torchs.__kwdefaults__ = _replaced.__kwdefaults__


def _stand_in(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    *,
    return_aux: Any,
) -> Any:
    """It runs among torch's globals, with the defaults of torch's function."""
    import oneflash._torch.flex.override as override

    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
    return override.route(arguments, kernel_options, return_aux)


def _beyond_us(query: Any, key: Any, options: Any) -> str | None:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor)):
        return None
    if query.is_nested or query.is_meta or hasattr(query, "device_mesh"):
        return "the tensors are nested, meta or distributed"
    if query.dtype.itemsize == 1 or key.dtype.itemsize == 1:
        return "the tensors are FP8"
    if options and options.get("BACKEND", "AUTO") != "AUTO":
        return "kernel_options names one of torch's back ends"
    return device_reason(query.device)


def route(arguments: tuple[Any, ...], options: Any, return_aux: Any) -> Any:
    query, return_lse = arguments[0], arguments[-1]
    aux = {} if return_aux is None else {"return_aux": return_aux}
    if reason := _beyond_us(query, arguments[1], options):
        _plans.record_handover(reason)
        return _torchs(*arguments, options, **aux)
    if torch.compiler.is_dynamo_compiling() and isinstance(query, Tensor):
        import oneflash._torch.flex.compiling as compiling

        # On a CPU torch compiles only a forward pass, with no statistics.
        if not (query.is_cpu and (torch.is_grad_enabled() or return_lse or aux)):
            marks = {compiling.MARK: compiling.VERSION, compiling.ONLY_IF_FASTER: True}
            return _torchs(*arguments, {**(options or {}), **marks}, **aux)
    return function.call(*arguments, options, return_aux)  # type: ignore[call-arg]


def is_installed() -> bool:
    return _replaced.__code__ is _stand_in.__code__


def install() -> None:
    torchs, ours = (list(inspect.signature(each).parameters) for each in (_torchs, _stand_in))
    if torchs not in (ours, ours[:-1]):
        raise UnsupportedError(
            f"torch {torch.__version__}'s flex_attention takes {torchs}, but oneflash knows {ours}"
        )
    _replaced.__code__, _replaced.__kwdefaults__ = _stand_in.__code__, {"return_aux": None}


def remove() -> None:
    _replaced.__code__, _replaced.__kwdefaults__ = _torchs.__code__, _torchs.__kwdefaults__
