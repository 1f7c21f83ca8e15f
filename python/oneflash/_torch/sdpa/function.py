"""oneflash.scaled_dot_product_attention. Unlike the override, it also takes what torch refuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from oneflash._arrays import require_torch
from oneflash._errors import reword
from oneflash._options import real
from oneflash._torch.derivatives import keep_duals_out_of_graphs
from oneflash._torch.direct import is_traced
from oneflash._torch.sdpa import serving
from oneflash._torch.sdpa.serving import Settings
from oneflash._torch.sdpa.shapes import NAMES
from oneflash._torch.sharding import is_dtensor

_NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "attn_mask",
    "bias": "attn_mask",
    "dropout": "dropout_p",
}


class BadValue(ValueError, RuntimeError):
    """Code written for torch's function catches RuntimeError."""


class BadType(TypeError, RuntimeError):
    """Likewise."""


def _is_top_left(causal_bias: Any, query: Tensor, key: Tensor) -> bool:
    made_for = causal_bias.seq_len_q, causal_bias.seq_len_kv
    if made_for != (query.shape[-2], key.shape[-2]):
        raise BadValue(
            f"attn_mask was made for {made_for[0]} queries and {made_for[1]} keys, but the call "
            f"has {query.shape[-2]} and {key.shape[-2]}"
        )
    return bool(causal_bias.variant.name == "UPPER_LEFT")


def _autocast(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """torch's rule for this function: every float but a float64, the mask included."""
    device_type = tensors[0].device.type
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [x.to(dtype) if x.is_floating_point() and x.itemsize < 8 else x for x in tensors]


def _call_torch(tensors: Sequence[Tensor], settings: Settings) -> Tensor:
    if not settings.top_left:
        queries, keys = tensors[0].shape[-2], tensors[1].shape[-2]
        visible = torch.ones(queries, keys, dtype=torch.bool, device=tensors[0].device)
        tensors = (*tensors, visible.tril(keys - queries))
        settings = settings._replace(is_causal=False)
    if settings.enable_gqa and torch.__version__ < "2.5":
        query, key, value, *mask = tensors
        repeated = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
        tensors, settings = (query, *repeated, *mask), settings._replace(enable_gqa=False)
    out: Tensor = settings.call_torch(torch.nn.functional.scaled_dot_product_attention, tensors)
    return out


def _hand_over(reason: str, tensors: Sequence[Tensor], settings: Settings) -> Tensor:
    if any(x.is_nested for x in tensors) and not all(x.is_nested for x in tensors):
        name = next(name for name, x in zip(NAMES, tensors) if x.is_nested)
        raise BadType(f"{name} is a nested tensor, so all must be, and attn_mask must be None")
    return serving.hand_over(reason, tensors[0], lambda: _call_torch(tensors, settings))


def _attend(tensors: Sequence[Tensor], settings: tuple[Any, ...], traced: bool) -> Tensor:
    if torch._C._is_any_autocast_enabled() and not serving.autocasts_inside_vmap(tensors):
        tensors = _autocast(tensors)
    try:
        if type(tensors[0]) is not Tensor and is_dtensor(tensors[0]):
            outcome = serving.serve_sharded(tensors, Settings(*settings))
        elif traced:
            outcome = serving.serve_traced(tensors, Settings(*settings))
        else:
            outcome = serving.serve(tensors, settings)
    except (TypeError, ValueError) as refusal:
        try:
            return _hand_over(str(refusal), tensors, Settings(*settings))
        except (RuntimeError, IndexError, TypeError, ValueError):
            reword(refusal, _NAMES)
            raise (BadType if isinstance(refusal, TypeError) else BadValue)(*refusal.args) from None
    if isinstance(outcome, str):
        return _hand_over(outcome, tensors, Settings(*settings))
    return outcome


def call(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
) -> Any:
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    top_left = True
    if not (type(query) is type(key) is type(value) is type(tensors[-1]) is Tensor):
        if any(isinstance(each, Proxy) for each in tensors):
            return _operator(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)
        require_torch(**dict(zip(NAMES, tensors)))
        # torch's causal_lower_right and causal_upper_left are tensors whose values mean nothing.
        if "CausalBias" in str(type(mask)):
            top_left = _is_top_left(mask, query, key)
            tensors, mask, is_causal = tensors[:3], None, True
    settings = (
        dropout_p if type(dropout_p) is float else real("dropout_p", dropout_p or 0),
        bool(is_causal),
        scale if scale is None or type(scale) is float else real("scale", scale),
        bool(enable_gqa),
        top_left,
        False,
    )
    if not is_traced() or (is_dtensor(query) and not torch.compiler.is_compiling()):
        return _attend(tensors, settings, False)
    if any(map(serving.is_foreign, tensors)):
        return _call_torch(tensors, Settings(*settings))
    keep_duals_out_of_graphs()
    return _operator(query, key, value, mask, *settings[:5])


def _decomposition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    top_left: bool = True,
) -> Tensor:
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    return _attend(tensors, (dropout_p, is_causal, scale, enable_gqa, top_left, False), is_traced())


# Tracers record one call, as they do of torch's, and not how its example's shapes were treated.
_library = torch.library.Library("oneflash", "FRAGMENT")
_library.define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, float? scale=None, bool enable_gqa=False, "
    "bool top_left=True) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded),
)
_library.impl("scaled_dot_product_attention", _decomposition, "CompositeImplicitAutograd")
_library.impl("scaled_dot_product_attention", _decomposition, "FuncTorchBatched")
_operator = torch.ops.oneflash.scaled_dot_product_attention.default
