"""Makes "onefa"'s mask, once for each forward of a model.

transformers describes a mask as nested functions of the indices. Where we recognise them all, the
mask is compact. Otherwise, and under a compiler, it is transformers' own dense one.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, masking_utils

from oneflash._torch.direct import is_traced
from oneflash._torch.transformers.compact_mask import Band, CompactMask
from oneflash._torch.transformers.model_code import Habits, habits

MaskFunction = Callable[..., Any]

_sdpa_mask, _eager_mask = (AttentionMaskInterface()[name] for name in ("sdpa", "eager"))
_UNKNOWN = Habits(takes_sdpa_masks=False, flags=frozenset())
_COMPILES_SUBCLASSES = torch.__version__ >= "2.6"  # a compiled layer may be handed our mask


@dataclasses.dataclass
class _Rules:
    """What a mask function asks for, all at once."""

    causal: bool = False
    reach_back: list[int] = dataclasses.field(default_factory=list)
    reach_ahead: list[int] = dataclasses.field(default_factory=list)
    document_ids: list[Tensor] = dataclasses.field(default_factory=list)
    counts_within_documents: bool = False


@functools.cache
def _factories() -> dict[CodeType, str]:
    """transformers' mask functions by their code, of those that mean here what we take them to."""
    query, key = torch.arange(6, device="cpu")[:, None], torch.arange(6, device="cpu")[None, :]
    ids, causal = key // 2, masking_utils.causal_mask_function
    meanings: dict[str, tuple[tuple[Any, ...] | None, Tensor]] = {
        "causal_mask_function": (None, key <= query),
        "bidirectional_mask_function": (None, query + key >= 0),
        "and_masks": ((causal, lambda b, h, i, j: j > 1), (key <= query) & (key > 1)),
        "sliding_window_overlay": ((3,), query - key <= 2),
        "sliding_window_bidirectional_overlay": ((3,), (query - key).abs() <= 3),
        "packed_sequence_mask_function": ((ids,), ids.T == ids),
        "remap_positions_for_packed_sequence": ((causal, key % 2), key % 2 <= query % 2),
    }
    found = {}
    for name, (arguments, expected) in meanings.items():
        try:
            factory = getattr(masking_utils, name)
            function = factory if arguments is None else factory(*arguments)
            if (function(0, 0, query, key) == expected).all():
                found[function.__code__] = name
        except (AttributeError, TypeError):  # another version's
            continue
    return found


def _recognise(function: MaskFunction, rules: _Rules) -> bool:
    name = _factories().get(getattr(function, "__code__", None))  # type: ignore[arg-type]
    if name is None:
        return False
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    if name == "and_masks":
        return all(_recognise(each, rules) for each in captured[0])
    if name == "remap_positions_for_packed_sequence":
        rules.counts_within_documents = True
        return _recognise(next(filter(callable, captured)), rules)
    if name == "causal_mask_function":
        rules.causal = True
    elif name == "packed_sequence_mask_function":
        rules.document_ids.append(captured[0])
    elif name.startswith("sliding_window"):
        size = captured[0]
        if not isinstance(size, int) or size < 1:
            return False
        rules.reach_back.append(size if "bidirectional" in name else size - 1)
        rules.reach_ahead += [size] * ("bidirectional" in name)
    return True


def _band(rules: _Rules, queries: int, keys: int, first_query: Any) -> Band | None:
    """None if the queries are aligned with neither the first key nor the last."""
    if not (rules.causal or rules.reach_back):
        return Band()
    shift = int(first_query)  # a static cache keeps it on the device; "sdpa" reads it too
    if shift not in (0, keys - queries):
        return None
    left, right = min(rules.reach_back, default=-1), min(rules.reach_ahead, default=-1)
    if left >= shift + queries - 1:
        left = -1
    if rules.causal or right >= keys - 1 - shift:
        right = -1
    window = None if left == right == -1 else (left, right)
    return Band(rules.causal and shift < keys - 1, window, shift != keys - queries)


def _padding(shown: Tensor, band: Band, queries: int) -> dict[str, Tensor]:
    """CompactMask's parts for bools of (batch, keys)."""
    keys = shown.shape[1]
    if (shown[:, :queries] if band.causal and band.top_left else shown).all():
        return {}
    parts = {"shown_keys": shown[:, None, None, :]}
    before, after = shown[:, :-1], shown[:, 1:]
    stops, starts = torch.stack([(before > after).any(), (before < after).any()]).tolist()
    is_positional = band.causal or band.window is not None
    if not stops and not band.top_left:
        parts["starts"] = keys - shown.sum(1)
    elif not starts and (band.top_left or queries == keys or not is_positional):
        parts["ends"] = shown.sum(1)
    return parts


def _offsets(document_ids: Tensor) -> Tensor | None:
    """Where each document starts among all the batch's tokens. None if one comes in pieces."""
    steps = document_ids.diff(prepend=document_ids[:, :1] - 1)
    if (steps < 0).any():
        return None
    starts = steps.flatten().nonzero()[:, 0]
    return torch.nn.functional.pad(starts, (0, 1), value=steps.numel())


def _describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> tuple[Band, dict[str, Tensor | None]] | None:
    """A CompactMask's band and parts, or None if it cannot stand for the mask."""
    rules = _Rules()
    if not (_recognise(mask_function, rules) and batch_size and q_length and kv_length):
        return None
    band = _band(rules, q_length, kv_length, q_offset - kv_offset)
    if band is None:
        return None
    parts: dict[str, Tensor | None] = {}
    if rules.document_ids or rules.counts_within_documents:
        is_alone = len(rules.document_ids) == 1 and attention_mask is None
        shape = (batch_size, q_length)
        if not is_alone or rules.document_ids[0].shape != shape or kv_length != q_length:
            return None
        parts["offsets"] = _offsets(rules.document_ids[0].to(device))
        if parts["offsets"] is None or q_offset or kv_offset:
            return None
    elif attention_mask is not None:
        if attention_mask.ndim != 2 or len(attention_mask) != batch_size:
            return None
        shown = attention_mask[:, int(kv_offset) : int(kv_offset) + kv_length].to(
            device, torch.bool
        )
        if missing := kv_length - shown.shape[1]:  # a static cache's unfilled rows
            shown = torch.nn.functional.pad(shown, (0, missing))
        parts.update(_padding(shown, band, q_length))
    return band, parts


def _may_be_compact(request: dict[str, Any]) -> bool:
    if is_traced() or not _COMPILES_SUBCLASSES or "q_length" not in request:  # transformers 4
        return False
    may_skip = request.get("allow_is_causal_skip", True) or request.get(
        "allow_is_bidirectional_skip"
    )
    if request["q_length"] == 1 and not may_skip:
        return False  # a static cache's decode, which must not wait for the GPU: one row is small
    kind = torch.device(request.get("device", "cpu")).type
    return kind == "cpu" or (kind == "cuda" and not torch.cuda.is_current_stream_capturing())


def _may_leave_out(band: Band, known: Habits, request: dict[str, Any]) -> bool:
    """Whether the model does the same without a mask that has no parts."""
    if band.window is not None:
        return False
    as_sdpa, flags = known
    queries, keys = request["q_length"], request["kv_length"]
    may_skip = request.get("allow_is_bidirectional_skip") and (flags == {False} or not as_sdpa)
    if may_skip and not band.causal:
        return True
    is_top_left = band.causal and (band.top_left or queries == keys)
    is_implied = queries > 1 if is_top_left else queries == 1 and not band.causal
    return bool(
        as_sdpa and flags == {True} and is_implied and request.get("allow_is_causal_skip", True)
    )


def onefa_mask(**request: Any) -> Tensor | None:
    """To the model it is "sdpa"'s mask if the model is known to take those, else "eager"'s."""
    known = habits.get(type(request.get("config")), _UNKNOWN)
    described = _describe(**request) if _may_be_compact(request) else None
    if described is None:
        dense: Tensor | None = (_sdpa_mask if known.takes_sdpa_masks else _eager_mask)(**request)
        return dense
    band, parts = described
    if not parts and _may_leave_out(band, known, request):
        return None
    extent = torch.empty(
        (request["batch_size"], 0, request["q_length"], request["kv_length"]),
        dtype=torch.bool if known.takes_sdpa_masks else request.get("dtype", torch.float32),
        device=request.get("device", "cpu"),
    )
    return CompactMask(band, extent, **parts)
