"""Routes a pass on torch tensors: straight to the library, or through an operator.

The operator is for whatever must see the call: a tracer, a mode, a transform or a subclass. The
direct route spares the dispatcher's host time. Both have the same derivative, `Attention`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling

from oneflash import _abi, _calls
from oneflash._arrays import Arrays, Survey
from oneflash._calls import Strides
from oneflash._fields import Options, gradients_for
from oneflash._torch.arrays import TORCH, mark_written, require_strided, survey_plain
from oneflash._torch.derivatives import first_order, refuse_tangents
from oneflash._torch.schemas import BACKWARD, FORWARD

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
_OUT, _OUT_AND_LSE = ("out",), ("out", "lse")
_C = torch._C


class Imitation(NamedTuple):
    """What a call must do to pass for one of torch's."""

    out_strides: Strides = ()
    gradient_strides: Strides = ()
    # Gradients in torch's own operations, for a backward that is itself differentiated.
    differentiable: Callable[[Options, Arrays, Sequence[str]], Sequence[Any]] | None = None


_AS_ITSELF = Imitation()


def is_traced() -> bool:
    """Whether a compiler, a tracer, a transform or a mode is at work."""
    return bool(
        is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or (
            _C._is_torch_function_mode_enabled()  # cheaper, and implied by the next
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    )


def is_intercepted(arrays: Arrays) -> bool:
    """Whether something must see a call on `arrays` as an operator."""
    return is_traced() or survey_plain(arrays) is None


def needs_gradient(arrays: Iterable[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if array.requires_grad:
                return True
    return False


def run_pass(
    direction: str,
    options: Options,
    arrays: Arrays,
    wanted: tuple[str, ...],
    strides: Strides = (),
    survey: Survey | None = None,
) -> list[Tensor]:
    """The one way into the library, on real tensors."""
    if direction == "backward" and _C._get_deterministic_algorithms():
        options = options._replace(flags=options.flags | _abi.DETERMINISTIC)
    if profiler._is_profiler_enabled:
        with _C._profiler._RecordFunctionFast(f"oneflash::{direction}"):
            results = _calls.run(TORCH, direction, options, arrays, wanted, strides, survey)
    else:
        results = _calls.run(TORCH, direction, options, arrays, wanted, strides, survey)
    if "k_new" in arrays:
        mark_written(arrays["k"], arrays["v"])
    return results


def gradients(
    options: Options, arrays: Arrays, wanted: tuple[str, ...], strides: Strides = ()
) -> Sequence[Tensor]:
    """The backward pass, with no derivative of its own."""
    survey = None if is_traced() else survey_plain(arrays)
    if survey:
        return run_pass("backward", options, arrays, wanted, strides, survey)
    require_strided(arrays)
    flat = BACKWARD.flatten(options, arrays)
    results: Sequence[Tensor] = torch.ops.oneflash.backward(" ".join(wanted), *flat)
    return results


def backward(options: Options, arrays: Arrays, wanted: Arrays) -> Arrays:
    """`wanted` maps the name of each result ("dq", ...) to the tensor to fill, or to None."""
    given = {name: tensor for name, tensor in wanted.items() if tensor is not None}
    everything = {**arrays, **given}
    survey = None if is_traced() else survey_plain(everything)
    if survey:
        missing = tuple(name for name in wanted if name not in given)
        results = run_pass("backward", options, everything, missing, (), survey)
        mark_written(*given.values())
        return {**wanted, **dict(zip(missing, results))}
    require_strided(everything)
    found = zip(wanted, gradients(options, arrays, tuple(wanted)))
    return {name: given[name].copy_(x) if name in given else x for name, x in found}


def save_call(
    ctx: Any,
    options: Options,
    arrays: Arrays,
    out: Tensor,
    lse: Tensor,
    imitation: Imitation = _AS_ITSELF,
) -> None:
    ctx.call = options, (*arrays, "out", "lse"), imitation
    ctx.save_for_backward(*arrays.values(), out, lse)
    ctx.set_materialize_grads(False)


@functools.lru_cache(256)
def _choose_gradients(
    inputs: tuple[str, ...], needed: tuple[bool, ...]
) -> tuple[tuple[str, ...], list[int]]:
    """The results to ask for, and each input's place among them: -1 for none."""
    wanted = gradients_for(name for name, need in zip(inputs, needed) if need)
    names = ["d" + name if need else "" for name, need in zip(inputs, needed)]
    return wanted, [wanted.index(name) if name in wanted else -1 for name in names]


def differentiate_call(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, inputs: tuple[str, ...]
) -> tuple[Tensor | None, ...]:
    """After `save_call`, the gradient of each of the node's `inputs`."""
    options, names, imitation = ctx.call
    arrays = dict(zip(names, ctx.saved_tensors))
    arrays["dout"] = torch.zeros_like(arrays["out"]) if dout is None else dout
    if dlse is not None:
        arrays["dlse"] = dlse
    wanted, places = _choose_gradients(inputs, ctx.needs_input_grad)
    strides = imitation.gradient_strides
    if not (torch.is_grad_enabled() or forward_ad._current_level >= 0):
        results = gradients(options, arrays, wanted, strides)
    elif imitation.differentiable:
        results = imitation.differentiable(options, arrays, wanted)
    else:
        refuse_tangents(arrays)
        results = first_order(
            lambda: tuple(gradients(options, arrays, wanted, strides)), arrays.values()
        )
    return tuple(map((*results, None).__getitem__, places))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        """`call` holds the same tensors by name, and a function that makes out and lse."""
        compute, options, arrays, want_lse, imitation = call
        out, lse = compute()
        save_call(ctx, options, arrays, out, lse, imitation)
        ctx.inputs = ("", *arrays)
        return (out, lse) if want_lse else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Any, ...]:
        return differentiate_call(ctx, dout, dlse, ctx.inputs)


# Attention.apply, less the Python that prepares it for torch.func.
_apply_untransformed = super(torch.autograd.Function, Attention).apply


def _refuse_learned_slopes(arrays: Arrays) -> None:
    if arrays["alibi_slopes"].requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient, but gets none: detach it, or pass a learned bias "
            "as bias"
        )


def attend_surveyed(
    options: Options,
    arrays: Arrays,
    survey: Survey,
    want_lse: bool,
    imitation: Imitation = _AS_ITSELF,
) -> Sequence[Tensor]:
    """The direct route. Returns out, and lse if it is wanted."""
    if forward_ad._current_level >= 0:
        refuse_tangents(arrays)
    if options.dropout and "rng_state" not in arrays:
        arrays = {**arrays, "rng_state": TORCH.draw_rng_state(arrays["q"])}
        survey = survey_plain(arrays) or TORCH.survey(arrays)
    strides = imitation.out_strides
    if not needs_gradient(arrays.values()):
        wanted = _OUT_AND_LSE if want_lse else _OUT
        return run_pass("forward", options, arrays, wanted, strides, survey)
    if "alibi_slopes" in arrays:
        _refuse_learned_slopes(arrays)
    compute = functools.partial(run_pass, "forward", options, arrays, _OUT_AND_LSE, strides, survey)
    found = _apply_untransformed((compute, options, arrays, want_lse, imitation), *arrays.values())
    return found if want_lse else (found,)


def attend_directly(options: Options, arrays: Arrays, want_lse: bool) -> Sequence[Tensor] | None:
    """`attend`, or None if the call must be an operator."""
    survey = None if is_traced() else survey_plain(arrays)
    return attend_surveyed(options, arrays, survey, want_lse) if survey else None


def attend_below_autograd(
    compute: Callable[[], Sequence[Tensor]], options: Options, arrays: Arrays
) -> Sequence[Tensor]:
    """For an operator's autograd kernel: `compute` passes the call on to the rest of torch."""
    if not needs_gradient(arrays.values()):
        return compute()
    results: Sequence[Tensor]
    results = Attention.apply((compute, options, arrays, True, _AS_ITSELF), *arrays.values())
    return results


def attend(options: Options, arrays: Arrays, want_lse: bool = True) -> Sequence[Tensor]:
    """The forward pass. Returns out, and then lse at least if it is wanted."""
    survey = None if is_traced() else survey_plain(arrays)
    if survey:
        return attend_surveyed(options, arrays, survey, want_lse)
    require_strided(arrays)
    refuse_tangents(arrays)
    if "alibi_slopes" in arrays:
        _refuse_learned_slopes(arrays)
    if options.dropout and "rng_state" not in arrays:
        arrays = {**arrays, "rng_state": TORCH.draw_rng_state(arrays["q"])}
    operators = torch.ops.oneflash
    operator = operators.append_and_forward if "k_new" in arrays else operators.forward
    results: Sequence[Tensor] = operator(*FORWARD.flatten(options, arrays))
    return results


def attend_into(out: Tensor, options: Options, arrays: Arrays) -> Sequence[Tensor]:
    """`attend`, which fills `out`."""
    everything = {**arrays, "out": out}
    survey = None if is_traced() else survey_plain(everything)
    if survey:
        (lse,) = run_pass("forward", options, everything, ("lse",), (), survey)
        mark_written(out)
        return out, lse
    require_strided(everything)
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


def merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    arrays = {"outs": outs, "lses": lses}
    require_strided(arrays)
    refuse_tangents(arrays)
    if needs_gradient(arrays.values()) or is_intercepted(arrays):
        result: tuple[Tensor, Tensor] = torch.ops.oneflash.merge(outs, lses, dtype)
        return result
    return _calls.merge(TORCH, outs, lses, dtype)


def dropout_mask(rng_state: Tensor, shape: list[int], dropout: float) -> Tensor:
    keep: Tensor = torch.ops.oneflash.dropout_mask(rng_state, shape, dropout)
    return keep
