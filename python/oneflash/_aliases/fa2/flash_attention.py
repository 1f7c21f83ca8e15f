"""Attention as a torch module, served by oneflash."""

from __future__ import annotations

import torch
from torch import Tensor

import oneflash
from oneflash._arrays import require_torch
from oneflash._options import integer


class FlashAttention(torch.nn.Module):
    """Attention on (batch, heads, length, head_dim) tensors of float32, float16 or bfloat16.

    Its one parameter, `scale`, starts as head_dim ** -0.5 and is frozen unless `learn_scale`.
    """

    def __init__(
        self, head_dim: int, causal: bool = False, dropout: float = 0.0, learn_scale: bool = False
    ) -> None:
        super().__init__()
        if not 1 <= integer("head_dim", head_dim) <= 1024:
            raise ValueError(f"head_dim is {head_dim}, but must be from 1 to 1024")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}, but must be at least 0 and below 1")
        self.head_dim, self.causal, self.dropout = head_dim, causal, dropout
        self.scale = torch.nn.Parameter(torch.tensor(head_dim**-0.5), requires_grad=learn_scale)

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.scale, self.head_dim**-0.5)

    def forward(self, Q: Tensor, K: Tensor, V: Tensor, causal: bool | None = None) -> Tensor:
        require_torch(Q=Q, K=K, V=V)
        if Q.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise TypeError(f"Q has dtype {Q.dtype}, but must be float32, float16 or bfloat16")
        if Q.ndim != 4 or Q.shape[-1] != self.head_dim:
            raise ValueError(
                f"Q has shape {tuple(Q.shape)}, but must be (batch, heads, length, head_dim) with "
                f"head_dim {self.head_dim}"
            )
        # Q carries only the change from the default scale: exactly 1 at first, so nothing rounds.
        change = self.scale / torch.full_like(self.scale, self.head_dim**-0.5)
        out: Tensor = oneflash.attention(
            Q * change,
            K,
            V,
            layout="bhsd",
            causal=self.causal if causal is None else causal,
            dropout=self.dropout if self.training else 0.0,
        )
        return out

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, causal={self.causal}, dropout={self.dropout}"
