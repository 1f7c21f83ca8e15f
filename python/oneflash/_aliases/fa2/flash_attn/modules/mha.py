"""Multi-head attention modules. The attribute names are those in existing checkpoints.

All of them run on oneflash, so `use_flash_attn` and `fused_bias_fc` choose nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.modules._inner_attention import (
    CrossAttention,
    FlashCrossAttention,
    FlashSelfAttention,
    SelfAttention,
)
from flash_attn.ops.fused_dense import ColumnParallelLinear, FusedDense, RowParallelLinear
from flash_attn.utils.distributed import _HoldsGroup, get_dim_for_local_rank
from oneflash._options import integer
from oneflash._torch.earlier_releases import also_takes

__all__ = [
    "MHA",
    "ColumnParallelLinear",
    "CrossAttention",
    "FlashCrossAttention",
    "FlashSelfAttention",
    "FusedDense",
    "LinearResidual",
    "ParallelMHA",
    "RotaryEmbedding",
    "RowParallelLinear",
    "SelfAttention",
    "get_alibi_slopes",
]


def get_alibi_slopes(nheads: int) -> list[float]:
    """A geometric series for a power of two; further heads fall between its terms."""
    if integer("nheads", nheads) < 1:
        raise ValueError(f"nheads is {nheads}, but must be 1 or more")
    whole = 1 << int(nheads).bit_length() - 1
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(nheads - whole))]
    return [2.0 ** (-8 * step / whole) for step in steps]


class LinearResidual(nn.Linear):
    def forward(self, input: Tensor) -> Any:
        return super().forward(input), input


def _cache_of(state: Any, layer_idx: int | None, kv: Tensor) -> Tensor:
    """The entries of a layer's cache for the batch in `kv`. `state` is like InferenceParams."""
    if layer_idx is None:
        raise ValueError("inference_params is given, so the module needs a layer_idx")
    caches = state.key_value_memory_dict
    if layer_idx not in caches:
        caches[layer_idx] = kv.new_empty(state.max_batch_size, state.max_seqlen, *kv.shape[2:])
    cache: Tensor = caches[layer_idx].narrow(0, state.batch_size_offset, len(kv))
    return cache


def _update_kv_cache(kv: Tensor, inference_params: Any, layer_idx: int | None) -> Tensor:
    """Stores kv, which is (batch, rows, 2, heads, dim), and returns all the rows so far."""
    cache, start = _cache_of(inference_params, layer_idx, kv), inference_params.seqlen_offset
    cache.narrow(1, start, kv.shape[1]).copy_(kv)
    return cache[:, : start + kv.shape[1]]


def _convolved(convolution: nn.Module, x: Tensor) -> Tensor:
    """A causal convolution along the rows of (batch, rows, channels)."""
    out: Tensor = convolution(x.mT)[..., : x.shape[1]].mT
    return out.contiguous()


class _MultiHead(nn.Module):
    """What lies between the projections."""

    out_proj: nn.Linear

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None,
        layer_idx: int | None,
        checkpointing: bool,
        use_flash_attn: bool,
    ) -> None:
        super().__init__()
        self.num_heads, self.num_heads_kv = num_heads, num_heads_kv or num_heads
        if (
            min(num_heads, self.num_heads_kv) < 1
            or embed_dim % num_heads
            or num_heads % self.num_heads_kv
        ):
            raise ValueError(
                f"num_heads is {num_heads}, but must divide embed_dim, {embed_dim}, and be a "
                f"multiple of num_heads_kv, {self.num_heads_kv}"
            )
        self.embed_dim, self.head_dim = embed_dim, embed_dim // num_heads
        self.layer_idx, self.checkpointing = layer_idx, checkpointing
        self.use_flash_attn = use_flash_attn
        self._kv_dim = 2 * self.num_heads_kv * self.head_dim

    def _add_rotary(self, dim: int, *settings: Any) -> None:
        self.rotary_emb_dim = dim
        if dim:
            self.rotary_emb = RotaryEmbedding(dim, *settings)

    def _add_attention(
        self,
        causal: bool,
        scale: float | None,
        dropout: float,
        window: Sequence[int],
        slopes: list[float] | None,
        device: Any,
    ) -> None:
        self.causal = causal
        self.inner_attn = FlashSelfAttention(causal, scale, dropout, window)
        self.inner_cross_attn = FlashCrossAttention(causal, scale, dropout, None, window)
        for inner in (self.inner_attn, self.inner_cross_attn) if slopes else ():
            values = torch.tensor(slopes, dtype=torch.float32, device="cpu")
            inner._hold("alibi_slopes", values, device)

    @also_takes("dtype fused_ft_kernel")
    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = (batch_size, max_seqlen, 2, self._kv_dim // (2 * self.head_dim), self.head_dim)
        return self.out_proj.weight.new_empty(shape, dtype=dtype)

    def _update_kv_cache(self, kv: Tensor, inference_params: Any) -> Tensor:
        return _update_kv_cache(kv, inference_params, self.layer_idx)

    def _attend_to_cache(self, q: Tensor, kv: Tensor, state: Any) -> Tensor:
        cache, filled = _cache_of(state, self.layer_idx, kv), state.seqlen_offset
        if filled and state.lengths_per_sample is not None:
            filled = state.lengths_per_sample.narrow(0, state.batch_size_offset, len(q))
        if self.rotary_emb_dim:
            q, kv = self.rotary_emb(q, kv, filled, state.max_seqlen)
        return self.inner_cross_attn.attend_to_cache(q, kv, cache, filled)

    def _mix(self, q: Tensor, kv: Tensor, state: Any, **options: Any) -> Tensor:
        """From the projections' outputs to the last one's input."""
        q, kv = q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))
        if state is not None:
            return self._attend_to_cache(q, kv, state).flatten(-2)
        if self.rotary_emb_dim:
            q, kv = self.rotary_emb(q, kv)
        if self.checkpointing:
            mixed = checkpoint(self.inner_cross_attn, q, kv, use_reentrant=False, **options)
        else:
            mixed = self.inner_cross_attn(q, kv, **options)
        return torch.flatten(mixed, -2)


# Runs of parameters that earlier releases share.
_FIRST_OPTIONS = "qkv_proj_bias out_proj_bias dropout softmax_scale causal layer_idx"
_ROTARY = "rotary_emb_dim rotary_emb_base rotary_emb_scale_base rotary_emb_interleaved"
_LAST_OPTIONS = "fused_bias_fc use_flash_attn return_residual checkpointing device dtype"


class MHA(_MultiHead):
    """Self- or cross-attention with its projections."""

    @also_takes(
        f"use_alibi {_LAST_OPTIONS}",
        f"rotary_emb_interleaved {_LAST_OPTIONS}",
        f"num_heads cross_attn {_FIRST_OPTIONS} dwconv {_ROTARY} {_LAST_OPTIONS}",
    )
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Sequence[int] = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, num_heads_kv, layer_idx, checkpointing, use_flash_attn
        )
        self.cross_attn, self.dwconv, self.return_residual = cross_attn, dwconv, return_residual

        def convolution(channels: int) -> nn.Module:
            return nn.Conv1d(
                channels, channels, 3, 1, 2, groups=channels, device=device, dtype=dtype
            )

        rotary = rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base
        self._add_rotary(rotary_emb_dim, *rotary, device)
        if cross_attn:
            self.Wq = nn.Linear(embed_dim, embed_dim, qkv_proj_bias, device, dtype)
            self.Wkv = nn.Linear(embed_dim, self._kv_dim, qkv_proj_bias, device, dtype)
        else:
            self.Wqkv = nn.Linear(embed_dim, embed_dim + self._kv_dim, qkv_proj_bias, device, dtype)
        if dwconv and self.num_heads_kv == num_heads:
            self.dwconv_qkv = convolution(embed_dim + self._kv_dim)
        elif dwconv:
            self.dwconv_q, self.dwconv_kv = convolution(embed_dim), convolution(self._kv_dim)
        slopes = get_alibi_slopes(num_heads) if use_alibi else None
        self._add_attention(causal, softmax_scale, dropout, window_size, slopes, device)
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def _project(self, x: Tensor, x_kv: Tensor | None, subset: Any) -> tuple[Tensor, Tensor]:
        sizes = [self.embed_dim, self._kv_dim]
        if self.cross_attn:
            q, kv = (
                self.Wq(x if subset is None else x[:, subset]),
                self.Wkv(x if x_kv is None else x_kv),
            )
        elif x_kv is not None or subset is not None:
            raise ValueError("x_kv or mixer_subset is given, but they need cross_attn=True")
        else:
            q, kv = self.Wqkv(x).split(sizes, -1)
        if self.dwconv and self.num_heads_kv == self.num_heads:
            q, kv = _convolved(self.dwconv_qkv, torch.cat([q, kv], -1)).split(sizes, -1)
        elif self.dwconv:
            q, kv = _convolved(self.dwconv_q, q), _convolved(self.dwconv_kv, kv)
        return q, kv

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        """x is (batch, rows, embed_dim), or with `cu_seqlens` (tokens, embed_dim).

        `key_padding_mask` is (batch, keys), True for the keys to keep.
        """
        if cu_seqlens is not None and (self.dwconv or self.rotary_emb_dim):
            raise ValueError("cu_seqlens is given, but dwconv and rotary_emb_dim need padded input")
        ragged = key_padding_mask is not None or cu_seqlens is not None
        if inference_params is not None and (ragged or self.dwconv):
            raise ValueError(
                "inference_params cannot go with key_padding_mask, cu_seqlens or dwconv"
            )
        if key_padding_mask is not None:
            kwargs["mask"] = key_padding_mask.bool()[:, None, None]
        q, kv = self._project(x, x_kv, mixer_subset)
        out = self.out_proj(self._mix(q, kv, inference_params, cu_seqlens=cu_seqlens, **kwargs))
        return (out, x) if self.return_residual else out


class ParallelMHA(_MultiHead, _HoldsGroup):
    """Self-attention whose key heads, with their query heads, are split over a process group."""

    @also_takes(
        "use_alibi use_flash_attn checkpointing sequence_parallel device dtype",
        "rotary_emb_interleaved use_flash_attn checkpointing sequence_parallel device dtype",
        f"process_group {_FIRST_OPTIONS} {_ROTARY} "
        "use_flash_attn checkpointing sequence_parallel device dtype",
    )
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        process_group: Any,
        num_heads_kv: int | None = None,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Sequence[int] = (-1, -1),
        use_flash_attn: bool = False,
        checkpointing: bool = False,
        sequence_parallel: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, num_heads_kv, layer_idx, checkpointing, use_flash_attn
        )
        self.process_group = process_group
        self.world_size, self.local_rank = process_group.size(), process_group.rank()
        group = num_heads // self.num_heads_kv
        shares = [
            get_dim_for_local_rank(num_heads, self.world_size, rank, group)
            for rank in range(self.local_rank + 1)
        ]
        self.num_heads_per_rank, self.num_heads_kv_per_rank = shares[-1], shares[-1] // group
        rotary = rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base
        self._add_rotary(rotary_emb_dim, *rotary, device)
        self.Wqkv = ColumnParallelLinear(
            embed_dim,
            embed_dim + self._kv_dim,
            process_group,
            qkv_proj_bias,
            sequence_parallel,
            (group + 2) * self.head_dim,
            device,
            dtype,
        )
        self._kv_dim = 2 * self.num_heads_kv_per_rank * self.head_dim
        slopes = get_alibi_slopes(num_heads)[sum(shares[:-1]) : sum(shares)] if use_alibi else None
        self._add_attention(causal, softmax_scale, dropout, window_size, slopes, device)
        self.out_proj = RowParallelLinear(
            embed_dim,
            embed_dim,
            process_group,
            out_proj_bias,
            sequence_parallel,
            group * self.head_dim,
            device,
            dtype,
        )

    def forward(
        self, x: Tensor, seqlen: int | None = None, inference_params: Any = None, **kwargs: Any
    ) -> Any:
        """x is (batch, rows, embed_dim), or with `seqlen` (batch * rows, embed_dim)."""
        qkv = self.Wqkv(x) if seqlen is None else self.Wqkv(x).unflatten(0, (-1, seqlen))
        q, kv = qkv.tensor_split([qkv.shape[-1] - self._kv_dim], -1)
        mixed = self._mix(q, kv, inference_params, **kwargs)
        return self.out_proj(mixed if seqlen is None else mixed.flatten(0, 1))
