"""Turns tensors (..., heads, rows, dim) that broadcast into (batch, heads, rows, dim)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from oneflash._arrays import Arrays

NAMES = ("query", "key", "value", "attn_mask")
MAX_HEAD_DIM = 1024
_MOST_HEADS = 65535


def hint(size: Any) -> int | None:
    """A symbolic size's example, read without a guard. None if it depends on data."""
    found: int | None = size if isinstance(size, int) else size.node.hint
    return found


def _leading_shape(shapes: Sequence[Sequence[int]], kept: int) -> list[int]:
    """What all but the last `kept` axes broadcast to."""
    leading = [1] * max(max(map(len, shapes)) - kept, 0)
    for name, shape in zip(NAMES, shapes):
        for axis in range(-1, kept - len(shape) - 1, -1):
            if leading[axis] == 1:
                leading[axis] = shape[axis - kept]
            elif shape[axis - kept] != 1 and shape[axis - kept] != leading[axis]:
                raise ValueError(
                    f"{name} has shape {tuple(shape)}, but its leading axes must broadcast to "
                    f"{tuple(leading)}"
                )
    return leading


def _match_heads(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, ...]:
    if q.shape[1] == 1 and not enable_gqa and (k.shape[1] != 1 or v.shape[1] != 1):
        q = q.expand(-1, max(k.shape[1], v.shape[1]), -1, -1)
    heads = q.shape[1]
    for name, count in (("key", k.shape[1]), ("value", v.shape[1])):
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            raise ValueError(
                f"{name} has {count} heads, but must have 1 or the {heads} of query, or with "
                "enable_gqa=True a divisor of that"
            )
    if k.shape[1] != v.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    return q, k, v


class Folding(NamedTuple):
    """How one call's axes become ours."""

    leading: list[int]  # the axes that make up the batch
    has_heads: bool  # else the axis before the rows is among them
    enable_gqa: bool

    @classmethod
    def of(cls, tensors: Sequence[Tensor], enable_gqa: bool, prefers_heads: bool) -> Folding:
        """`prefers_heads` takes the first of three axes for heads, as torch's fused kernels do."""
        shapes = [tensor.shape for tensor in tensors]
        for name, shape in zip(NAMES[:3], shapes):
            if len(shape) < 2:
                raise ValueError(f"{name} has shape {tuple(shape)}, but needs 2 axes or more")
        # To torch the axis before the rows is like any other, so it may pass our limit on heads.
        rank = max(map(len, shapes))
        heads = [hint(shape[-3]) or 0 for shape in shapes if len(shape) >= 3]
        fits = all(0 < count <= _MOST_HEADS for count in heads)
        has_heads = (enable_gqa and rank >= 3) or (rank >= 4 - prefers_heads and fits)
        return cls(_leading_shape(shapes, 3 if has_heads else 2), has_heads, enable_gqa)

    def _fold(self, x: Tensor, may_share: bool = False) -> Tensor:
        leading, kept = self.leading, 3 if self.has_heads else 2
        if x.ndim == kept + 1 and len(leading) == 1 and x.shape[0] == leading[0]:
            return x if self.has_heads else x.unsqueeze(1)
        last = (*[1] * kept, *x.shape)[-kept:]
        four = last if self.has_heads else (1, *last)
        if may_share and math.prod(x.shape[:-kept]) == 1:
            return x if x.ndim <= 2 or x.ndim == 4 else x.reshape(1, *four)
        return x.expand(*leading, *last).reshape(math.prod(leading), *four)

    def fold(self, tensors: Sequence[Tensor]) -> Arrays:
        """The call's arrays. Those that need no change are the tensors given."""
        q, k, v = map(self._fold, tensors[:3])
        q, k, v = _match_heads(q, k, v, self.enable_gqa)
        arrays = {"q": q, "k": k, "v": v}
        for mask in tensors[3:]:
            arrays["bias" if mask.is_floating_point() else "mask"] = self._fold(mask, True)
        return arrays

    def unfold(self, out: Tensor) -> Tensor:
        if self.has_heads and len(self.leading) == 1:
            return out
        return out.reshape(*self.leading, *out.shape[1 if self.has_heads else 2 :])


def mask_fits_scores(query: Tensor, key: Tensor, mask: Tensor) -> bool:
    """torch adds the mask to the scores in place, so the mask may not enlarge them."""
    if mask.ndim > max(query.ndim, key.ndim):
        return False
    for axis in range(-3, -mask.ndim - 1, -1):
        extents = [x.shape[axis] for x in (query, key) if x.ndim >= -axis]
        if mask.shape[axis] != 1 and all(extent == 1 for extent in extents):
            return False
    return True
