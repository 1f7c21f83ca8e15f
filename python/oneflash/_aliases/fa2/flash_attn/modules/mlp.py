"""Feed-forward blocks. The attribute names are those in existing checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flash_attn.ops.fused_dense import (  # noqa: F401
    ColumnParallelLinear,
    FusedMLP,
    ParallelFusedMLP,
    RowParallelLinear,
)


class Mlp(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = hidden_features or 4 * in_features
        self.activation, self.return_residual = activation, return_residual
        self.fc1 = nn.Linear(in_features, hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        out = self.fc2(self.activation(self.fc1(x)))
        return (out, x) if self.return_residual else out


def _gated_width(in_features: int, hidden_features: int | None, multiple_of: int) -> int:
    hidden = hidden_features or 8 * in_features // 3
    return hidden + -hidden % multiple_of


class GatedMlp(nn.Module):
    """The second half of fc1's output gates the first."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = _gated_width(in_features, hidden_features, multiple_of)
        self.activation, self.return_residual = activation, return_residual
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        values, gates = self.fc1(x).chunk(2, -1)
        out = self.fc2(values * self.activation(gates))
        return (out, x) if self.return_residual else out


class ParallelMLP(Mlp):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.gelu,
        process_group: Any = None,
        sequence_parallel: bool = True,
        bias1: bool = True,
        bias2: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        hidden, out = hidden_features or 4 * in_features, out_features or in_features
        settings = sequence_parallel, 1, device, dtype
        self.activation, self.return_residual = activation, False
        self.fc1 = ColumnParallelLinear(in_features, hidden, process_group, bias1, *settings)
        self.fc2 = RowParallelLinear(hidden, out, process_group, bias2, *settings)


class ParallelGatedMlp(GatedMlp):
    def __init__(
        self,
        in_features: int,
        process_group: Any,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        hidden = _gated_width(in_features, hidden_features, multiple_of)
        out, settings = out_features or in_features, (sequence_parallel, 1, device, dtype)
        self.activation, self.return_residual = activation, False
        self.fc1 = ColumnParallelLinear(in_features, 2 * hidden, process_group, bias1, *settings)
        self.fc2 = RowParallelLinear(hidden, out, process_group, bias2, *settings)
