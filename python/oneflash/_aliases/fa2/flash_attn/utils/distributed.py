"""Collectives along the first axis, for tensor and sequence parallelism.

Each `_raw` form returns its result and torch's handle, and has no gradient.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_gather_raw(
    input_: Tensor, process_group: Any, async_op: bool = False
) -> tuple[Tensor, Any]:
    whole = input_.new_empty(dist.get_world_size(process_group) * len(input_), *input_.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(
    input_: Tensor, process_group: Any, async_op: bool = False
) -> tuple[Tensor, Any]:
    ranks = dist.get_world_size(process_group)
    if len(input_) % ranks:
        raise ValueError(f"input_ has {len(input_)} rows, but must have a multiple of {ranks}")
    share = input_.new_empty(len(input_) // ranks, *input_.shape[1:])
    return share, dist.reduce_scatter_tensor(
        share, input_.contiguous(), group=process_group, async_op=async_op
    )


def all_reduce_raw(
    input_: Tensor, process_group: Any, async_op: bool = False
) -> tuple[Tensor, Any]:
    """Overwrites `input_`, if that is contiguous."""
    total = input_.contiguous()
    return total, dist.all_reduce(total, group=process_group, async_op=async_op)


class _Collective(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.group = inputs[1]


class AllGatherFunc(_Collective):
    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return all_gather_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter_raw(gradient, ctx.group)[0], None


class ReduceScatterFunc(_Collective):
    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return reduce_scatter_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_gather_raw(gradient, ctx.group)[0], None


class AllReduceFunc(_Collective):
    """Every rank is taken to compute the same loss from the sum."""

    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return all_reduce_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Replicated(_Collective):
    """Marks an input that every rank holds, and uses for its own share of the work."""

    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return input_.view_as(input_)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce_raw(gradient.clone(), ctx.group)[0], None


all_gather = AllGatherFunc.apply
reduce_scatter = ReduceScatterFunc.apply
all_reduce = AllReduceFunc.apply


def _enter_parallel(x: Tensor, group: Any, sequence_parallel: bool) -> Any:
    """The whole input of a layer whose outputs are split over `group`."""
    if group is None:
        return x
    return all_gather(x, group) if sequence_parallel else _Replicated.apply(x, group)


def _leave_parallel(x: Tensor, group: Any, sequence_parallel: bool) -> Any:
    """The sum of the ranks' partial results."""
    return (reduce_scatter if sequence_parallel else all_reduce)(x, group)


class _HoldsGroup(torch.nn.Module):
    """A process group cannot be copied, so a deep copy of the module shares it."""

    process_group: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        memo[id(self.process_group)] = self.process_group
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def _marked(model: torch.nn.Module, mark: str) -> list[Tensor]:
    """In an order that every rank agrees on."""
    named = dict(model.named_parameters())
    return [named[name] for name in sorted(named) if getattr(named[name], mark, False)]


@torch.no_grad()
def sync_shared_params(model: torch.nn.Module, process_group: Any) -> None:
    """Gives every rank the first one's parameters that are marked `_shared_params`."""
    for parameter in _marked(model, "_shared_params"):
        dist.broadcast(parameter, dist.get_global_rank(process_group, 0), process_group)


@torch.no_grad()
def allreduce_sequence_parallel_grad(model: torch.nn.Module, process_group: Any) -> None:
    """Sums the gradients of the parameters that are marked `_sequence_parallel`."""
    gradients = [p.grad for p in _marked(model, "_sequence_parallel") if p.grad is not None]
    if gradients:
        total, _ = all_reduce_raw(torch.cat([x.flatten() for x in gradients]), process_group)
        for gradient, part in zip(gradients, total.split([x.numel() for x in gradients])):
            gradient.copy_(part.view_as(gradient))


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """A rank's share of `dim`, when pieces of `multiple_of` are dealt out in turn."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of
