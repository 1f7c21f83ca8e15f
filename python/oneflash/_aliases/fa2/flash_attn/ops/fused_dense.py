"""Linear layers and MLPs, whole or split over a process group.

torch picks the kernels, so `heuristic` and `save_pre_act` choose nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from flash_attn.ops.activations import gelu_fwd, sqrelu_fwd
from flash_attn.utils.distributed import (
    _enter_parallel,
    _HoldsGroup,
    _leave_parallel,
    get_dim_for_local_rank,
)
from oneflash._torch.earlier_releases import Applies, also_takes

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_approx": gelu_fwd,
    "relu": torch.relu,
    "sqrelu": sqrelu_fwd,
}


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    """With a group, `weight` is this rank's share of the output features."""
    out = functional.linear(_enter_parallel(x, process_group, sequence_parallel), weight, bias)
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


def _own_share(name: str, features: int, group: Any, multiple_of: int) -> int:
    if features % multiple_of:
        raise ValueError(f"{name} is {features}, but must be a multiple of {multiple_of}")
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    return get_dim_for_local_rank(features, ranks, rank, multiple_of)


class ColumnParallelLinear(nn.Linear, _HoldsGroup):
    """Each rank computes a share of the output features."""

    @also_takes("sequence_parallel device dtype")
    def __init__(
        self,
        in_features: int,
        out_features: int,
        process_group: Any,
        bias: bool = True,
        sequence_parallel: bool = True,
        multiple_of: int = 1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        share = _own_share("out_features", out_features, process_group, multiple_of)
        super().__init__(in_features, share, bias, device, dtype)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(_enter_parallel(x, self.process_group, self.sequence_parallel))


class RowParallelLinear(nn.Linear, _HoldsGroup):
    """Each rank takes a share of the input features. The first has the bias."""

    @also_takes("sequence_parallel device dtype")
    def __init__(
        self,
        in_features: int,
        out_features: int,
        process_group: Any,
        bias: bool = True,
        sequence_parallel: bool = True,
        multiple_of: int = 1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        share = _own_share("in_features", in_features, process_group, multiple_of)
        has_bias = bias and dist.get_rank(process_group) == 0
        super().__init__(share, out_features, has_bias, device, dtype)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

    def forward(self, x: Tensor) -> Any:
        return _leave_parallel(super().forward(x), self.process_group, self.sequence_parallel)


def _check_settings(activation: str, checkpoint_lvl: int) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}, but must be one of {list(_ACTIVATIONS)}")
    if checkpoint_lvl not in (0, 1, 2):
        raise ValueError(f"checkpoint_lvl is {checkpoint_lvl!r}, but must be 0, 1 or 2")


def fused_mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "gelu_approx",
    save_pre_act: bool = True,
    return_residual: bool = False,
    checkpoint_lvl: int = 0,
    heuristic: Any = 0,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    """The backward recomputes the activation at `checkpoint_lvl` 1, and at 2 the first layer too.

    With a group the result is this rank's partial sum.
    """
    _check_settings(activation, checkpoint_lvl)

    def second(hidden: Tensor) -> Tensor:
        return functional.linear(_ACTIVATIONS[activation](hidden), weight2, bias2)

    def both(whole: Tensor) -> Tensor:
        return second(functional.linear(whole, weight1, bias1))

    whole = _enter_parallel(x, process_group, sequence_parallel)
    if checkpoint_lvl == 1:
        out = checkpoint(second, functional.linear(whole, weight1, bias1), use_reentrant=False)
    else:
        out = checkpoint(both, whole, use_reentrant=False) if checkpoint_lvl else both(whole)
    return (out, x) if return_residual else out


class FusedDenseFunc(Applies):
    function = staticmethod(fused_dense_func)


class FusedMLPFunc(Applies):
    @staticmethod
    def function(x: Tensor, weight1: Tensor, bias1: Any, weight2: Tensor, *others: Any) -> Any:
        return fused_mlp_func(x, weight1, weight2, bias1, *others)


class _FusedMLP(nn.Module):
    fc1: nn.Linear
    fc2: nn.Linear

    def __init__(self, activation: str, checkpoint_lvl: int, heuristic: Any) -> None:
        super().__init__()
        _check_settings(activation, checkpoint_lvl)
        self.activation, self.checkpoint_lvl, self.heuristic = activation, checkpoint_lvl, heuristic

    def _run(self, x: Tensor, group: Any, sequence_parallel: bool) -> Any:
        out = fused_mlp_func(
            x,
            self.fc1.weight,
            self.fc2.weight,
            self.fc1.bias,
            self.fc2.bias,
            self.activation,
            checkpoint_lvl=self.checkpoint_lvl,
            process_group=group,
            sequence_parallel=sequence_parallel,
        )
        return out if group is None else _leave_parallel(out, group, sequence_parallel)


class FusedMLP(_FusedMLP):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: Any = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, checkpoint_lvl, heuristic)
        hidden = hidden_features or 4 * in_features
        self.return_residual = return_residual
        self.fc1 = nn.Linear(in_features, hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        out = self._run(x, process_group, True)
        return (out, x) if self.return_residual else out


class ParallelFusedMLP(_FusedMLP, _HoldsGroup):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: str = "gelu_approx",
        process_group: Any = None,
        bias1: bool = True,
        bias2: bool = True,
        sequence_parallel: bool = True,
        checkpoint_lvl: int = 0,
        heuristic: Any = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, checkpoint_lvl, heuristic)
        if process_group is None:
            raise ValueError("process_group is None, but must be a process group")
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        hidden, out = hidden_features or 4 * in_features, out_features or in_features
        settings = sequence_parallel, 1, device, dtype
        self.fc1 = ColumnParallelLinear(in_features, hidden, process_group, bias1, *settings)
        self.fc2 = RowParallelLinear(hidden, out, process_group, bias2, *settings)

    def forward(self, x: Tensor) -> Any:
        return self._run(x, self.process_group, self.sequence_parallel)
