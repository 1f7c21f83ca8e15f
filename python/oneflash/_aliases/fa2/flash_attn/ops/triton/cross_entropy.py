"""Cross-entropy that keeps nothing the size of the logits but the logits themselves."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from oneflash._arrays import require_torch
from oneflash._torch.earlier_releases import Applies, also_takes
from oneflash._torch.layers.cross_entropy import Loss, gradient, lse_and_target


class _CrossEntropy(torch.autograd.Function):
    """With a process group, each rank holds an equal, consecutive share of the classes."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        lse: Tensor | None,
        smoothing: float,
        scale: float,
        z_weight: float,
        ignore_index: int,
        inplace: bool,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        rank, ranks = (
            (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        )
        classes = logits.shape[1] * ranks
        loss = Loss(scale, smoothing, z_weight, ignore_index, rank * logits.shape[1], classes)
        lse, target = lse_and_target(loss, logits, labels, lse)
        if ranks > 1:
            shares = [torch.empty_like(target) for _ in range(ranks)]
            dist.all_gather(shares, lse.contiguous(), group=group)
            dist.all_reduce(target, group=group)
            lse = torch.stack(shares).logsumexp(0)

        ignored = labels == ignore_index
        # Reading the labels back would stall a GPU, so one that is no class gives NaN.
        lse = lse.masked_fill((labels < 0) | (labels >= classes), torch.nan)
        z_losses = (z_weight * lse.square()).masked_fill(ignored, 0)
        ctx.save_for_backward(logits, labels.clone(), lse)  # the caller may reuse its own
        ctx.loss, ctx.inplace = loss, inplace
        ctx.mark_non_differentiable(z_losses)
        return (lse - target + z_losses).masked_fill(ignored, 0), z_losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor, _: Tensor) -> tuple[Any, ...]:
        logits, labels, lse = ctx.saved_tensors
        dlogits = gradient(ctx.loss, logits, labels, lse, dlosses, ctx.inplace)
        return (dlogits, *[None] * 8)


@also_takes(
    "labels label_smoothing logit_scale lse_square_scale ignore_index inplace_backward "
    "process_group",
    "labels label_smoothing logit_scale lse_square_scale ignored_index inplace_backward "
    "process_group",
    "labels label_smoothing lse_square_scale ignored_index inplace_backward process_group",
)
def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the part of it that is lse_square_scale * lse ** 2.

    With `inplace_backward` the gradient overwrites the logits.
    """
    require_torch(logits=logits, labels=labels)
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"logits and labels have shapes {tuple(logits.shape)} and {tuple(labels.shape)}, but "
            "must be (tokens, classes) and (tokens,)"
        )
    if labels.is_floating_point():
        raise TypeError(f"labels has dtype {labels.dtype}, but must hold integers")
    if precomputed_lse is not None and precomputed_lse.shape != labels.shape:
        raise ValueError(
            f"precomputed_lse has shape {tuple(precomputed_lse.shape)}, but must be "
            f"{tuple(labels.shape)}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    settings = label_smoothing, logit_scale, lse_square_scale, ignore_index, inplace_backward
    results: tuple[Tensor, Tensor] = _CrossEntropy.apply(
        logits, labels.long(), precomputed_lse, *settings, process_group
    )
    return results


class CrossEntropyLoss(Applies):
    function = staticmethod(cross_entropy_loss)
