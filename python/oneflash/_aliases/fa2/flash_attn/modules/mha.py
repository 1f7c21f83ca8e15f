"""Multi-head attention modules. The attribute names are those in existing checkpoints.

All of them run on oneflash, so `use_flash_attn` and `fused_bias_fc` choose nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import oneflash
from flash_attn.layers.rotary import RotaryEmbedding
from oneflash._options import integer


def get_alibi_slopes(nheads: int) -> list[float]:
    """A geometric series for a power of two; further heads fall between its terms."""
    if integer("nheads", nheads) < 1:
        raise ValueError(f"nheads is {nheads}, but must be 1 or more")
    whole = 1 << int(nheads).bit_length() - 1
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(nheads - whole))]
    return [2.0 ** (-8 * step / whole) for step in steps]


class _Attention(nn.Module):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool,
        softmax_scale: float | None,
        attention_dropout: float,
        window_size: Sequence[int],
        alibi_slopes: Tensor | None,
        deterministic: bool,
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale = causal, softmax_scale
        self.window_size, self.deterministic = window_size, deterministic
        self.drop = nn.Dropout(attention_dropout)
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def attend(
        self,
        inputs: Sequence[Tensor],
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        options.update(
            causal=self.causal if causal is None else causal,
            scale=self.softmax_scale,
            window=self.window_size,
            dropout=self.drop.p if self.training else 0.0,
            alibi_slopes=None if self.alibi_slopes is None else self.alibi_slopes.float(),
            deterministic=self.deterministic,
        )
        q, k, v = inputs
        out: Tensor = (
            oneflash.attention(q, k, v, **options)
            if cu_seqlens is None
            else oneflash.varlen_attention(q, k, v, cu_seqlens, cu_seqlens_k, **options)
        )
        return out


class FlashSelfAttention(_Attention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic
        )

    def forward(
        self,
        qkv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        **options: Any,
    ) -> Tensor:
        """qkv is (..., 3, heads, dim). Further options go to oneflash.attention."""
        return self.attend(qkv.unbind(-3), causal, cu_seqlens, **options)


class FlashCrossAttention(_Attention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: Sequence[int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic
        )

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: int | None = None,
        **options: Any,
    ) -> Tensor:
        """kv is (..., 2, heads, dim). Further options go to oneflash.attention."""
        return self.attend((q, *kv.unbind(-3)), causal, cu_seqlens, cu_seqlens_k, **options)


def _convolved(convolution: nn.Module, x: Tensor) -> Tensor:
    """A causal convolution along the rows of (batch, rows, channels)."""
    out: Tensor = convolution(x.mT)[..., : x.shape[1]].mT
    return out.contiguous()


class MHA(nn.Module):
    """Self- or cross-attention with its projections."""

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
        self.cross_attn, self.causal, self.layer_idx = cross_attn, causal, layer_idx
        self.dwconv, self.rotary_emb_dim = dwconv, rotary_emb_dim
        self.use_flash_attn, self.return_residual = use_flash_attn, return_residual
        self.checkpointing = checkpointing
        self._kv_dim = 2 * self.num_heads_kv * self.head_dim

        def convolution(channels: int) -> nn.Module:
            return nn.Conv1d(
                channels, channels, 3, 1, 2, groups=channels, device=device, dtype=dtype
            )

        if rotary_emb_dim:
            self.rotary_emb = RotaryEmbedding(
                rotary_emb_dim,
                rotary_emb_base,
                rotary_emb_interleaved,
                rotary_emb_scale_base,
                device,
            )
        if cross_attn:
            self.Wq = nn.Linear(embed_dim, embed_dim, qkv_proj_bias, device, dtype)
            self.Wkv = nn.Linear(embed_dim, self._kv_dim, qkv_proj_bias, device, dtype)
        else:
            self.Wqkv = nn.Linear(embed_dim, embed_dim + self._kv_dim, qkv_proj_bias, device, dtype)
        if dwconv and self.num_heads_kv == num_heads:
            self.dwconv_qkv = convolution(embed_dim + self._kv_dim)
        elif dwconv:
            self.dwconv_q, self.dwconv_kv = convolution(embed_dim), convolution(self._kv_dim)
        slopes = torch.tensor(get_alibi_slopes(num_heads), device=device) if use_alibi else None
        self.inner_attn = FlashSelfAttention(causal, softmax_scale, dropout, window_size, slopes)
        self.inner_cross_attn = FlashCrossAttention(
            causal, softmax_scale, dropout, slopes, window_size
        )
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = (batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim)
        return self.out_proj.weight.new_empty(shape, dtype=dtype)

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
        return q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))

    def _attend_to_cache(self, q: Tensor, kv: Tensor, state: Any) -> Tensor:
        """`state` is upstream's InferenceParams, or anything with the same attributes."""
        if self.layer_idx is None:
            raise ValueError("inference_params is given, so the module needs a layer_idx")
        caches = state.key_value_memory_dict
        if self.layer_idx not in caches:
            size = state.max_batch_size, state.max_seqlen
            caches[self.layer_idx] = self.allocate_inference_cache(*size, kv.dtype)
        entries = slice(state.batch_size_offset, state.batch_size_offset + len(q))
        filled = state.seqlen_offset
        if filled and state.lengths_per_sample is not None:
            filled = state.lengths_per_sample[entries]
        if self.rotary_emb_dim:
            q, kv = self.rotary_emb(q, kv, filled, state.max_seqlen)
        inner = self.inner_cross_attn
        k_cache, v_cache = caches[self.layer_idx][entries].unbind(2)
        out: Tensor = oneflash.cache_attention(
            q,
            k_cache,
            v_cache,
            filled,
            k=kv[:, :, 0],
            v=kv[:, :, 1],
            causal=inner.causal,
            scale=inner.softmax_scale,
            window=inner.window_size,
            alibi_slopes=None if inner.alibi_slopes is None else inner.alibi_slopes.float(),
        )
        return out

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
        q, kv = self._project(x, x_kv, mixer_subset)
        if inference_params is not None:
            mixed = self._attend_to_cache(q, kv, inference_params)
        else:
            if self.rotary_emb_dim:
                q, kv = self.rotary_emb(q, kv)
            kwargs["cu_seqlens"] = cu_seqlens
            if key_padding_mask is not None:
                kwargs["mask"] = key_padding_mask.bool()[:, None, None]
            if self.checkpointing:
                mixed = checkpoint(self.inner_cross_attn, q, kv, use_reentrant=False, **kwargs)
            else:
                mixed = self.inner_cross_attn(q, kv, **kwargs)
        out = self.out_proj(mixed.flatten(-2))
        return (out, x) if self.return_residual else out
