"""A call of flex_attention, less its queries, keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from oneflash._torch.flex.expression import Expression, captured_bit
from oneflash._torch.flex.masks import FlexMask, Shape

Gradients = list[Optional[Tensor]]


class Call(NamedTuple):
    score_mod: Expression
    mask: FlexMask | None
    scale: float
    wants_max: bool = False


def shape_of(q: Tensor, k: Tensor) -> Shape:
    return q.shape[0], q.shape[1], q.shape[2], k.shape[2]


def out_strides(q: Tensor, value_dim: int) -> tuple[int, ...]:
    """As in torch, the result's axes lie in memory in the order of the queries'."""
    order = [2, 1, 0]
    for one, other in ((0, 1), (1, 2), (0, 1)):  # a stable sort that symbolic strides allow
        if q.stride(order[one]) > q.stride(order[other]) > 0:
            order[one], order[other] = order[other], order[one]
    strides = [1] * 4
    step: Any = torch.sym_max(value_dim, 1)
    for axis in order:
        strides[axis], step = step, step * torch.sym_max(q.shape[axis], 1)
    return tuple(strides)


def new_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty_strided((*q.shape[:3], v.shape[3]), out_strides(q, v.shape[3]))


def new_statistic(q: Tensor) -> Tensor:
    """Like lse, for rows that see no key."""
    return q.new_full(q.shape[:3], -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))


class Learned:
    """Sums the gradients of the `wanted` captured tensors, over the pieces of a call."""

    def __init__(self, expression: Expression, wanted: Sequence[bool]) -> None:
        leaves = [x.detach().requires_grad_(want) for x, want in zip(expression.captured, wanted)]
        self.expression = expression._replace(captured=leaves)
        self.places = [place for place, want in enumerate(wanted) if want]
        self.bits = sum(map(captured_bit, self.places))
        self.sums: Gradients = [None] * len(leaves)

    def add(
        self, results: Sequence[Tensor], given: Sequence[Tensor], others: Sequence[Tensor] = ()
    ) -> Gradients:
        """Takes the gradients of `results`, and returns those of `others`."""
        leaves = [self.expression.captured[place] for place in self.places]
        pairs = [pair for pair in zip(results, given) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(others)
        outputs, cotangents = zip(*pairs)
        found = torch.autograd.grad(outputs, [*leaves, *others], cotangents, allow_unused=True)
        for place, gradient in zip(self.places, found):
            if gradient is not None:
                wide = torch.promote_types(gradient.dtype, torch.float32)
                earlier = self.sums[place]
                self.sums[place] = gradient if earlier is None else earlier.to(wide) + gradient
        return list(found[len(leaves) :])

    def gradients(self) -> list[Tensor]:
        pairs = [(self.expression.captured[place], self.sums[place]) for place in self.places]
        return [torch.zeros_like(x) if total is None else total.to(x.dtype) for x, total in pairs]
