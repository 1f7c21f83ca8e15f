"""The two passes of cross-entropy over the logits. Neither keeps anything of their size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oneflash._torch import layers

_KERNEL = layers.Layer(1, 5, 1, "2q2i4f")
_CHUNKS = 16  # so that two float32 copies of one stay well below 16-bit logits
_MOST_AT_ONCE = 1 << 26


class Loss(NamedTuple):
    """See CrossEntropyProblem in src/core/layers.h."""

    scale: float
    smoothing: float
    z_weight: float
    ignore_index: int
    first_class: int
    all_classes: int


def _fits_kernel(logits: Tensor, *others: Tensor) -> bool:
    return (
        layers.can_launch(logits, *others)
        and logits.dtype in layers.FLOATS
        and logits.stride(1) == 1
        and max(logits.shape) < 2**30
    )


def _launch(loss: Loss, labels: Tensor, logits: Tensor, *tensors: Tensor | None) -> None:
    _KERNEL.launch(
        logits,
        *(field for each in (logits, *tensors) for field in layers.rows_of(each)),
        *layers.indices_of(labels),
        loss.ignore_index,
        loss.first_class,
        *logits.shape,
        loss.scale,
        loss.smoothing,
        loss.smoothing / loss.all_classes,
        loss.z_weight,
    )


def _chunks(logits: Tensor) -> Iterator[slice]:
    rows, classes = logits.shape
    step = max(min(-(-rows // _CHUNKS), _MOST_AT_ONCE // max(classes, 1)), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _scaled(logits: Tensor, scale: float) -> Tensor:
    copy = logits.to(torch.float32, copy=True)
    return copy if scale == 1 else copy.mul_(scale)


def _own_columns(loss: Loss, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    column = labels[:, None] - loss.first_class
    clamped = column.clamp(0, logits.shape[1] - 1)
    return clamped, clamped == column


def lse_and_target(
    loss: Loss, logits: Tensor, labels: Tensor, lse: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A given `lse` is that of the unscaled logits."""
    if loss.scale != 1 or loss.smoothing:
        lse = None
    if lse is None and _fits_kernel(logits, labels):
        lse, target = logits.new_empty((2, logits.shape[0]), dtype=torch.float32)
        _launch(loss, labels, logits, lse, target, None, None)
        return lse, target
    column, is_own = _own_columns(loss, logits, labels)
    picked = logits.gather(1, column).float().masked_fill(~is_own, 0)[:, 0]
    target = picked * (loss.scale * (1 - loss.smoothing))
    if lse is None:
        lse = torch.empty_like(target)
        for rows in _chunks(logits):
            scaled = _scaled(logits[rows], loss.scale)
            lse[rows] = scaled.logsumexp(1)
            if loss.smoothing:
                target[rows] += scaled.sum(1) * (loss.smoothing / loss.all_classes)
    return lse.float(), target


def gradient(
    loss: Loss, logits: Tensor, labels: Tensor, lse: Tensor, dlosses: Tensor, inplace: bool
) -> Tensor:
    # Through .data, so that a layer that saved the logits and no longer reads them still runs.
    dlogits = logits.data if inplace else torch.empty_like(logits)
    fits = _fits_kernel(logits, labels, lse, dlosses) and dlogits.stride(1) == 1
    if fits and not layers.may_overlap_itself(dlogits):
        _launch(loss, labels, logits, lse, None, dlosses.float(), dlogits)
        return dlogits
    column, is_own = _own_columns(loss, logits, labels)
    weight = (dlosses * loss.scale)[:, None]
    softmax_weight = weight * (1 + 2 * loss.z_weight * lse[:, None])
    label_weight = weight * is_own * (loss.smoothing - 1)
    for rows in _chunks(logits):
        part = _scaled(logits[rows], loss.scale).sub_(lse[rows, None]).exp_()
        part.mul_(softmax_weight[rows]).scatter_add_(1, column[rows], label_weight[rows])
        if loss.smoothing:
            part.sub_(weight[rows] * (loss.smoothing / loss.all_classes))
        dlogits[rows] = part.masked_fill_(labels[rows, None] == loss.ignore_index, 0)
    return dlogits
