"""The functions of flash-attn 3, served by oneflash. A row that sees no key has lse -inf here.

Libraries inspect these signatures, so each is written out. Our additions come last: `s_aux` is
oneflash's `sinks`. The hints (`max_seqlen_*`, `scheduler_metadata`, `pack_gqa`, `sm_margin`) are
not needed.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn_3 import _C
from oneflash import _attention
from oneflash._arrays import require_torch
from oneflash._errors import ARGUMENT_ERRORS, reword
from oneflash._options import key_heads_beside
from oneflash._repeats import repeatable
from oneflash._torch import dropin, handover
from oneflash._torch.dropin import maybe_contiguous, round_multiple  # noqa: F401
from oneflash._torch.earlier_releases import (
    Applies,
    also_takes,
    gained,
    with_gradients,
    with_inputs,
)

_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "chunk": "attention_chunk",
    "block_table": "page_table",
    "sinks": "s_aux",
}
# Until mid-2025 upstream always returned (out, lse), and some programs still expect that.
_ALWAYS_RETURN_LSE = os.environ.get("ONEFLASH_FA3_RETURN_LSE", "0") not in ("", "0")
USE_TRITON_ROCM = False
flash_attn_3_gpu = flash_attn_3_cuda = torch.ops.flash_attn_3


def _in_2025(latest: str, *gained: str) -> list[str]:
    """Earlier orders of parameters, from the one of April 2025 and those that it gained in March.

    Before that there was sink_token_length in place of attention_chunk, and at first no qv.
    """
    orders = [latest.split()]
    for name in ("attention_chunk", *gained):
        orders.append([each for each in orders[-1] if each != name])
    sinks = " ".join(orders[-1]).replace("window_size", "window_size sink_token_length")
    return [*map(" ".join, orders), sinks, sinks.replace(" qv ", " ")]


_DESCALES = "q_descale k_descale v_descale"
_DESCALES_2024 = "descale_q descale_k descale_v"
_OPTIONS = (
    f"causal qv {_DESCALES} window_size attention_chunk softcap num_splits pack_gqa deterministic "
    "sm_margin"
)
_FORWARD = (
    "v_new qv out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k max_seqlen_q "
    "max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary "
    f"{_DESCALES} softmax_scale causal window_size attention_chunk softcap rotary_interleaved "
    "scheduler_metadata num_splits pack_gqa sm_margin"
)


def round_up_headdim(head_size: int) -> int:
    return next((size for size in (64, 96, 128, 192) if head_size <= size), 256)


@also_takes(
    f"v softmax_scale causal window_size {_DESCALES_2024} gqa_parallel",
    results=lambda found, given: with_inputs(found[:3], given),
)
@also_takes(
    _FORWARD.replace("window_size", "window_size_left window_size_right"),
    *_in_2025(_FORWARD, "seqlens_rotary", "scheduler_metadata"),
)
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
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
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _C.fwd(
        q,
        k,
        v,
        k_new,
        v_new,
        qv,
        out_,
        cu_seqlens_q,
        cu_seqlens_k,
        cu_seqlens_k_new,
        seqused_q,
        seqused_k,
        max_seqlen_q,
        max_seqlen_k,
        page_table,
        kv_batch_idx,
        leftpad_k,
        rotary_cos,
        rotary_sin,
        seqlens_rotary,
        q_descale,
        k_descale,
        v_descale,
        softmax_scale,
        causal,
        window_size_left,
        window_size_right,
        attention_chunk,
        softcap,
        rotary_interleaved,
        scheduler_metadata,
        num_splits,
        pack_gqa,
        sm_margin,
    )


@also_takes(
    *_in_2025("softmax_scale causal window_size softcap deterministic sm_margin"),
    "softmax_lse dq dk dv softmax_scale causal window_size deterministic",
    "softmax_lse dq dk dv softmax_scale causal deterministic",
    results=with_gradients,
)
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    return _C.bwd(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq,
        dk,
        dv,
        cu_seqlens_q,
        cu_seqlens_k,
        sequed_q,
        sequed_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        is_causal,
        window_size_left,
        window_size_right,
        softcap,
        deterministic,
    )[0]


@gained("block_table", "window_size")
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None,
    causal: bool,
    block_table: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Upstream had this and the next only in 2024."""
    packing = cu_seqlens_q, cu_seqlens_k, None, seqused_q, seqused_k, None, None, block_table
    out, lse, *_ = _C.fwd(
        q,
        k,
        v,
        None,
        None,
        None,
        None,
        *packing,
        softmax_scale=softmax_scale,
        is_causal=causal,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
    )
    return out, q, k, v, out, lse


@gained("window_size")
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int] = (-1, -1),
    deterministic: bool = False,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> tuple[Tensor, ...]:
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    packing = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, None
    settings = softmax_scale, causal, window_size[0], window_size[1], 0.0, deterministic
    return dq, dk, dv, _C.bwd(*(*tensors, *packing, *settings))[0]


_latest_forward = inspect.unwrap(_flash_attn_forward)


@functools.wraps(_latest_forward)
def _forward_operator(*args: Any) -> tuple[Tensor, ...]:
    out, *rest = _latest_forward(*args)
    # An operator may not return one of its arguments.
    return (out.clone() if any(out is given for given in args) else out, *rest)


dropin.define_operator(
    "flash_attn_3::_flash_attn_forward",
    _forward_operator,
    "(Tensor, Tensor, Tensor, Tensor)",
    ("k", "v", "out_"),
)
dropin.define_operator(
    "flash_attn_3::_flash_attn_backward",
    inspect.unwrap(_flash_attn_backward),
    "Tensor",
    ("dq", "dk", "dv"),
)


@repeatable
@also_takes(
    *_in_2025(_OPTIONS),
    f"causal window_size deterministic {_DESCALES_2024} gqa_parallel",
    f"causal deterministic {_DESCALES_2024}",
)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
) -> Any:
    """oneflash.attention. With `return_attn_probs` it returns (out, lse)."""
    try:
        call = dropin.describe_call(
            q,
            k,
            v,
            softmax_scale,
            causal,
            window_size,
            softcap,
            chunk=attention_chunk,
            num_splits=num_splits,
            deterministic=deterministic,
            qv=qv,
            q_descale=q_descale,
            k_descale=k_descale,
            v_descale=v_descale,
            sinks=s_aux,
        )
        return dropin.attend(call, return_attn_probs or _ALWAYS_RETURN_LSE, handover.reason(q))
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise


@repeatable
@also_takes(
    *_in_2025(_OPTIONS),
    *_in_2025(
        f"cu_seqlens_k seqused_q seqused_k max_seqlen_q max_seqlen_k softmax_scale {_OPTIONS}"
    )[-2:],
    "max_seqlen_k softmax_scale causal window_size deterministic seqused_q seqused_k block_table",
    "max_seqlen_k softmax_scale causal deterministic seqused_q seqused_k",
)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    s_aux: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """oneflash.varlen_attention. Either set of offsets may be None, for dense tensors."""
    try:
        call = dropin.describe_call(
            q,
            k,
            v,
            softmax_scale,
            causal,
            window_size,
            softcap,
            chunk=attention_chunk,
            num_splits=num_splits,
            deterministic=deterministic,
            qv=qv,
            q_descale=q_descale,
            k_descale=k_descale,
            v_descale=v_descale,
            sinks=s_aux,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_q=seqused_q,
            seqused_k=seqused_k,
            block_table=block_table,
        )
        return dropin.attend(call, return_attn_probs or _ALWAYS_RETURN_LSE, handover.reason(q))
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise


@also_takes(*_in_2025("window_size attention_chunk softcap deterministic num_heads_q"))
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (batch, rows, 3, heads, dim), or has all the heads of q, k and v on one axis."""
    require_torch(qkv=qkv)
    if qkv.ndim == 4:
        key_heads = key_heads_beside(num_heads_q, qkv.shape[2])
        q, k, v = qkv.split([qkv.shape[2] - 2 * key_heads, key_heads, key_heads], 2)
    else:
        q, k, v = dropin.split("qkv", qkv, 3, 5)
    return flash_attn_func(
        q,
        k,
        v,
        softmax_scale,
        causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


@repeatable
@also_takes(
    *_in_2025(
        "v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table "
        f"cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {_DESCALES} softmax_scale "
        "causal window_size attention_chunk softcap rotary_interleaved scheduler_metadata "
        "num_splits pack_gqa sm_margin return_softmax_lse",
        "rotary_seqlens",
        "scheduler_metadata",
    ),
    "v_cache cache_seqlens cache_batch_idx softmax_scale causal window_size num_splits "
    f"return_softmax_lse gqa_parallel max_seqlen_k_hint {_DESCALES_2024}",
)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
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
            chunk=attention_chunk,
            num_splits=num_splits,
            rotary_interleaved=rotary_interleaved,
            k_new=k,
            v_new=v,
            qv=qv,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            seqused_k=_attention.cache_lengths(cache_seqlens, q, cu_seqlens_q),
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=cache_leftpad,
            block_table=page_table,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new,
            rotary_seqlens=rotary_seqlens,
            q_descale=q_descale,
            k_descale=k_descale,
            v_descale=v_descale,
            sinks=s_aux,
        )
        found = dropin.attend(call, return_softmax_lse, handover.reason(q), is_cache=True)
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise
    if not return_softmax_lse:
        return found
    out, lse = found
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """oneflash.merge, with each lse as (batch, rows, heads)."""
    return _C.fwd_combine(out_partial, lse_partial, out, out_dtype)


@also_takes("window_size has_softcap num_splits pack_gqa sm_margin")
def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    require_torch(cache_seqlens=cache_seqlens)
    return _C.get_scheduler_metadata(
        batch_size,
        max_seqlen_q,
        max_seqlen_k,
        num_heads_q,
        num_heads_kv,
        headdim,
        headdim_v or headdim,
        qkv_dtype,
        cache_seqlens,
    )


class FlashAttnFunc(Applies):
    function = staticmethod(flash_attn_func)


class FlashAttnQKVPackedFunc(Applies):
    function = staticmethod(flash_attn_qkvpacked_func)


class FlashAttnVarlenFunc(Applies):
    @staticmethod
    def function(*args: Any) -> Any:
        """Here the used lengths come before the longest."""
        return flash_attn_varlen_func(*args[:5], *args[7:9], *args[5:7], *args[9:])
