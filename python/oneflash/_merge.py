"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from oneflash import _calls
from oneflash._arrays import Array, is_torch, refuse_device
from oneflash._kinds import kind_of, plain_kind_of
from oneflash._options import is_heads_first


def _stacked(name: str, parts: Array | Sequence[Array]) -> Array:
    if not isinstance(parts, (list, tuple)):
        kind_of(name, parts)
        return parts
    if not parts:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    kind = kind_of(f"{name}[0]", parts[0])
    for index, part in enumerate(parts):
        if type(kind_of(f"{name}[{index}]", part)) is not type(kind):
            kind.refuse_kind(f"{name}[{index}]", part)
        if kind.place(part) != kind.place(parts[0]):
            refuse_device(f"{name}[{index}]", kind.place(part), kind.place(parts[0]))
        if part.shape != parts[0].shape:
            raise ValueError(
                f"{name}[{index}] has shape {tuple(part.shape)}, but must match {name}[0], "
                f"{tuple(parts[0].shape)}"
            )
    return kind.stack(parts)


def merge_rows(outs: Array, lses: Array, dtype: Any) -> tuple[Array, Array]:
    """Merges `outs` (parts, ..., heads, dim) with `lses` (parts, ..., heads)."""
    flat = (outs.shape[0], math.prod(outs.shape[1:-2]), outs.shape[-2])
    flat_outs, flat_lses = outs.reshape(*flat, outs.shape[-1]), lses.reshape(flat)
    if is_torch(outs):
        import oneflash._torch.dispatch as dispatch

        out, lse = dispatch.merge(flat_outs, flat_lses, dtype)
    else:
        kind = plain_kind_of("outs", outs)
        flat_outs = kind.addressable("outs", flat_outs)
        flat_lses = kind.addressable("lses", flat_lses)
        out, lse = _calls.merge(kind, flat_outs, flat_lses, flat_outs.dtype)
    return out.reshape(outs.shape[1:]), lse.reshape(lses.shape[1:])


def merge(
    outs: Array | Sequence[Array], lses: Array | Sequence[Array], *, layout: str = "bshd"
) -> tuple[Array, Array]:
    """The (out, lse) of attention over all keys, from those over disjoint parts of them.

    Each argument is a list of results of `return_lse=True`, or one array that stacks them. A part
    whose lse is infinite is empty, and its values are not read.
    """
    outs, lses = _stacked("outs", outs), _stacked("lses", lses)
    if outs.ndim not in (4, 5):
        raise ValueError(
            f"outs has parts of shape {tuple(outs.shape[1:])}, but they must be "
            "(batch, queries, heads, dim) or (tokens, heads, dim)"
        )
    heads_first = is_heads_first(layout)
    expected = tuple(outs.shape[:-1])
    if not heads_first:
        expected = (*expected[:-2], expected[-1], expected[-2])
    if tuple(lses.shape) != expected:
        raise ValueError(f"lses has shape {tuple(lses.shape)}, but outs calls for {expected}")
    if heads_first:
        return merge_rows(outs, lses, outs.dtype)
    out, lse = merge_rows(outs, lses.swapaxes(-1, -2), outs.dtype)
    return out, kind_of("outs", outs).contiguous(lse.swapaxes(-1, -2))
