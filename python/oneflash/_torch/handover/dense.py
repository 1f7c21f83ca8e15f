"""A batch of sequences of one length, through torch's attention.

That takes no softcap or sinks, gives no lse and rounds a bias to 16 bits. Such calls multiply out
the scores in float32, for one block of queries at a time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from oneflash import _abi
from oneflash._arrays import Arrays
from oneflash._imports import when_imported
from oneflash._options import Options

_BLOCK_ROWS = 1024  # so that a mask, and the keys that a window makes it cover, stay small
_BLOCK_SCORES = 1 << 26


def window_of(options: Options) -> tuple[int, int]:
    """Its left and right reach. A negative one is unbounded."""
    return options.window_left, 0 if options.flags & _abi.CAUSAL else options.window_right


def result_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype


def _heads_first(x: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if descale is not None:
        x = (
            x.float()
            * descale.repeat_interleave(x.shape[2] // descale.shape[1], 1)[:, None, :, None]
        )
    return x.to(dtype).transpose(1, 2)


def _torchs_own(*args: Any, **kwargs: Any) -> Any:
    """scaled_dot_product_attention, past the kernels that activate("sdpa") puts before it."""
    with torch._C.DisableTorchFunction():  # a mode would call the operator afresh
        return torch.ops.aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)


when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(_torchs_own))


def _sdpa(options: Options, q: Tensor, k: Tensor, v: Tensor, **masks: Any) -> Tensor:
    group = q.shape[1] // k.shape[1]
    shape = (*q.shape[:3], v.shape[3])
    if group > 1 and masks:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    elif group > 1:  # a group's heads become rows, which spares decode a copy of the cache
        q = q.reshape(len(q), k.shape[1], group * q.shape[2], q.shape[3])
    scale = options.scale if options.flags & _abi.SCALE else None
    out: Tensor = _torchs_own(q, k, v, dropout_p=options.dropout, scale=scale, **masks)
    return out.reshape(shape)


def _visible(options: Options, positions: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    left, right = window_of(options)
    visible = keys <= positions + right if right >= 0 else torch.ones_like(keys, dtype=torch.bool)
    if left >= 0:
        visible = visible & (keys >= positions - left)
    if options.chunk:
        visible = visible & (keys // options.chunk == positions // options.chunk)
    return visible if mask is None else visible & mask


def _multiplied_out(
    options: Options,
    arrays: Arrays,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    keys: Tensor,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    grouped = (len(q), k.shape[1], q.shape[1] // k.shape[1] * q.shape[2])
    scores = q.to(wide).reshape(*grouped, q.shape[3]) @ k.to(wide).mT
    scores = scores.view(*q.shape[:3], k.shape[2])
    scores = scores * (options.scale if options.flags & _abi.SCALE else q.shape[3] ** -0.5)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if "alibi_slopes" in arrays:
        scores = scores - arrays["alibi_slopes"][..., None, None] * (keys - positions).abs()
    scores = scores.masked_fill(~_visible(options, positions, keys, mask), -torch.inf)
    # One more column holds the sink. In an empty row it holds 0, which keeps NaN away.
    sink = scores.new_full((*q.shape[:3], 1), -torch.inf)
    if "sinks" in arrays:
        sink = arrays["sinks"].to(wide)[:, None, None].expand_as(sink)
    empty = (scores == -torch.inf).all(-1, keepdim=True) & (sink == -torch.inf)
    scores = torch.cat([scores, sink.masked_fill(empty, 0)], -1)
    weights = functional.dropout(scores.softmax(-1)[..., :-1], options.dropout)
    out = (weights.reshape(*grouped, k.shape[2]) @ v.to(wide)).view(*q.shape[:3], v.shape[3])
    return out.to(q.dtype), scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def _masked(
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    keys: Tensor,
    mask: Tensor | None,
) -> Tensor:
    visible = _visible(options, positions, keys, mask)
    empty = ~visible.any(-1, keepdim=True)  # some of torch's kernels give NaN for such a row
    return _sdpa(options, q, k, v, attn_mask=visible | empty).masked_fill(empty, 0)


def _in_blocks(
    options: Options, arrays: Arrays, q: Tensor, k: Tensor, v: Tensor, needs_scores: bool
) -> tuple[Tensor, Tensor]:
    batch, heads, queries, _ = q.shape
    keys, (left, right) = k.shape[2], window_of(options)
    rows = _BLOCK_ROWS
    if needs_scores:
        rows = max(min(rows, _BLOCK_SCORES // max(batch * heads * keys, 1)), 1)
    multiply_out = functools.partial(_multiplied_out, options, arrays)
    if queries > rows and torch.is_grad_enabled():
        multiply_out = functools.partial(checkpoint, multiply_out, use_reentrant=False)
    positions = torch.arange(keys - queries, keys, device=q.device)[:, None]
    columns = torch.arange(keys, device=q.device)[None]
    outs, lses = [], []
    for index, block in enumerate(q.split(rows, 2)):
        own = slice(index * rows, index * rows + rows)
        first = keys - queries + own.start
        seen = slice(
            max(first - left, 0) if left >= 0 else 0,
            max(first + block.shape[2] + right, 0) if right >= 0 else keys,
        )
        mask = arrays.get("mask")
        if mask is not None:
            mask = mask.expand(-1, -1, queries, keys)[:, :, own, seen]
        parts = block, k[:, :, seen], v[:, :, seen], positions[own], columns[:, seen], mask
        if needs_scores or not (block.numel() and parts[1].numel()):
            out, lse = multiply_out(*parts)
            lses.append(lse)
        else:
            out = _masked(options, *parts)
        outs.append(out)
    return torch.cat(outs, 2), torch.cat(lses, 2) if needs_scores else q.new_empty(0)


def attend(options: Options, arrays: Arrays, want_lse: bool) -> tuple[Tensor, Tensor]:
    """q, k and v are (batch, rows, heads, dim). Without `want_lse`, lse is not to be read."""
    dtype = result_dtype(arrays["q"])
    q, k, v = (_heads_first(arrays[x], arrays.get(f"{x}_descale"), dtype) for x in "qkv")
    if "qv" in arrays:
        qv = _heads_first(arrays["qv"], arrays.get("q_descale"), dtype)
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    is_tracked = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    needs_scores = bool(
        want_lse
        or options.softcap
        or "alibi_slopes" in arrays
        or "sinks" in arrays
        or (
            options.flags & _abi.SCALE and options.scale <= 0
        )  # some of torch's kernels scale after masking
        or (options.flags & _abi.DETERMINISTIC and is_tracked)
    )
    queries, keys, (left, right) = q.shape[2], k.shape[2], window_of(options)
    is_plain = not (needs_scores or options.chunk or "mask" in arrays or 0 <= left < keys - 1)
    is_plain = is_plain and q.numel() > 0 and k.numel() > 0
    if is_plain and not 0 <= right < queries - 1:
        out, lse = _sdpa(options, q, k, v), q.new_empty(0)
    elif is_plain and right == 0 and queries == keys:
        out, lse = _sdpa(options, q, k, v, is_causal=True), q.new_empty(0)
    else:
        out, lse = _in_blocks(options, arrays, q, k, v, needs_scores)
    return out.transpose(1, 2).contiguous(), lse
