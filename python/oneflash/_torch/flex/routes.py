"""From functions and block lists to a traced call, and from that to the route that runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash._torch.arrays import are_plain
from oneflash._torch.derivatives import refuse_tangents
from oneflash._torch.direct import is_traced
from oneflash._torch.dispatch import needs_gradient
from oneflash._torch.flex import chunks, operators
from oneflash._torch.flex.call import Call, shape_of
from oneflash._torch.flex.expression import IDENTITY
from oneflash._torch.flex.masks import FlexMask
from oneflash._torch.flex.passes import FlexAttention, Passes, warn_of_slowness
from oneflash._torch.flex.tracing import trace

NO_BLOCKS = 1 << 30  # the block size of the mask that torch puts in place of None


def make_call(
    query: Tensor,
    key: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: Sequence[Any] | None,
    scale: float,
    wants_max: bool,
    score_extra: Sequence[Any] = (),
    mask_extra: Sequence[Any] = (),
) -> Call:
    """`block_mask` is BlockMask.as_tuple(): lengths, lists, block sizes and mask_mod."""
    score, mask = IDENTITY, None
    if 0 in shape_of(query, key):
        return Call(score, mask, scale, wants_max)
    if score_mod is not None:
        score = trace("score_mod", score_mod, score_extra, query)
    if block_mask is not None:
        mask_mod = trace("mask_mod", block_mask[-1], mask_extra, query)
        if needs_gradient(mask_mod.captured):
            raise ValueError("mask_mod captures a tensor that requires a gradient: detach it")
        mask = FlexMask(mask_mod, [x for x in block_mask[2:6] if x is not None], block_mask[-3:-1])
        if mask.block_size[0] == NO_BLOCKS and mask.is_only_blocks:
            mask = None
    return Call(score, mask, scale, wants_max)


def opacity(call: Call) -> str:
    return call.score_mod.opacity or (call.mask.mask_mod.opacity if call.mask else "")


def _in_one_type(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    kind, dtype = tensors[0].device.type, tensors[0].dtype
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    elif dtype.itemsize == 1:
        dtype = torch.bfloat16
    return [x if x.dtype == dtype else x.to(dtype) for x in tensors]


def attend(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Any]:
    """out, lse and, if they are wanted, the largest scores."""
    q, k, v = _in_one_type((query, key, value))
    if k.shape[0] != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    tensors = q, k, v, *call.score_mod.captured
    refuse_tangents(dict(zip(("query", "key", "value"), tensors)))
    for captured in tensors[3:]:
        refuse_tangents({"a tensor that score_mod captures": captured})
    of_mask = (*call.mask.lists, *call.mask.mask_mod.captured) if call.mask else ()
    results: Sequence[Any] | None = None
    if not opacity(call):
        if is_traced() or not are_plain((*tensors, *of_mask)):
            results = operators.attend(call, q, k, v)
        elif needs_gradient(tensors):
            results = FlexAttention.apply(Passes(call, q, k, v), *tensors)
        else:
            results = Passes(call, q, k, v).forward(q, k, v)
    if results is None:
        results = chunks.attend_under_autograd(call, q, k, v)
        warn_of_slowness(opacity(call) or "a tracer cannot hold one of the functions that it calls")
    return (results[0].to(query.dtype), *results[1:]) if query.dtype.itemsize == 1 else results


def trace_and_attend(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Sequence[Any]:
    return attend(make_call(query, key, *others), query, key, value)


@functools.cache
def out_of_the_compilers_sight() -> Callable[..., Sequence[Any]]:
    """Where torch.compile has given up on a caller, it would still try each function below."""
    unseen: Callable[..., Sequence[Any]] = torch.compiler.disable(trace_and_attend)
    return unseen
