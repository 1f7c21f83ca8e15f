"""Importing this registers the raw operators of flash-attn 3, as torch.ops.flash_attn_3.*."""

from __future__ import annotations

import torch
from torch import Tensor

from oneflash._torch import dropin


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    q_v: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = False,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call = dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        chunk=attention_chunk,
        num_splits=num_splits,
        rotary_interleaved=is_rotary_interleaved,
        k_new=k_new,
        v_new=v_new,
        qv=q_v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        cu_seqlens_k_new=cu_seqlens_k_new,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        block_table=page_table,
        cache_batch_idx=kv_batch_idx,
        cache_leftpad=leftpad_k,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=seqlens_rotary,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    result, lse = dropin.forward(call, out)
    return result, lse, lse.new_empty(0), lse.new_empty(0)


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Returns each row's sum of dout * out, then four empty tensors for upstream's scratch."""
    call = dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
    delta = dropin.backward(call, dout, out, softmax_lse, (dq, dk, dv))[3]
    return (delta, *(delta.new_empty(0) for _ in range(4)))


def fwd_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    result, lse = dropin.combine(out_partial, lse_partial, out, out_dtype)
    return result if out is None else out.copy_(result), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads: int,
    num_heads_k: int,
    headdim: int,
    headdim_v: int,
    qkv_dtype: torch.dtype,
    seqused_k: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """oneflash schedules inside each call, so there is nothing to work out ahead of it."""
    return seqused_k.new_zeros(1, dtype=torch.int32)


# xformers compares these schemas with upstream's, down to the marks on written arguments.
for _function, _returns, _written in (
    (fwd, "(Tensor(out!), Tensor, Tensor, Tensor)", ("k_new", "v_new", "out")),
    (bwd, "(Tensor, Tensor, Tensor, Tensor, Tensor)", ("dq", "dk", "dv")),
    (fwd_combine, "(Tensor(out!), Tensor)", ("out",)),
    (get_scheduler_metadata, "Tensor", ()),
):
    dropin.define_operator(
        f"flash_attn_3::{_function.__name__}", _function, _returns, _written, "int"
    )
