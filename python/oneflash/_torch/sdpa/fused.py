"""Serves torch's fused attention operators, which lie below scaled_dot_product_attention.

Modes, transforms, subclasses and saved programs then see the operators that they always saw.
Either pass may be torch's while the other is ours, so calls with dropout are left to torch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.attention
from torch import Tensor

from oneflash import _abi, _plans
from oneflash._arrays import Arrays
from oneflash._errors import ARGUMENT_ERRORS
from oneflash._fields import Options
from oneflash._options import make_options
from oneflash._torch.direct import find_untraced_pass
from oneflash._torch.handover import device_reason, faster
from oneflash._torch.overrides import Overrides
from oneflash._torch.sdpa.imitation import Kernel, gradient_order, out_order, strides_in
from oneflash._torch.sdpa.shapes import MAX_HEAD_DIM

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HAS_REGISTRY = hasattr(torch.nn.attention, "register_flash_attention_impl")  # from torch 2.10
_KEY = torch._C.DispatchKey.BackendSelect  # just above the devices' kernels, which stay in place
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)

# Our names for the operators' tensors.
_TENSORS = {
    "query": "q",
    "key": "k",
    "value": "v",
    "attn_bias": "bias",
    "attn_mask": "bias",
    "cum_seq_q": "cu_seqlens_q",
    "cum_seq_k": "cu_seqlens_k",
    "seqused_k": "seqused_k",
    "alibi_slopes": "alibi_slopes",
    "block_table": "block_table",
    "out": "out",
    "logsumexp": "lse",
    "grad_out": "dout",
    "grad_out_": "dout",
}
# With any other argument that is not None or zero, the call is torch's: dropout_p, for one.
_KNOWN = {
    *_TENSORS,
    *("is_causal", "scale", "window_size_left", "window_size_right", "num_splits"),
    *("max_q", "max_k", "compute_log_sumexp", "grad_input_mask"),
    *("philox_seed", "philox_offset", "rng_state", "unused"),
}


class Family(NamedTuple):
    """A forward operator, which older releases may lack, and any backward."""

    forward: str
    backward: str
    kernel: Kernel
    top_left: bool = True
    layout: str = "bhsd"


_SDPA = "_scaled_dot_product_"
FLASH = (
    Family(f"{_SDPA}flash_attention", f"{_SDPA}flash_attention_backward", Kernel.FLASH, False),
    Family("_flash_attention_forward", "_flash_attention_backward", Kernel.FLASH, False, "bshd"),
    Family("_flash_attention_forward_no_dropout_inplace", "", Kernel.FLASH, False, "bshd"),
)
ALL = (
    *FLASH,
    *(
        Family(f"{_SDPA}{name}", f"{_SDPA}{name}_backward", kernel)
        for name, kernel in (
            ("flash_attention_for_cpu", Kernel.FLASH),
            ("efficient_attention", Kernel.EFFICIENT),
            ("cudnn_attention", Kernel.CUDNN),
        )
    ),
)


def _describe(family: Family, named: dict[str, Any]) -> tuple[Options, Arrays] | None:
    for name, value in named.items():
        if name not in _KNOWN and (isinstance(value, Tensor) or value):
            return None
    arrays = {ours: named[name] for name, ours in _TENSORS.items() if named.get(name) is not None}
    q = arrays["q"]
    if q.is_meta or (family.layout == "bhsd" and q.ndim != 4):
        return None
    if q.ndim == 3 and not _HAS_REGISTRY:  # older releases shape a packed batch's lse otherwise
        return None
    if q.ndim == 4:  # some releases save empty offsets for a dense backward
        arrays = {name: x for name, x in arrays.items() if "cu_" not in name or x.numel()}
    if q.dtype not in _DTYPES or q.dtype != arrays["k"].dtype or device_reason(q.device):
        return None
    if not (q.numel() and arrays["k"].numel()) or q.shape[-1] > MAX_HEAD_DIM:
        return None
    window = named.get("window_size_left"), named.get("window_size_right")
    options = make_options(
        causal=named.get("is_causal", False),
        window=None if all(side is None or side < 0 for side in window) else window,
        scale=named.get("scale"),
        layout=family.layout,
        top_left=family.top_left,
        num_splits=named.get("num_splits"),
        flags=_abi.EMPTY_LSE_POSITIVE,
    )
    return options, arrays


def _strides(family: Family, order: Callable[..., Any], x: Tensor, dim: int) -> tuple[int, ...]:
    if family.layout == "bshd":  # dense or packed, as torch.empty_like gives it
        axes = (*sorted(range(x.ndim - 1), key=lambda axis: -x.stride()[axis]), x.ndim - 1)
        return strides_in(axes, (*x.shape[:-1], dim))
    return strides_in(order(family.kernel, x), (*x.shape[:3], dim))


def _run(direction: str, options: Options, arrays: Arrays, *results: Any) -> list[Tensor] | None:
    tensors = list(arrays.values())
    found = find_untraced_pass(direction, options, tuple(arrays), tensors, *results)
    return found.launch(tensors) if found else None


@functools.cache
def _example_results(family: Family) -> tuple[Any, ...] | None:
    """The ranks and dtypes of results differ among releases, and compiled code checks them."""
    operator = getattr(torch.ops.aten, family.forward).default
    x = torch.empty(1, 1, 1, 8, dtype=torch.float16, device="meta")
    examples = {"Tensor": x, "bool": False, "int": 1, "float": 0.0}
    required = [each for each in operator._schema.arguments if not each.has_default_value()]
    try:
        return tuple(operator(*(examples.get(str(each.type)) for each in required)))
    except NotImplementedError:  # torch 2.4 describes only the CPU's
        return None


def _forward(family: Family, named: dict[str, Any]) -> Any:
    if not (call := _describe(family, named)):
        return None
    options, arrays = call
    if "out" in arrays:
        return next(iter(_run("forward", options, arrays, ("lse",)) or ()), None)
    q, k, on_cpu = arrays["q"], arrays["k"], family.forward.endswith("for_cpu")
    if not (examples := (None, None) if on_cpu else _example_results(family)):
        return None
    strides = [("out", _strides(family, out_order, q, arrays["v"].shape[-1]))]
    if on_cpu:
        strides.append(("lse", strides_in((0, 2, 1), q.shape[:3])))
    if not (results := _run("forward", options, arrays, ("out", "lse"), tuple(strides))):
        return None
    out, lse = results
    if on_cpu:
        return out, lse
    _, example_lse, *others = examples
    if family.kernel == Kernel.EFFICIENT:
        if not named["compute_log_sumexp"]:
            lse = lse.new_empty(*lse.shape[:2], 0)
        elif lse.shape[2] % 32:
            lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % 32), value=math.inf)
    elif example_lse.ndim == 4:
        lse = lse.unsqueeze(-1)
    longest = iter((q.shape[2], k.shape[2]))
    for index, example in enumerate(others):  # dropout's state, and what packed batches need
        if isinstance(example, Tensor):
            dtype = q.dtype if example.is_floating_point() else example.dtype
            others[index] = q.new_empty(example.shape, dtype=dtype)
        elif example is not None:
            others[index] = next(longest)
    return out, lse, *others


def _backward(family: Family, named: dict[str, Any]) -> Any:
    wants_dbias = named.get("attn_bias") is not None and named.get("grad_input_mask", [0])[-1]
    if wants_dbias or named.get("grad_out", named.get("grad_out_")) is None:
        return None
    if not (call := _describe(family, named)):
        return None
    options, arrays = call
    if arrays["lse"].ndim == 4:
        arrays["lse"] = arrays["lse"].squeeze(-1)
    if family.kernel == Kernel.EFFICIENT:
        arrays["lse"] = arrays["lse"][..., : arrays["q"].shape[2]]
    strides = tuple(
        ("d" + name, _strides(family, gradient_order, arrays[name], arrays[name].shape[-1]))
        for name in "qkv"
    )
    results = _run("backward", options, arrays, ("dq", "dk", "dv"), strides)
    return results and (*results, *[None] * (family.kernel == Kernel.EFFICIENT))


def _kernel(operator: Any, family: Family, direction: str) -> Any:
    serve = _forward if direction == "forward" else _backward
    names = [argument.name for argument in operator._schema.arguments]

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        named = {**dict(zip(names, args)), **kwargs}
        why = faster.reason_for_backend(family.kernel, named["query"])
        reason = why or f"oneflash does not take this call of {operator}"
        try:
            if not why and (results := serve(family, named)) is not None:
                return results
        except ARGUMENT_ERRORS as refusal:
            reason = str(refusal)
        redispatch = functools.partial(operator.redispatch, keyset & _BELOW, *args, **kwargs)
        if args[1].is_meta or device_reason(args[1].device):  # no pass, or never ours to make
            return redispatch()
        return _plans.hand_over(reason, redispatch, direction)

    return kernel


_overrides: dict[Family, tuple[Overrides, set[str]]] = {}


def install(families: Iterable[Family], owner: str) -> None:
    """An override stays until each owner has removed it."""
    for family in families:
        if family not in _overrides:
            library = Overrides()
            for direction in ("forward", "backward"):
                name = getattr(family, direction)
                if not (name and hasattr(torch.ops.aten, name)):
                    continue
                operator = getattr(torch.ops.aten, name).default
                kernel = _kernel(operator, family, direction)
                library.add(name, kernel, _KEY.name, with_keyset=True)
            _overrides[family] = library, set()
        _overrides[family][1].add(owner)


def remove(owner: str) -> None:
    for family, (library, owners) in list(_overrides.items()):
        owners.discard(owner)
        if not owners:
            library.remove()
            del _overrides[family]


class _Registered:
    """The handle of torch.nn.attention.activate_flash_attention_impl("ONEFLASH")."""

    def __init__(self) -> None:
        install(FLASH, "registry")

    def remove(self) -> None:
        remove("registry")


def register() -> None:
    if _HAS_REGISTRY:
        torch.nn.attention.register_flash_attention_impl("ONEFLASH", register_fn=_Registered)
