"""The attention inside MHA, as modules of its own. flash_attn.modules.mha exports them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import oneflash
from flash_attn._constants import HoldsConstants
from oneflash import _attention
from oneflash._torch import dropin, handover
from oneflash._torch.earlier_releases import also_takes


class _Attention(HoldsConstants):
    alibi_slopes: Tensor | None
    _constants = ("alibi_slopes",)

    def __init__(
        self,
        causal: bool,
        softmax_scale: float | None,
        attention_dropout: float,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale = causal, softmax_scale
        self.window_size, self.deterministic = window_size, deterministic
        self.drop = nn.Dropout(attention_dropout)
        self._hold("alibi_slopes", alibi_slopes, getattr(alibi_slopes, "device", None))

    def _run(self, inputs: Sequence[Tensor], causal: bool, is_cache: bool, **named: Any) -> Tensor:
        """`named` are for describe_call."""
        q, k, v = inputs
        settings = self.softmax_scale, causal, self.window_size, None
        call = dropin.describe_call(
            q, k, v, *settings, empty_lse_positive=False, alibi_slopes=self.alibi_slopes, **named
        )
        out: Tensor = dropin.attend(call, False, handover.reason(q, is_module=True), is_cache)
        return out

    def attend(
        self,
        inputs: Sequence[Tensor],
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        q, k, v = inputs
        self._settle(q.device)
        causal = self.causal if causal is None else causal
        common = {"dropout": self.drop.p if self.training else 0.0}
        common["deterministic"] = self.deterministic
        if cu_seqlens is not None and not options:
            keys = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
            return self._run(
                inputs, causal, False, cu_seqlens_q=cu_seqlens, cu_seqlens_k=keys, **common
            )
        if cu_seqlens is None and all(
            name == "mask" and isinstance(x, Tensor) and x.ndim == 4 for name, x in options.items()
        ):
            return self._run(inputs, causal, False, **options, **common)
        if why := handover.reason(q, is_module=True):
            handover.refuse(" and ".join(options), why)
        slopes = None if self.alibi_slopes is None else self.alibi_slopes.float()
        options.update(
            common,
            causal=causal,
            scale=self.softmax_scale,
            window=self.window_size,
            alibi_slopes=slopes,
        )
        out: Tensor = (
            oneflash.attention(q, k, v, **options)
            if cu_seqlens is None
            else oneflash.varlen_attention(q, k, v, cu_seqlens, cu_seqlens_k, **options)
        )
        return out

    def attend_to_cache(self, q: Tensor, kv: Tensor, cache: Tensor, filled: Tensor | int) -> Tensor:
        """Appends kv to `cache`. Both are (batch, rows, 2, heads, dim)."""
        self._settle(q.device)
        k, v = kv.unbind(2)
        lengths = _attention.cache_lengths(filled, q, None)
        inputs = q, cache[:, :, 0], cache[:, :, 1]
        return self._run(inputs, self.causal, True, k_new=k, v_new=v, seqused_k=lengths)


class FlashSelfAttention(_Attention):
    @also_takes("attention_dropout alibi_slopes deterministic")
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
    @also_takes("alibi_slopes deterministic")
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


class SelfAttention(_Attention):
    """For a padded batch. `key_padding_mask` is (batch, keys), True for the keys to keep."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)

    def forward(
        self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        if key_padding_mask is None:
            return self.attend(qkv.unbind(2), causal)
        return self.attend(qkv.unbind(2), causal, mask=key_padding_mask.bool()[:, None, None])


class CrossAttention(_Attention):
    """As SelfAttention, but the last query lines up with the number of keys that are kept."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        key_padding_mask: Tensor | None = None,
    ) -> Tensor:
        inputs = q, *kv.unbind(2)
        if key_padding_mask is None:
            return self.attend(inputs, causal)
        mask = key_padding_mask.bool()[:, None, None]
        if self.causal if causal is None else causal:
            from_end = torch.arange(-q.shape[1], 0, device=q.device)[:, None]
            keys = torch.arange(kv.shape[1], device=q.device)
            mask = mask & (keys <= mask.sum(-1, keepdim=True) + from_end)
        return self.attend(inputs, False, mask=mask)
