"""The raw module of flash-attn 2, served by oneflash. Callers pass every argument by position."""

from __future__ import annotations

from torch import Tensor

from oneflash._torch import dropin
from oneflash._torch.earlier_releases import gained, with_inputs

_WINDOW = "window_size_left window_size_right"


@gained("softcap", "alibi_slopes", _WINDOW, results=with_inputs)
def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    p_dropout: float,
    softmax_scale: float | None,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    unused_generator_compat: object,
) -> list[Tensor]:
    call = dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        empty_lse_positive=True,
        dropout=p_dropout,
        alibi_slopes=alibi_slopes,
    )
    return list(dropin.fa2_forward(call, return_softmax, out=out))


@gained(
    "leftpad_k num_splits",
    "softcap",
    "block_table",
    "alibi_slopes",
    "seqused_k",
    _WINDOW,
    results=with_inputs,
)
def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p_dropout: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    unused_generator_compat: object,
    num_splits: int = 0,
) -> list[Tensor]:
    call = dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        empty_lse_positive=True,
        dropout=p_dropout,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_k=seqused_k,
        cache_leftpad=leftpad_k,
        block_table=block_table,
        num_splits=num_splits,
    )
    return list(dropin.fa2_forward(call, return_softmax, (max_seqlen_q, max_seqlen_k), out))


@gained("softcap", "deterministic", "alibi_slopes", _WINDOW, "rng_state")
def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    p_dropout: float,
    softmax_scale: float | None,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    unused_generator_compat: object,
    rng_state: Tensor | None,
) -> list[Tensor]:
    call = dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        empty_lse_positive=True,
        dropout=p_dropout,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        rng_state=rng_state,
    )
    return list(dropin.backward(call, dout, out, softmax_lse, (dq, dk, dv)))


@gained("softcap", "deterministic", "alibi_slopes", _WINDOW, "rng_state")
def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    p_dropout: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    unused_generator_compat: object,
    rng_state: Tensor | None,
) -> list[Tensor]:
    call = dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        empty_lse_positive=True,
        dropout=p_dropout,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        deterministic=deterministic,
        rng_state=rng_state,
    )
    return list(dropin.backward(call, dout, out, softmax_lse, (dq, dk, dv)))


@gained(
    "leftpad_k",
    "softcap",
    "block_table",
    "alibi_slopes",
    "cache_batch_idx",
    _WINDOW,
    "rotary_cos rotary_sin is_rotary_interleaved",
)
def fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    seqlens_k: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float | None,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    is_rotary_interleaved: bool,
    num_splits: int,
) -> list[Tensor]:
    call = dropin.describe_call(
        q,
        *dropin.fa2_caches(q, kcache, vcache, cache_batch_idx, block_table),
        softmax_scale,
        is_causal,
        (window_size_left, window_size_right),
        softcap,
        empty_lse_positive=True,
        num_splits=num_splits,
        rotary_interleaved=is_rotary_interleaved,
        k_new=k,
        v_new=v,
        seqused_k=seqlens_k,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=leftpad_k,
        block_table=block_table,
        alibi_slopes=alibi_slopes,
    )
    return list(dropin.forward(call, out))
