"""The functions of flash-attn 2. A row that sees no key has lse +inf here.

Libraries inspect these signatures, so each is written out. Our additions come last: `s_aux` is
oneflash's `sinks`. `max_seqlen_q` and `max_seqlen_k` are not needed, so a wrong one does no harm.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import flash_attn_2_cuda as flash_attn_gpu  # noqa: F401
from oneflash import _abi, _attention
from oneflash._arrays import require_torch
from oneflash._errors import ARGUMENT_ERRORS, reword
from oneflash._options import integer
from oneflash._torch import dispatch, dropin
from oneflash._torch.dropin import maybe_contiguous  # noqa: F401

_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "dropout": "dropout_p",
    "sinks": "s_aux",
}


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The tile of the returned dropout mask. Its magnitudes are all 1, so any size decodes it."""
    return 128


def _describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    s_aux: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    num_splits: int = 0,
    rng_state: Tensor | None = None,
    **_: Any,
) -> dropin.Call:
    """Takes the parameters of any private function below, by name."""
    return dropin.describe_call(
        q,
        k,
        v,
        softmax_scale,
        causal,
        (window_size_left, window_size_right),
        softcap,
        empty_lse_positive=True,
        dropout=dropout_p,
        deterministic=deterministic,
        num_splits=num_splits,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
        cache_leftpad=leftpad_k,
        seqused_k=seqused_k,
        rng_state=rng_state,
    )


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return dropin.fa2_forward(_describe(**locals()), return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
    deterministic: bool = False,
    s_aux: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return dropin.fa2_forward(_describe(**locals()), return_softmax, (max_seqlen_q, max_seqlen_k))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Tensor:
    return dropin.backward(_describe(**locals()), dout, out, softmax_lse, (dq, dk, dv))[3]


def _flash_attn_varlen_backward(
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
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
    s_aux: Tensor | None = None,
) -> Tensor:
    return dropin.backward(_describe(**locals()), dout, out, softmax_lse, (dq, dk, dv))[3]


def _define_forward(function: Callable[..., Any]) -> None:
    name = f"flash_attn::{function.__name__}"
    parameters = list(inspect.signature(function).parameters)
    inputs_as_ours = tuple("sinks" if each == "s_aux" else each for each in parameters)

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        out, lse, _, rng_state = output
        call = _describe(**dict(zip(parameters, inputs)), rng_state=rng_state)
        dispatch.save_call(ctx, *call, out, lse)

    def differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> Any:
        return dispatch.differentiate_call(ctx, dout, dlse, inputs_as_ours)

    if dropin.define_operator(name, function, "(Tensor, Tensor, Tensor, Tensor)"):
        torch.library.register_autograd(name, differentiate, setup_context=save)


_define_forward(_flash_attn_forward)
_define_forward(_flash_attn_varlen_forward)
for _function in (_flash_attn_backward, _flash_attn_varlen_backward):
    dropin.define_operator(
        f"flash_attn::{_function.__name__}", _function, "Tensor", ("dq", "dk", "dv")
    )

_wrapped_flash_attn_forward = torch.ops.flash_attn._flash_attn_forward
_wrapped_flash_attn_varlen_forward = torch.ops.flash_attn._flash_attn_varlen_forward
_wrapped_flash_attn_backward = torch.ops.flash_attn._flash_attn_backward
_wrapped_flash_attn_varlen_backward = torch.ops.flash_attn._flash_attn_varlen_backward


def _mask_length(side: str, longest: Any) -> int:
    length = integer(f"max_seqlen_{side}", longest)
    if length < 0:
        raise ValueError(f"max_seqlen_{side} is {length}, but must be 0 or more")
    return length


def _attend(call: dropin.Call, return_attn_probs: bool, longest: Sequence[Any] = (0, 0)) -> Any:
    options, arrays = call
    arrays = dispatch.autocast(arrays)
    if not return_attn_probs and (direct := dispatch.attend_directly(options, arrays, False)):
        return direct[0]
    want_mask = bool(return_attn_probs and options.dropout)
    require_torch(**arrays)
    # Selective checkpointing knows attention by the names of these operators.
    tensors = arrays["q"], arrays["k"], arrays["v"]
    settings = (
        options.dropout,
        options.scale if options.flags & _abi.SCALE else None,
        bool(options.flags & _abi.CAUSAL),
        options.window_left,
        options.window_right,
        options.softcap,
        arrays.get("alibi_slopes"),
        want_mask,
    )
    extra = {
        "deterministic": bool(options.flags & _abi.DETERMINISTIC),
        "s_aux": arrays.get("sinks"),
    }
    if "cu_seqlens_q" in arrays:
        lengths = list(map(_mask_length, "qk", longest)) if want_mask else [0, 0]
        offsets = arrays["cu_seqlens_q"], arrays["cu_seqlens_k"]
        results = _wrapped_flash_attn_varlen_forward(
            *tensors, *offsets, *lengths, *settings, arrays.get("block_table"), **extra
        )
    else:
        results = _wrapped_flash_attn_forward(*tensors, *settings, **extra)
    return tuple(results[:3]) if return_attn_probs else results[0]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """oneflash.attention. With `return_attn_probs` it returns (out, lse, dropout mask)."""
    try:
        call = dropin.describe_call(
            q,
            k,
            v,
            softmax_scale,
            causal,
            window_size,
            softcap,
            empty_lse_positive=True,
            dropout=dropout_p,
            deterministic=deterministic,
            alibi_slopes=alibi_slopes,
            sinks=s_aux,
        )
        return _attend(call, return_attn_probs)
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Any:
    """oneflash.varlen_attention."""
    dropin.require_offsets(cu_seqlens_q, cu_seqlens_k)
    try:
        call = dropin.describe_call(
            q,
            k,
            v,
            softmax_scale,
            causal,
            window_size,
            softcap,
            empty_lse_positive=True,
            dropout=dropout_p,
            deterministic=deterministic,
            alibi_slopes=alibi_slopes,
            sinks=s_aux,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            block_table=block_table,
        )
        return _attend(call, return_attn_probs, (max_seqlen_q, max_seqlen_k))
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_torch(qkv=qkv)
    q, k, v = dropin.split("qkv", qkv, 3, 5)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_torch(kv=kv)
    k, v = dropin.split("kv", kv, 2, 5)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_torch(qkv=qkv)
    q, k, v = dropin.split("qkv", qkv, 3, 4)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    require_torch(kv=kv)
    k, v = dropin.split("kv", kv, 2, 4)
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """oneflash.cache_attention."""
    try:
        call = dropin.describe_call(
            q,
            k_cache,
            v_cache,
            softmax_scale,
            causal,
            window_size,
            softcap,
            empty_lse_positive=True,
            num_splits=num_splits,
            rotary_interleaved=rotary_interleaved,
            k_new=k,
            v_new=v,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            seqused_k=_attention.cache_lengths(cache_seqlens, q, None),
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=cache_leftpad,
            block_table=block_table,
            alibi_slopes=alibi_slopes,
            sinks=s_aux,
        )
        return _attention.attend(*call, return_softmax_lse, is_cache=True)
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise
