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

import flash_attn_2_cuda as flash_attn_gpu
from oneflash import _attention
from oneflash._arrays import Arrays
from oneflash._errors import ARGUMENT_ERRORS, reword
from oneflash._options import _window_bounds, integer
from oneflash._repeats import repeatable
from oneflash._torch import direct, dispatch, dropin, handover
from oneflash._torch.arrays import require_strided
from oneflash._torch.derivatives import is_transformed
from oneflash._torch.dropin import maybe_contiguous, round_multiple  # noqa: F401
from oneflash._torch.earlier_releases import Applies, also_takes, with_gradients, with_inputs
from oneflash._torch.handover import faster
from oneflash._torch.sharding import is_dtensor

_NAMES = {
    "scale": "softmax_scale",
    "window": "window_size",
    "dropout": "dropout_p",
    "sinks": "s_aux",
}
USE_TRITON_ROCM = False
flash_attn_cuda = flash_attn_gpu  # its name until 2.7


def _before_2_7(last: str) -> list[str]:
    """Upstream gained a window in 2.3, ALiBi in 2.4 and a softcap in 2.6, each before `last`."""
    gained = ("window_size softcap alibi_slopes", "window_size alibi_slopes", "window_size", "")
    return [f"causal {options} {last}" for options in gained]


def _get_block_size(
    device: Any, head_dim: int, is_dropout: bool, is_causal: bool
) -> tuple[int, int]:
    return 128, 128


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


@also_takes(*_before_2_7("return_softmax"), results=with_inputs)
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
    masks = causal, window_size_left, window_size_right
    settings = dropout_p, softmax_scale, *masks, softcap, alibi_slopes, deterministic, s_aux
    return dropin.fa2_forward(_describe(q, k, v, *settings), return_softmax)


@also_takes(*_before_2_7("return_softmax block_table leftpad_k seqused_k"), results=with_inputs)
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
    masks = causal, window_size_left, window_size_right
    settings = dropout_p, softmax_scale, *masks, softcap, alibi_slopes, deterministic, s_aux
    keys = cu_seqlens_k, block_table, leftpad_k, seqused_k
    call = _describe(q, k, v, *settings, cu_seqlens_q, *keys, num_splits)
    return dropin.fa2_forward(call, return_softmax, (max_seqlen_q, max_seqlen_k))


@also_takes(
    *_before_2_7("deterministic rng_state")[:2],
    *_before_2_7("rng_state")[1:],
    results=with_gradients,
)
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
    masks = causal, window_size_left, window_size_right
    settings = dropout_p, softmax_scale, *masks, softcap, alibi_slopes, deterministic, s_aux
    call = _describe(q, k, v, *settings, rng_state=rng_state)
    return dropin.backward(call, dout, out, softmax_lse, (dq, dk, dv))[3]


@also_takes(
    *_before_2_7("deterministic rng_state")[:2],
    *_before_2_7("rng_state")[1:],
    results=with_gradients,
)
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
    masks = causal, window_size_left, window_size_right
    settings = dropout_p, softmax_scale, *masks, softcap, alibi_slopes, deterministic, s_aux
    call = _describe(q, k, v, *settings, cu_seqlens_q, cu_seqlens_k, rng_state=rng_state)
    return dropin.backward(call, dout, out, softmax_lse, (dq, dk, dv))[3]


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


_define_forward(inspect.unwrap(_flash_attn_forward))
_define_forward(inspect.unwrap(_flash_attn_varlen_forward))
for _function in (
    inspect.unwrap(_flash_attn_backward),
    inspect.unwrap(_flash_attn_varlen_backward),
):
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


def _as_operator(
    arrays: Arrays, settings: Sequence[Any], want_mask: bool, longest: Sequence[int]
) -> Any:
    """Selective checkpointing knows attention by the names of upstream's operators."""
    dropout_p, scale, causal, window, softcap, deterministic = settings
    require_strided(arrays)
    arrays = dispatch.autocast(arrays)
    slopes = arrays.get("alibi_slopes")
    tensors = arrays["q"], arrays["k"], arrays["v"]
    shared = (
        dropin.number("dropout_p", dropout_p or 0),
        None if scale is None else dropin.number("softmax_scale", scale),
        bool(causal),
        *((-1, -1) if window is None else _window_bounds(window)),
        dropin.number("softcap", softcap or 0),
        None if slopes is None else slopes.detach(),
        want_mask,
    )
    extra = {"deterministic": bool(deterministic), "s_aux": arrays.get("sinks")}
    if not longest:
        return _wrapped_flash_attn_forward(*tensors, *shared, **extra)
    offsets = arrays["cu_seqlens_q"], arrays["cu_seqlens_k"]
    return _wrapped_flash_attn_varlen_forward(
        *tensors, *offsets, *longest, *shared, arrays.get("block_table"), **extra
    )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    s_aux: Tensor | None = None,
    packing: Sequence[Any] = (),
) -> Any:
    """`packing` is cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k and block_table."""
    tensors: Arrays = {"alibi_slopes": alibi_slopes, "sinks": s_aux}
    want_mask, longest = bool(return_attn_probs and dropout_p), []
    if packing:
        dropin.require_offsets(*packing[:2])
        tensors["cu_seqlens_q"], tensors["cu_seqlens_k"], _, _, tensors["block_table"] = packing
        longest = list(map(_mask_length, "qk", packing[2:4])) if want_mask else [0, 0]
    why = handover.reason(q)
    try:
        is_seen = not why and (direct.is_traced() or type(q) not in (Tensor, torch.nn.Parameter))
        if is_seen and not packing and isinstance(q, Tensor):  # upstream's operator is always ours
            is_seen = not faster.explain(q.device, q.dtype)
        if is_seen and not (is_transformed() or is_dtensor(q)):  # which only our operator knows
            settings = dropout_p, softmax_scale, causal, window_size, softcap, deterministic
            found = _as_operator(
                _attention.gather(q, k, v, **tensors), settings, want_mask, longest
            )
            return tuple(found[:3]) if return_attn_probs else found[0]
        options, arrays = call = dropin.describe_call(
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
            **tensors,
        )
        if not return_attn_probs:
            return dropin.attend(call, False, why)
        if not options.dropout:
            out, lse = dropin.attend(call, True, why)
            return out, lse, out.new_empty(0)
        if why:
            handover.refuse("the mask that return_attn_probs gives under dropout_p", why)
        return dropin.fa2_forward((options, dispatch.autocast(arrays)), True, longest)[:3]
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise


def _before_2_6(last: str = "") -> list[str]:
    gained = (
        "window_size alibi_slopes deterministic",
        "window_size alibi_slopes",
        "window_size",
        "",
    )
    return [f"causal {options} return_attn_probs {last}" for options in gained]


@repeatable
@also_takes(*_before_2_6())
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
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, *settings, return_attn_probs, s_aux)


@repeatable
@also_takes(*_before_2_6("block_table"))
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
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table
    return _attend(q, k, v, *settings, return_attn_probs, s_aux, packing)


@also_takes(*_before_2_6())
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
    q, k, v = dropin.split("qkv", qkv, 3, 5)
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, *settings, return_attn_probs)


@also_takes(*_before_2_6())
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
    k, v = dropin.split("kv", kv, 2, 5)
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, *settings, return_attn_probs)


@also_takes(*_before_2_6())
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
    q, k, v = dropin.split("qkv", qkv, 3, 4)
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, None
    return _attend(q, k, v, *settings, return_attn_probs, None, packing)


@also_takes(*_before_2_6())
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
    k, v = dropin.split("kv", kv, 2, 4)
    settings = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None
    return _attend(q, k, v, *settings, return_attn_probs, None, packing)


@repeatable
@also_takes(
    "cache_batch_idx block_table softmax_scale causal window_size softcap rotary_interleaved "
    "alibi_slopes num_splits return_softmax_lse",
    "cache_batch_idx block_table softmax_scale causal window_size rotary_interleaved alibi_slopes "
    "num_splits",
    "cache_batch_idx softmax_scale causal window_size rotary_interleaved alibi_slopes num_splits",
    "cache_batch_idx softmax_scale causal window_size rotary_interleaved num_splits",
    "cache_seqlens softmax_scale causal window_size rotary_interleaved num_splits",
    "cache_seqlens softmax_scale causal rotary_interleaved num_splits",
    "v cache_seqlens softmax_scale causal num_splits",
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
            *dropin.fa2_caches(q, k_cache, v_cache, cache_batch_idx, block_table),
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
        return dropin.attend(call, return_softmax_lse, handover.reason(q), is_cache=True)
    except ARGUMENT_ERRORS as error:
        reword(error, _NAMES)
        raise


class FlashAttnFunc(Applies):
    function, arity = staticmethod(flash_attn_func), 11


class FlashAttnQKVPackedFunc(Applies):
    function, arity = staticmethod(flash_attn_qkvpacked_func), 9


class FlashAttnKVPackedFunc(Applies):
    function, arity = staticmethod(flash_attn_kvpacked_func), 10


class FlashAttnVarlenFunc(Applies):
    function, arity = staticmethod(flash_attn_varlen_func), 16


class FlashAttnVarlenQKVPackedFunc(Applies):
    function, arity = staticmethod(flash_attn_varlen_qkvpacked_func), 11


class FlashAttnVarlenKVPackedFunc(Applies):
    function, arity = staticmethod(flash_attn_varlen_kvpacked_func), 14
