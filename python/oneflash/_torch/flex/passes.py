"""Both passes of a call on real tensors: in the kernels if they can, and else in chunks."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash._torch.derivatives import first_order
from oneflash._torch.flex import chunks, forms, kernels, mask_cache
from oneflash._torch.flex.call import Call, Learned, new_out, new_statistic, shape_of
from oneflash._torch.flex.forms import Form
from oneflash._torch.flex.masks import KernelMask
from oneflash._torch.sdpa.shapes import MAX_HEAD_DIM

_warned: set[str] = set()


def warn_of_slowness(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        message = f"oneflash's flex_attention is exact but slow here: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def choose(call: Call, q: Tensor, v: Tensor) -> tuple[Form | None, str]:
    """What the kernels are to compute, if anything, and why the call is slow, if it is."""
    if q.dtype == torch.float64:
        return None, "the kernels have no float64"
    if not all(0 < x.shape[3] <= MAX_HEAD_DIM for x in (q, v)):
        return None, f"the kernels take head dims from 1 to {MAX_HEAD_DIM}"
    try:
        form = forms.form_of(call.score_mod.root)
    except forms.Unrecognised as what:
        return None, (
            f"score_mod {what}, and the kernels have only a scale, a softcap and added terms"
        )
    if not all(map(forms.is_cheap, form.terms)):
        return form, "score_mod adds a term that must be computed for each query and key"
    return form, ""


class Passes:
    def __init__(self, call: Call, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.call, self.is_empty = call, 0 in shape_of(q, k)
        self.form, reason = (None, "") if self.is_empty else choose(call, q, v)
        self.mask = KernelMask()
        if self.form and call.mask:
            self.mask = mask_cache.converted(call.mask, shape_of(q, k))
        if reason:
            warn_of_slowness(reason)

    def holding(self, captured: Sequence[Tensor]) -> Passes:
        """The same with other tensors for score_mod: between the passes, autograd holds them."""
        other = copy.copy(self)
        other.call = self.call._replace(score_mod=self.call.score_mod._replace(captured=captured))
        return other

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """out, lse and, if they are wanted, the largest scores."""
        if self.is_empty:
            out, lse, *largest = new_out(q, v).zero_(), new_statistic(q), new_statistic(q)
        elif self.form:
            out, lse, *largest = kernels.forward(self.call, self.form, self.mask, q, k, v)
        else:
            out, lse, *largest = chunks.forward(self.call, q, k, v)
        return out, lse, largest[0] if self.call.wants_max else None

    def backward(
        self, saved: Sequence[Tensor], dout: Tensor, dlse: Tensor | None, wanted: Sequence[bool]
    ) -> list[Tensor]:
        """From q, k, v, out and lse: dq, dk, dv, and those of the `wanted` captured tensors."""
        learned = Learned(self.call.score_mod, wanted)
        if self.is_empty:
            gradients = [x.new_zeros(x.shape) for x in saved[:3]]
        elif self.form:
            gradients = kernels.backward(
                self.call, self.form, self.mask, learned, saved, dout, dlse
            )
        else:
            gradients = chunks.backward(self.call, learned, saved[:3], dout, dlse)
        return [*gradients, *learned.gradients()]


def spread_out(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """With None for each that was not wanted."""
    found = iter(gradients)
    return [next(found) if want else None for want in wanted]


class FlexAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor
    ) -> Any:
        out, lse, largest = passes.forward(q, k, v)
        call = passes.call
        # Chunks evaluate the mask again, so autograd must notice if it has changed by then.
        watched = [*call.mask.lists, *call.mask.mask_mod.captured] if call.mask else []
        ctx.save_for_backward(q, k, v, out, lse, *captured, *(() if passes.form else watched))
        ctx.passes = passes.holding([])
        ctx.set_materialize_grads(False)
        if largest is not None:
            ctx.mark_non_differentiable(largest)
        return out, lse, largest

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: object) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        passes = ctx.passes.holding(saved[5 : 5 + len(wanted)])
        dout = torch.zeros_like(saved[3]) if dout is None else dout
        gradients = first_order(
            lambda: tuple(passes.backward(saved[:5], dout, dlse, wanted)), (*saved, dout)
        )
        return None, *gradients[:3], *spread_out(gradients[3:], wanted)
