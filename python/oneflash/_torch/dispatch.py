"""Routes a pass on torch tensors: straight to the library, or through an operator.

The operator is for whatever must see the call: a tracer, a mode, a transform or a subclass. The
direct route spares the dispatcher's host time. Both have the same derivative, `Attention`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from oneflash import _abi, _calls, _latent
from oneflash._arrays import Arrays
from oneflash._calls import Strides
from oneflash._errors import wrong
from oneflash._fields import Options, describe_result, gradients_for
from oneflash._overlap import OverlapCheck, overlap_error
from oneflash._torch import forward_mode, sharding
from oneflash._torch.arrays import TORCH, are_plain, require_strided
from oneflash._torch.derivatives import (
    OUTPUTS,
    derive,
    has_tangent,
    is_transformed,
    keep_duals_out_of_graphs,
    push_forward,
    record,
)
from oneflash._torch.direct import Pass, find_pass, is_traced
from oneflash._torch.memo import Memo
from oneflash._torch.schemas import BACKWARD, FORWARD

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_OUT, _OUT_AND_LSE = ("out",), ("out", "lse")


class Imitation(NamedTuple):
    """What a call must do to pass for one of torch's."""

    out_strides: Strides = ()
    gradient_strides: Strides = ()


_AS_ITSELF = Imitation()


def needs_gradient(arrays: Iterable[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if array.requires_grad:
                return True
    return False


def gradients(
    options: Options,
    names: tuple[str, ...],
    tensors: Sequence[Tensor],
    wanted: tuple[str, ...],
    strides: Strides = (),
) -> Sequence[Tensor]:
    """The backward pass, with no derivative of its own."""
    found = find_pass("backward", options, names, tensors, wanted, strides)
    if found:
        return found.launch(tensors)
    arrays = dict(zip(names, tensors))
    require_strided(arrays)
    flat = BACKWARD.flatten(options, arrays)
    results: Sequence[Tensor] = torch.ops.oneflash.backward(" ".join(wanted), *flat)
    return results


def backward(options: Options, arrays: Arrays, wanted: Arrays) -> Arrays:
    """`wanted` maps the name of each result ("dq", ...) to the tensor to fill, or to None."""
    given = {name: tensor for name, tensor in wanted.items() if tensor is not None}
    missing = tuple(name for name in wanted if name not in given)
    tensors = [*arrays.values(), *given.values()]
    found = find_pass("backward", options, (*arrays, *given), tensors, missing)
    if found:
        return {**wanted, **dict(zip(missing, found.launch(tensors)))}
    require_strided({**arrays, **given})
    results = gradients(options, tuple(arrays), list(arrays.values()), tuple(wanted))
    return {name: given[name].copy_(x) if name in given else x for name, x in zip(wanted, results)}


class Derivative:
    """Differentiates calls with these options and `names` of tensors.

    `inputs` names the arguments of their node in autograd's graph.
    """

    def __init__(
        self,
        options: Options,
        names: Iterable[str],
        inputs: Sequence[str],
        imitation: Imitation = _AS_ITSELF,
    ) -> None:
        self.options = options._replace(flags=options.flags | _abi.WHOLE_ROWS)
        self.inputs, self.imitation = tuple(inputs), imitation
        self.names = (*names, "out", "lse", "dout")

    def save(self, ctx: Any, *tensors: Tensor) -> None:
        """Takes the named tensors, out and lse."""
        ctx.derivative = self
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def __call__(self, ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
        saved, names = ctx.saved_tensors, self.names
        tensors = (*saved, torch.zeros_like(saved[-2]) if dout is None else dout)
        if dlse is not None:
            names, tensors = (*names, "dlse"), (*tensors, dlse)
        wanted, pick = _choose_gradients(self.inputs, ctx.needs_input_grad)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:  # it may be differentiated
            found = derive(self.options, dict(zip(names, tensors)), (), wanted)
            return pick((*found.values(), None))
        results = gradients(self.options, names, tensors, wanted, self.imitation.gradient_strides)
        return pick((*results, None))


@functools.lru_cache(256)
def _choose_gradients(
    inputs: tuple[str, ...], needed: tuple[bool, ...]
) -> tuple[tuple[str, ...], Callable[[Sequence[Any]], tuple[Any, ...]]]:
    """The results to ask for, and what picks each input's gradient from them and a last None."""
    wanted = gradients_for(name for name, need in zip(inputs, needed) if need)
    names = ["d" + name if need else "" for name, need in zip(inputs, needed)]
    return wanted, itemgetter(*(wanted.index(name) if name in wanted else -1 for name in names))


def save_call(ctx: Any, options: Options, arrays: Arrays, out: Tensor, lse: Tensor) -> None:
    """For another operator's setup_context."""
    Derivative(options, arrays, ()).save(ctx, *arrays.values(), out, lse)


def differentiate_call(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, inputs: tuple[str, ...]
) -> tuple[Any, ...]:
    """After `save_call`, the gradient of each of that operator's `inputs`."""
    derivative: Derivative = ctx.derivative
    derivative.inputs = inputs
    return derivative(ctx, dout, dlse)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        compute, derivative, want_lse = call
        out, lse = compute(tensors)
        derivative.save(ctx, *tensors, out, lse)
        return (out, lse) if want_lse else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:
        return ctx.derivative(ctx, dout, dlse)


class _AttentionWithTangents(Attention):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        results = Attention.forward(ctx, call[:3], *tensors)
        ctx.save_for_forward(*tensors, *results)
        ctx.known_tangents = call[3]
        return results

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        options, names = ctx.derivative.options, ctx.derivative.names
        known, ctx.known_tangents = ctx.known_tangents, None
        return tuple(push_forward(ctx, options, names, OUTPUTS, tangents, known).values())


# Attention.apply, less the Python that prepares it for torch.func.
_apply_untransformed = super(torch.autograd.Function, Attention).apply


def _refuse_learned_slopes(arrays: Arrays) -> None:
    if "alibi_slopes" in arrays and needs_gradient([arrays["alibi_slopes"]]):
        raise ValueError(
            "alibi_slopes requires a gradient, but gets none: detach it, or pass a learned bias "
            "as bias"
        )


# Takes tensors of the metadata that it was made for. Returns out, and lse if that was wanted.
Forward = Callable[[Sequence[Tensor]], Sequence[Tensor]]
_forwards: Memo[Forward] = Memo()

Seen = tuple[Forward, Sequence[Tensor], Sequence[Tensor]]  # with its tensors and its results
watchers: dict[int, list[Seen]] = {}  # by thread: see repeats.py


def _refuse_gradient_with_out(arrays: Arrays) -> None:
    for name, tensor in arrays.items():
        if needs_gradient([tensor]):
            raise wrong(ValueError, name, "requires a gradient, but a call with out has none")


def _prepare_to_fill(options: Options, arrays: Arrays, want_lse: bool) -> Forward:
    _refuse_gradient_with_out(arrays)
    call = Pass("forward", options, arrays, ("lse",) if want_lse else ())
    refuse_overlap = OverlapCheck(TORCH, arrays)

    def fill(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        refuse_overlap(tensors)
        return tensors[refuse_overlap.place], *call.launch(tensors)

    return fill


def _fill_by_operator(options: Options, arrays: Arrays) -> Sequence[Tensor]:
    _refuse_gradient_with_out(arrays)
    out, inputs = arrays["out"], {name: x for name, x in arrays.items() if name != "out"}
    shape, dtype = describe_result("out", inputs, options.heads_first)
    dtype = TORCH.dtype(dtype) if isinstance(dtype, str) else dtype
    if tuple(out.shape) != shape:
        raise wrong(ValueError, "out", f"has shape {tuple(out.shape)}, but must have {shape}")
    if out.dtype != dtype:
        raise wrong(TypeError, "out", f"has dtype {out.dtype}, but must have {dtype}")
    for name, tensor in inputs.items():
        if tensor is out:
            raise overlap_error(name)
    if not torch.compiler.is_compiling() and are_plain(arrays.values()):
        OverlapCheck(TORCH, arrays)(list(arrays.values()))
    result, lse = attend_as_operator(options, inputs)
    return out.copy_(result), lse


def growing_axes(options: Options, arrays: Arrays) -> dict[int, int]:
    """The axis of keys, by each array's place, if the call looks like a step of generation.

    Each step has one key more, and would otherwise be prepared anew.
    """
    rows, q = 2 if options.heads_first else 1, arrays["q"]
    axes = {"k": rows, "v": rows, "mask": 3, "bias": 3}
    if q.ndim != 4 or q.shape[rows] != 1 or needs_gradient(arrays.values()):
        return {}
    if any(name in arrays for name in ("out", "k_new", "block_table")):  # such a cache has one size
        return {}
    named = enumerate(arrays.items())
    return {place: axes[name] for place, (name, x) in named if name in axes and x.ndim == 4}


def prepare(
    options: Options, arrays: Arrays, want_lse: bool, imitation: Imitation = _AS_ITSELF
) -> Forward:
    """The direct route for plain tensors, under the present grad mode."""
    if "out" in arrays:
        return _prepare_to_fill(options, arrays, want_lse)
    if not needs_gradient(arrays.values()):
        wanted = _OUT_AND_LSE if want_lse else _OUT
        forward = Pass("forward", options, arrays, wanted, imitation.out_strides)
        for place in growing_axes(options, arrays):
            forward.let_grow(place, list(arrays)[place])
        return forward.launch
    _refuse_learned_slopes(arrays)
    compute = Pass("forward", options, arrays, _OUT_AND_LSE, imitation.out_strides).launch
    call = compute, Derivative(options, arrays, ("", *arrays), imitation), want_lse
    if want_lse:
        return lambda tensors: _apply_untransformed(call, *tensors)
    return lambda tensors: (_apply_untransformed(call, *tensors),)


def attend_directly(
    options: Options, arrays: Arrays, want_lse: bool, imitation: Imitation = _AS_ITSELF
) -> Sequence[Tensor] | None:
    """`attend`, or None if the call must be an operator."""
    if is_traced():
        return None
    if options.dropout and "rng_state" not in arrays:
        arrays = {**arrays, "rng_state": TORCH.draw_rng_state(arrays["q"])}
    tensors = [*arrays.values()]
    key = options, want_lse, imitation, torch.is_grad_enabled(), *arrays
    forward = _forwards.find(key, tensors)
    if forward is None:
        if not are_plain(tensors):
            return None
        forward = prepare(options, arrays, want_lse, imitation)
        _forwards.keep(key, tensors, forward, growing_axes(options, arrays))
    if forward_ad._current_level >= 0 and any(map(has_tangent, tensors)):
        return None
    results = forward(tensors)
    if watchers and get_ident() in watchers:
        watchers[get_ident()].append((forward, tensors, results))
    return results


def attend_as_operator(options: Options, arrays: Arrays) -> Sequence[Tensor]:
    require_strided(arrays)
    keep_duals_out_of_graphs()
    if "out" in arrays:
        return _fill_by_operator(options, arrays)
    _refuse_learned_slopes(arrays)
    if options.dropout and "rng_state" not in arrays:
        arrays = {**arrays, "rng_state": TORCH.draw_rng_state(arrays["q"])}
    if any(sharding.is_dtensor(x) for x in arrays.values()):
        return sharding.attend(options, arrays, attend)
    operators = torch.ops.oneflash
    operator = operators.append_and_forward if "k_new" in arrays else operators.forward
    results: Sequence[Tensor] = operator(*FORWARD.flatten(options, arrays))
    return results


def _may_be_differentiated(arrays: Arrays) -> bool:
    tensors = arrays.values()
    return all(isinstance(x, Tensor) for x in tensors) and (
        is_transformed() or needs_gradient(tensors)
    )


def attend(options: Options, arrays: Arrays, want_lse: bool = True) -> Sequence[Tensor]:
    """The forward pass. Returns out, and then lse at least if it is wanted."""
    if (
        "qv" in arrays
        and "out" not in arrays
        and _may_be_differentiated(arrays)
        and _latent.can_join(arrays)
    ):
        options, arrays = _latent.joined(torch, options, arrays)
    return attend_directly(options, arrays, want_lse) or attend_as_operator(options, arrays)


def max_scores(options: Options, arrays: Arrays) -> Tensor:
    """`options` have the flag for that."""
    arrays = {name: x.detach() for name, x in arrays.items()}
    tensors = list(arrays.values())
    if found := find_pass("forward", options, tuple(arrays), tensors, ("lse",)):
        return found.launch(tensors)[0]
    if any(sharding.is_dtensor(x) for x in tensors):
        return sharding.attend(options, arrays, lambda *call: [max_scores(*call)], ("lse",))[0]
    largest: Tensor = torch.ops.oneflash.max_scores(*FORWARD.flatten(options, arrays))
    return largest


def record_gradient(
    compute: Forward, options: Options, arrays: Arrays, may_fuse: bool = True
) -> Sequence[Tensor]:
    """For an operator's autograd kernel, where `compute` passes the call on."""
    tensors = list(arrays.values())
    _refuse_learned_slopes(arrays)  # vmap's tensors hide it from the caller
    details: tuple[Any, ...] = Derivative(options, arrays, ("", *arrays)), True
    results: Sequence[Tensor]
    if is_transformed():
        fused = forward_mode.with_tangents(options, arrays) if may_fuse else ()
        passed_on = (lambda _: fused[:2]) if fused else compute
        results = record(_AttentionWithTangents, passed_on, (*details, fused[2:]), tensors)
    else:
        results = (
            record(Attention, compute, details, tensors)
            if needs_gradient(tensors)
            else compute(tensors)
        )
    return results


def attend_into(out: Tensor, options: Options, arrays: Arrays) -> Sequence[Tensor]:
    """For flash-attn's raw operators, which fill `out` whatever it overlaps, with no gradient."""
    tensors = [*arrays.values(), out]
    found = find_pass("forward", options, (*arrays, "out"), tensors, ("lse",))
    if found:
        return out, *found.launch(tensors)
    require_strided({**arrays, "out": out})
    result, lse = attend(options, arrays)
    return out.copy_(result), lse


def autocast(arrays: Arrays, is_cache: bool = False) -> Arrays:
    """Under autocast, gives float32 or mixed inputs one 16-bit type. A cache keeps its own."""
    device_type = "cuda" if arrays["q"].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return arrays
    names = [
        name
        for name in ("q", "k", "v", "qv", "k_new", "v_new")
        if isinstance(arrays.get(name), Tensor) and arrays[name].dtype in _CASTABLE
    ]
    dtypes = [arrays[name].dtype for name in names]
    if is_cache and "k" in names:
        dtype = arrays["k"].dtype
        names = [name for name in names if name not in ("k", "v")]
    elif all(other == dtypes[0] and other != torch.float32 for other in dtypes):
        return arrays
    else:
        dtype = torch.get_autocast_dtype(device_type)
    return {name: array.to(dtype) if name in names else array for name, array in arrays.items()}


def _merge_in_torch(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """For torch to differentiate and map as it likes."""
    empty = lses.isinf()
    has_none = empty.all(0)
    logits = lses.masked_fill(empty, -math.inf).masked_fill(has_none, 0)
    # torch cannot differentiate the tangents of its softmax and logsumexp.
    peak = logits.detach().amax(0)
    weights = (logits - peak).exp()
    total = weights.sum(0)
    out = (weights[..., None] * outs.masked_fill(empty[..., None], 0)).sum(0) / total[..., None]
    return out, (peak + total.log()).masked_fill(has_none, -math.inf)


def merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    arrays = {"outs": outs, "lses": lses}
    require_strided(arrays)
    if is_transformed():
        out, lse = _merge_in_torch(outs, lses)
        return out.to(dtype), lse
    if needs_gradient(arrays.values()) or is_traced() or not are_plain(arrays.values()):
        result: tuple[Tensor, Tensor] = torch.ops.oneflash.merge(outs, lses, dtype)
        return result
    return _calls.merge(TORCH, outs, lses, dtype)


def dropout_mask(rng_state: Tensor, shape: list[int], dropout: float) -> Tensor:
    keep: Tensor = torch.ops.oneflash.dropout_mask(rng_state, shape, dropout)
    return keep
