"""Cross-entropy as a module."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.utils.distributed import _HoldsGroup
from oneflash._torch.earlier_releases import also_takes


class CrossEntropyLoss(_HoldsGroup):
    @also_takes(
        "label_smoothing lse_square_scale inplace_backward process_group",
        "label_smoothing inplace_backward process_group",
    )
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.return_z_loss = lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(
        self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        def reduced(losses: Tensor) -> Tensor:
            if self.reduction == "mean":
                return losses.sum() / (target.long() != self.ignore_index).sum()
            return losses.sum() if self.reduction == "sum" else losses

        losses, z_losses = cross_entropy_loss(
            input,
            target,
            precomputed_lse,
            self.label_smoothing,
            self.logit_scale,
            self.lse_square_scale,
            self.ignore_index,
            self.inplace_backward,
            self.process_group,
        )
        return (reduced(losses), reduced(z_losses)) if self.return_z_loss else reduced(losses)
