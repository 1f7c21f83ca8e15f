"""Takes a call of scaled_dot_product_attention, or says why it is torch's.

`tensors` are query, key, value and any mask. A `strict` caller gets only what torch also accepts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _get_cudnn_sdp_enabled,
    _get_deterministic_algorithms,
    _get_flash_sdp_enabled,
    _get_math_sdp_enabled,
    _get_mem_efficient_sdp_enabled,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from oneflash import _plans
from oneflash._fields import Options
from oneflash._options import make_options
from oneflash._torch import dispatch
from oneflash._torch.arrays import are_plain
from oneflash._torch.derivatives import has_tangent
from oneflash._torch.handover import device_reason, faster, read_switch
from oneflash._torch.memo import Memo
from oneflash._torch.sdpa import imitation
from oneflash._torch.sdpa.imitation import HEADS_FIRST, ROWS_FIRST, Kernel, Order
from oneflash._torch.sdpa.shapes import MAX_HEAD_DIM, Folding, hint, mask_fits_scores

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_STAND_INS = (FakeTensor, FunctionalTensor)  # for ordinary tensors, under torch.compile
_get_priorities = getattr(torch._C, "_get_sdp_priority_order", tuple)  # from torch 2.6

Outcome = Union[Tensor, str]  # the result, or why the call is torch's


class Settings(NamedTuple):
    """The arguments that are no tensors. Callers may give a plain tuple, which is quicker."""

    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    top_left: bool
    strict: bool

    def options(self, layout: str) -> Options:
        return make_options(
            causal=self.is_causal,
            top_left=self.top_left,
            scale=self.scale,
            dropout=self.dropout_p,
            layout=layout,
        )

    def call_torch(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        named = {"enable_gqa": True} if self.enable_gqa else {}  # torch 2.4 lacks it
        query, key, value, mask = (*tensors, None)[:4]
        return function(
            query, key, value, mask, self.dropout_p, self.is_causal, scale=self.scale, **named
        )


def is_foreign(tensor: Tensor) -> bool:
    """Whether it brings operators of its own, as a nested tensor or a DTensor does."""
    kind = type(tensor)
    if kind is Tensor or kind in _STAND_INS:
        return tensor.is_nested
    return tensor.is_nested or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def hand_over(reason: str, query: Tensor, call: Callable[[], Tensor]) -> Tensor:
    is_recorded = _plans.recordings and not (isinstance(query, _STAND_INS) or query.is_meta)
    return _plans.hand_over(reason, call) if is_recorded else call()


def _beyond_us(tensors: Sequence[Tensor], settings: Settings) -> str:
    query, key, value = tensors[:3]
    if reason := device_reason(query.device) or (query.is_meta and "the tensors are meta"):
        return reason
    if query.dtype == key.dtype == value.dtype == torch.float64:
        return "the tensors are float64"
    sizes = [hint(size) for tensor in tensors[:3] for size in tensor.shape]
    if None in sizes:
        return "a size depends on data"
    if settings.dropout_p == 1:
        return "dropout_p is 1"
    dims = [hint(x.shape[-1]) or 0 for x in (query, value) if x.ndim]
    if not all(0 < dim <= MAX_HEAD_DIM for dim in dims):
        return f"a head dim is not from 1 to {MAX_HEAD_DIM}"
    return "a tensor is empty" if settings.strict and 0 in sizes else ""


def _for_torch_to_judge(tensors: Sequence[Tensor], settings: Settings) -> str:
    """Calls that we could serve, but that some of torch's kernels refuse."""
    query, key, value = tensors[:3]
    if not (query.dtype in _DTYPES and query.dtype == key.dtype == value.dtype):
        return "the dtypes are not all float32, float16 or bfloat16"
    if settings.enable_gqa and min(query.ndim, key.ndim, value.ndim) < 3:
        return "enable_gqa is given without heads"
    for mask in tensors[3:]:
        if settings.is_causal:
            return "is_causal and attn_mask are both given"
        if mask.dtype not in (torch.bool, query.dtype, torch.float32 if mask.is_cpu else None):
            return "attn_mask has another dtype than query"
        if not mask_fits_scores(query, key, mask):
            return "attn_mask is larger than the scores"
    if not (_get_flash_sdp_enabled() or _get_mem_efficient_sdp_enabled()):
        return "" if _get_cudnn_sdp_enabled() else "torch's fused kernels are turned off"
    return ""


def _objection(tensors: Sequence[Tensor], settings: Settings) -> str:
    reason = _beyond_us(tensors, settings)
    return reason or (_for_torch_to_judge(tensors, settings) if settings.strict else "")


def _unwrapped_like(x: Tensor) -> Tensor:
    """All that torch's choice of kernel depends on. Under vmap it cannot be asked."""
    shape = [1 if (extent := hint(size)) is None else extent for size in x.shape]
    strides = [0] * len(shape[1:]) + [1 if hint(step) == 1 else 2 for step in x.stride()[-1:]]
    like = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
    return like.requires_grad_(x.requires_grad)


def autocasts_inside_vmap(tensors: Sequence[Tensor]) -> bool:
    """There torch casts only the operators that it is made of, so the dtype depends on those."""
    device_type = tensors[0].device.type
    if not (_are_functorch_transforms_active() and device_type in ("cpu", "cuda")):
        return False
    return (
        _functorch.peek_interpreter_stack().key() == _functorch.TransformType.Vmap
        and torch.is_autocast_enabled(device_type)
        and any(x.dtype != torch.get_autocast_dtype(device_type) for x in tensors[:3])
    )


def _torchs_kernel(tensors: Sequence[Tensor], settings: Settings) -> Kernel:
    try:
        kernel = Kernel(settings.call_torch(torch._fused_sdp_choice, tensors))
        if kernel > Kernel.MATH and tensors[0].ndim == 3:  # newer releases add a batch axis
            return _torchs_kernel([x[(None,) * (4 - x.ndim)] for x in tensors], settings)
        return kernel
    except (RuntimeError, IndexError, TypeError, ValueError):
        return Kernel.NONE


Prepared = Union[Callable[[Sequence[Tensor]], Sequence[Tensor]], str]
_prepared: Memo[Prepared] = Memo()


def _prepare(
    tensors: Sequence[Tensor], settings: Settings, transformed: bool = False
) -> tuple[Prepared, dict[int, int]]:
    """A function that gives the result first, for real tensors of this metadata but these axes."""
    if reason := _objection(tensors, settings):
        return reason, {}
    if transformed:
        with imitation.unobserved():
            kernel = _torchs_kernel([_unwrapped_like(x) for x in tensors], settings)
    else:
        kernel = _torchs_kernel(tensors, settings)
    if settings.strict and kernel == Kernel.NONE:
        return "none of torch's kernels takes the call", {}
    if (
        settings.strict
        and not transformed
        and (why := faster.reason_for_backend(kernel, tensors[0]))
    ):
        return why, {}
    options = settings.options("bhsd")
    folding = Folding.of(tensors, settings.enable_gqa, kernel > Kernel.MATH)
    # A transform's tensors do not say whether an outer one differentiates them.
    is_differentiated = torch.is_grad_enabled() if transformed else dispatch.needs_gradient(tensors)
    copied = imitation.unsaved(kernel, tensors) if is_differentiated else ()
    arrays = folding.fold(tensors)
    manner = imitation.imitate(kernel, arrays, is_differentiated)
    unchanged = all(ours is given for ours, given in zip(arrays.values(), tensors))
    if unchanged and not (copied or options.dropout or transformed) and are_plain(tensors):
        # With more keys torch may choose another kernel, which must not show.
        may_grow = _get_math_sdp_enabled() and arrays["q"].is_contiguous()
        growing = dispatch.growing_axes(options, arrays) if may_grow else {}
        return dispatch.prepare(options, arrays, False, manner), growing
    copies_out = is_differentiated and kernel == Kernel.MATH

    def attend(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = list(tensors)
        for index in copied:
            tensors[index] = imitation.copy_to_save(tensors[index], is_mask=index == 3)
        arrays = folding.fold(tensors)
        results = dispatch.attend_directly(options, arrays, False, manner)
        if results is None:
            out = _through_operator(arrays, settings, imitation.out_order(kernel, arrays["q"]))
        else:
            out = results[0]
        return (folding.unfold(out.clone() if copies_out else out),)

    return attend, {}


def _serve_transformed(tensors: Sequence[Tensor], settings: Settings) -> Outcome:
    """Under torch.func or in forward mode, where nothing is prepared for later calls."""
    if any(map(is_foreign, tensors)):
        return "a tensor is nested, or of a subclass"
    if autocasts_inside_vmap(tensors):
        return "autocast is at work inside vmap"
    prepared, _ = _prepare(tensors, settings, transformed=True)
    return prepared if isinstance(prepared, str) else prepared(tensors)[0]


def serve_sharded(tensors: Sequence[Tensor], settings: Settings) -> Outcome:
    """For DTensors."""
    if reason := _objection(tensors, settings):
        return reason
    folding = Folding.of(tensors, settings.enable_gqa, True)
    return folding.unfold(_through_operator(folding.fold(tensors), settings, HEADS_FIRST))


def serve(tensors: Sequence[Tensor], settings: tuple[Any, ...]) -> Outcome:
    """For when nothing traces the call."""
    if forward_ad._current_level >= 0 and any(map(has_tangent, tensors)):
        return _serve_transformed(tensors, Settings(*settings))
    key = (
        settings,
        len(tensors),
        torch.is_grad_enabled(),
        _get_flash_sdp_enabled(),
        _get_mem_efficient_sdp_enabled(),
        _get_cudnn_sdp_enabled(),
        _get_math_sdp_enabled(),
        _get_deterministic_algorithms(),
        read_switch(),
        *_get_priorities(),
    )
    prepared = _prepared.find(key, tensors)
    if prepared is None:
        if any(map(is_foreign, tensors)):
            return "a tensor is nested, or of a subclass"
        prepared, growing = _prepare(tensors, Settings(*settings))
        if are_plain(tensors):
            _prepared.keep(key, tensors, prepared, growing)
    if isinstance(prepared, str):
        return prepared
    return prepared(tensors)[0]


def _through_operator(arrays: dict[str, Tensor], settings: Settings, order: Order) -> Tensor:
    """The operator's result is contiguous, which gives two of the orders without a copy."""
    shape = arrays["q"].shape

    def is_alike(other: Order) -> bool:
        one, two = ([axis for axis in each if hint(shape[axis]) != 1] for each in (order, other))
        return one == two

    if is_alike(HEADS_FIRST):
        return dispatch.attend_as_operator(settings.options("bhsd"), arrays)[0]
    swapped = {name: arrays[name].transpose(1, 2) for name in "qkv"}
    out = dispatch.attend_as_operator(settings.options("bshd"), {**arrays, **swapped})[0]
    if is_alike(ROWS_FIRST):
        return out.transpose(1, 2)
    back = [order.index(axis) for axis in range(4)]
    return out.transpose(1, 2).permute(order).contiguous().permute(back)


def _torchs_fake_order(tensors: Sequence[Tensor], settings: Settings) -> Order | None:
    """On fake tensors torch's own function costs nothing, and says more than _fused_sdp_choice."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    decompose = torch.ops.aten.scaled_dot_product_attention.default.decompose
    try:
        with disable_proxy_modes_tracing():
            out = settings.call_torch(decompose, tensors)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    strides: list[Any] = [hint(x) for x in out.stride()]
    if out.ndim == 3:
        strides.insert(0, math.inf)
    return imitation.order_of(strides) if len(strides) == 4 else HEADS_FIRST


def serve_traced(tensors: Sequence[Tensor], settings: Settings) -> Outcome:
    """For when a tracer or a mode must see the call as torch.ops.oneflash.forward."""
    if _are_functorch_transforms_active():
        return _serve_transformed(tensors, settings)
    if any(map(is_foreign, tensors)):
        return "a tensor is nested, or of a subclass"
    if reason := _objection(tensors, settings):
        return reason
    if settings.strict and (why := faster.explain(tensors[0].device, tensors[0].dtype)):
        return why  # `fused` takes back what it should, once it has torch's choice and real sizes
    if any(isinstance(tensor, _STAND_INS) for tensor in tensors):
        order = _torchs_fake_order(tensors, settings)
    else:
        with imitation.unobserved():
            kernel = _torchs_kernel(tensors, settings)
            q = tensors[0][(None,) * (4 - tensors[0].ndim)]
            order = imitation.out_order(kernel, q) if kernel > Kernel.MATH else HEADS_FIRST
    if order is None and settings.strict:
        return "none of torch's kernels takes the call"
    order = order or HEADS_FIRST
    folding = Folding.of(tensors, settings.enable_gqa, order != HEADS_FIRST)
    return folding.unfold(_through_operator(folding.fold(tensors), settings, order))
