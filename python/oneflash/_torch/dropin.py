"""What the flash-attn 2 and 3 front ends share. Their signatures are in oneflash/_aliases."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from oneflash import _abi, _attention
from oneflash._arrays import Arrays, rank_of, require_torch
from oneflash._errors import ARGUMENT_ERRORS, reword
from oneflash._merge import merge_rows
from oneflash._options import Options, integer, make_options, real
from oneflash._torch import dispatch, handover, operators
from oneflash._torch.arrays import TORCH
from oneflash._torch.handover import faster

Call = tuple[Options, Arrays]

_SCHEMA_TYPES = {"Tensor": "Tensor", "float": "float", "bool": "bool", "torch.dtype": "ScalarType"}
_TAKEN_AS_THEY_ARE = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table", "k_new", "sinks")
_MOST_OPTIONS = 1024

_known_options: dict[tuple[Any, ...], Options] = {}


def number(name: str, value: Any) -> float:
    """Upstream reads a tensor's value, and gives it no gradient."""
    return real(name, value.detach() if isinstance(value, Tensor) else value)


def _is_fp8(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.itemsize == 1


def _as_upstream_reads(arrays: Arrays) -> None:
    """Drops what upstream never looks at, and converts the forms that only it takes."""
    if "k_new" not in arrays:
        arrays.pop("v_new", None)
        arrays.pop("cu_seqlens_k_new", None)
    cos = arrays.get("rotary_cos")
    if cos is None or (rank_of(cos) == 2 and cos.shape[1] == 0):
        for name in ("rotary_cos", "rotary_sin", "rotary_seqlens"):
            arrays.pop(name, None)
    for name, x in list(arrays.items())[3:]:
        if not isinstance(x, Tensor):
            continue
        if name == "alibi_slopes":
            arrays[name] = x.detach().float()
        elif name in ("rotary_cos", "rotary_sin") and _is_fp8(x):
            arrays[name] = x.bfloat16()
        elif name.endswith("_descale") and not _is_fp8(arrays["k"]):
            del arrays[name]
        elif name.endswith("_descale") and x.ndim < 2 and x.numel() == 1:  # as in 2024
            arrays[name] = x.view(1, 1)
        elif name == "cache_batch_idx":
            is_packed = "cu_seqlens_q" in arrays
            counted = arrays["cu_seqlens_q" if is_packed else "q"]
            batch = counted.shape[0] - is_packed if rank_of(counted) else 0
            if x.shape != (batch,):
                arrays[name] = x.flatten()[:batch]


def _make_options(
    scale: Any,
    causal: Any,
    window: Any,
    softcap: Any,
    dropout: Any,
    chunk: Any,
    deterministic: Any,
    num_splits: Any,
    flags: int,
) -> Options:
    return make_options(
        causal=causal,
        window=None if type(window) is tuple and window == (-1, -1) else window,
        scale=scale if scale is None else number("scale", scale),
        softcap=max(0.0, number("softcap", softcap)) if softcap else 0.0,
        dropout=dropout,
        chunk=max(integer("chunk", chunk), 0) if chunk else 0,
        deterministic=deterministic,
        num_splits=max(integer("num_splits", num_splits), 0) if num_splits else 0,
        flags=flags,
    )


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return value is None or type(value) in (bool, int, float)


def _remembered_options(settings: tuple[Any, ...]) -> Options:
    """A program has few, and checking them again would be a fifth of a call's host time."""
    try:
        return _known_options[settings]
    except (KeyError, TypeError):  # the second for a list, say
        pass
    options = _make_options(*settings)
    if _is_constant(settings) and len(_known_options) < _MOST_OPTIONS:
        _known_options[settings] = options
    return options


def describe_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window: Sequence[int | None] | None,
    softcap: float | None,
    *,
    empty_lse_positive: bool | None = None,
    dropout: float = 0.0,
    chunk: int = 0,
    deterministic: bool = False,
    num_splits: int = 0,
    rotary_interleaved: bool = False,
    **tensors: Tensor | None,
) -> Call:
    """`tensors` go by the names of the C interface. By default, lse has FA3's sign."""
    if not isinstance(q, Tensor):
        raise TypeError(f"q is {type(q)}, but must be a torch tensor")
    if empty_lse_positive is None:  # it changes when there are no keys at all
        empty_lse_positive = isinstance(k, Tensor) and k.numel() == 0
    flags = _abi.EMPTY_LSE_POSITIVE if empty_lse_positive else 0
    flags = flags | _abi.ROTARY_INTERLEAVED if rotary_interleaved else flags
    settings = scale, causal, window, softcap, dropout, chunk, deterministic, num_splits, flags
    options = _make_options(*settings) if is_compiling() else _remembered_options(settings)
    arrays, needs_care = {"q": q, "k": k, "v": v}, False
    for name, tensor in tensors.items():
        if tensor is not None and (name != "rng_state" or options.dropout):
            arrays[name] = tensor
            needs_care = needs_care or name not in _TAKEN_AS_THEY_ARE
    if needs_care:
        _as_upstream_reads(arrays)
    return options, arrays


def fa2_caches(
    q: Tensor, k: Tensor, v: Tensor, entries: Tensor | None, table: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Unless told which, FA2 uses the first entries of a cache that has more than the batch."""
    try:
        if entries is None and table is None and k.shape[0] > (batch := q.shape[0]):
            return (k[:batch], v[:batch]) if k.shape[:2] == v.shape[:2] and k.ndim == 4 else (k, v)
    except (AttributeError, IndexError):  # the call goes on to say what is wrong
        pass
    return k, v


def attend(call: Call, want_lse: bool, why: str | None, is_cache: bool = False) -> Any:
    """A public function's call. `why` is handover.reason's answer."""
    options, arrays = call
    try:
        arrays = dispatch.autocast(arrays, is_cache)
        found: Sequence[Tensor]
        if why is None and not (want_lse or is_cache):
            why = faster.reason_for_call(options, arrays)
        if why is None:
            found = dispatch.attend(options, arrays, want_lse)
        else:
            found = handover.attend(options, arrays, want_lse, why)
    except ARGUMENT_ERRORS as error:
        reword(error, _attention._CACHE_NAMES if is_cache else {})
        raise
    return tuple(found) if want_lse else found[0]


def _require_our_kernels(call: Call) -> None:
    if why := handover.device_reason(call[1]["q"].device):
        handover.refuse("flash-attn's private functions and operators", why)


def round_multiple(x: int, m: int) -> int:
    return x + -x % m


def require_offsets(cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None) -> None:
    if cu_seqlens_q is None or cu_seqlens_k is None:
        name = "cu_seqlens_q" if cu_seqlens_q is None else "cu_seqlens_k"
        raise TypeError(f"{name} is None, but must be a tensor of batch + 1 offsets")


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    """For callers that import it. oneflash itself takes any strides."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def forward(call: Call, out: Tensor | None = None) -> Sequence[Tensor]:
    """The private and raw forward calls, which know nothing of autocast and may fill `out`."""
    _require_our_kernels(call)
    return dispatch.attend(*call) if out is None else dispatch.attend_into(out, *call)


def fa2_forward(
    call: Call, want_mask: bool, longest: Sequence[int] = (), out: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns out, lse, a mask that is negative where dropout acted, and rng_state."""
    options, arrays = call
    q, k = arrays["q"], arrays["k"]
    rng_state = TORCH.draw_rng_state(q) if options.dropout else TORCH.full(q, 2, 0)
    out, lse = forward((options, {**arrays, "rng_state": rng_state}), out)
    if not (want_mask and options.dropout):
        return out, lse, q.new_empty(0), rng_state
    batch = len(arrays["cu_seqlens_q"]) - 1 if longest else len(q)
    lengths = [(length + 127) // 128 * 128 for length in longest or (q.shape[1], k.shape[1])]
    keep = _attention.dropout_mask(rng_state, (batch, q.shape[-2], *lengths), options.dropout)
    return out, lse, keep.to(q.dtype) * 2 - 1, rng_state


def backward(
    call: Call,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    given: Sequence[Tensor | None],
    last: str = "delta",
) -> tuple[Tensor, ...]:
    """Returns dq, dk, dv and `last`. Those of the first three that are `given` are overwritten."""
    options, arrays = call
    _require_our_kernels(call)
    require_torch(dout=dout, out=out, softmax_lse=lse)
    if "cu_seqlens_q" in arrays and rank_of(lse) == 3:  # xformers leaves a batch axis of 1 on it
        lse = lse.squeeze(0)
    wanted = {**dict(zip(("dq", "dk", "dv"), given)), last: None}
    arrays = {**arrays, "out": out, "lse": lse, "dout": dout}
    return tuple(dispatch.backward(options, arrays, wanted).values())


def combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """The merged parts, in a new tensor that fits `out`."""
    require_torch(out_partial=out_partial, lse_partial=lse_partial)
    if why := handover.device_reason(out_partial.device):
        handover.refuse("flash_attn_combine", why)
    if out_partial.ndim not in (4, 5) or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"out_partial has shape {tuple(out_partial.shape)} and lse_partial "
            f"{tuple(lse_partial.shape)}, but they must be (splits, batch, rows, heads, dim) and "
            "the same without dim"
        )
    dtype = out_dtype or (out_partial if out is None else out).dtype
    result, lse = merge_rows(out_partial, lse_partial, dtype)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but must be {tuple(result.shape)}")
    return result, lse


def split(name: str, packed: Tensor, parts: int, rank: int) -> tuple[Tensor, ...]:
    """The views of a tensor (..., parts, heads, dim)."""
    require_torch(**{name: packed})
    if packed.ndim != rank or packed.shape[-3] != parts:
        rows = "batch, rows" if rank == 5 else "tokens"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but must be ({rows}, {parts}, heads, dim)"
        )
    return packed.unbind(-3)


def define_operator(
    name: str,
    function: Callable[..., Any],
    returns: str,
    written: Sequence[str] = (),
    integers: str = "SymInt",
) -> bool:
    """Defines one of upstream's operators from the annotations of the function that serves it.

    The function works on fake tensors as well, since it reaches oneflash's own operators. Returns
    False if the name is taken: some libraries bundle their own build of upstream.
    """
    namespace, _, short_name = name.partition("::")
    if hasattr(getattr(torch.ops, namespace), short_name):
        return False
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        annotation, optional, _ = parameter.annotation.partition(" | None")
        text = integers if annotation == "int" else _SCHEMA_TYPES[annotation]
        text += f"({parameter.name}!)" * (parameter.name in written) + "?" * bool(optional)
        default = "" if parameter.default is parameter.empty else f"={parameter.default}"
        parameters.append(f"{text} {parameter.name}{default}")
    body = torch.no_grad()(function)
    operators.define(name, f"({', '.join(parameters)}) -> {returns}", body, body)
    return True
