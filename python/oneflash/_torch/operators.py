"""torch.ops.oneflash: the library's calls as operators, for compilers and dispatch modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash import _abi, _calls
from oneflash._calls import Arrays
from oneflash._options import Options
from oneflash._torch.arrays import TORCH
from oneflash._torch.derivatives import first_order

_RESULTS = ("out", "lse", "dout", "dlse", "dq", "dk", "dv", "delta", "dsinks", "dbias")
INPUTS = tuple(name for name in _abi.ATTENTION.offsets if name not in _RESULTS)
_BACKWARD_INPUTS = (*INPUTS, "out", "lse", "dout", "dlse")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    """Whether a compiler, a tracer or a mode is at work."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or (
            torch._C._is_torch_function_mode_enabled()  # cheaper, and implied by the next
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    )


def is_intercepted(tensors: Iterable[Any]) -> bool:
    """Whether something must see this call as an operator: a tracer, a mode or a subclass.

    So must a lazily negated view, such as z.conj().imag, whose memory holds the other sign.
    Otherwise the library is called directly, which spares the dispatcher's host time.
    """
    if is_traced():
        return True
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
            return isinstance(tensor, Tensor)
    return bool(tensor.is_meta)


def flatten(options: Options, arrays: Arrays, names: Sequence[str] = INPUTS) -> list[Any]:
    return [arrays.get(name) for name in names] + list(options)


def unflatten(values: Sequence[Any], names: Sequence[str] = INPUTS) -> tuple[Options, Arrays]:
    arrays = {name: value for name, value in zip(names, values) if value is not None}
    return Options(*values[len(names) :]), arrays


def _empty_gradient(name: str, arrays: Arrays) -> Tensor:
    like = arrays["lse" if name == "delta" else name[1:]]
    return TORCH.empty(like, like.shape, torch.float32 if name == "dsinks" else like.dtype)


def _run_backward(options: Options, arrays: Arrays, wanted: Arrays) -> Arrays:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(flags=options.flags | _abi.DETERMINISTIC)
    results = {
        name: _empty_gradient(name, arrays) if x is None else x for name, x in wanted.items()
    }
    _calls.backward(TORCH, options, {**arrays, **results})
    return results


def backward(options: Options, arrays: Arrays, wanted: Arrays) -> Arrays:
    """`wanted` maps the name of each result ("dq", ...) to the tensor to fill, or to None."""
    if not is_intercepted(arrays.values()):
        return _run_backward(options, arrays, wanted)
    flat = flatten(options, arrays, _BACKWARD_INPUTS)
    found = torch.ops.oneflash.backward(" ".join(wanted), *flat)
    return {
        name: result if given is None else given.copy_(result)
        for (name, given), result in zip(wanted.items(), found)
    }


def save_call(ctx: Any, options: Options, arrays: Arrays, out: Tensor, lse: Tensor) -> None:
    ctx.options = options
    ctx.names = (*arrays, "out", "lse")
    ctx.save_for_backward(*arrays.values(), out, lse)
    ctx.set_materialize_grads(False)


def differentiate_call(
    ctx: Any,
    dout: Tensor | None,
    dlse: Tensor | None,
    inputs: Sequence[str],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of each of `inputs`, after `save_call`."""
    arrays = dict(zip(ctx.names, ctx.saved_tensors))
    arrays["dout"] = torch.zeros_like(arrays["out"]) if dout is None else dout
    if dlse is not None:
        arrays["dlse"] = dlse
    extra = ["d" + name for name, need in zip(inputs, needed) if need and name in ("sinks", "bias")]
    wanted = dict.fromkeys(["dq", "dk", "dv", *extra])
    gradients = first_order(
        lambda: tuple(backward(ctx.options, arrays, wanted).values()), arrays.values()
    )
    results = dict(zip(wanted, gradients))
    return [results.get("d" + name) if need else None for name, need in zip(inputs, needed)]


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines an operator whose one implementation serves the CPU and CUDA."""
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda"), real)
    torch.library.register_fake(name, fake)


def _parameters(names: Sequence[str], written: Sequence[str] = ()) -> str:
    tensors = [
        f"Tensor({name}!) {name}" if name in written else f"Tensor? {name}" for name in names
    ]
    scalars = (
        "bool heads_first, int flags, int num_splits, float scale, SymInt window_left, "
        "SymInt window_right, SymInt chunk, float softcap, float dropout"
    )
    return ", ".join([*tensors, scalars])


def _forward(*values: Any) -> tuple[Tensor, Tensor]:
    return _calls.forward(TORCH, *unflatten(values))


def _fake_forward(*values: Any) -> tuple[Tensor, Tensor]:
    options, arrays = unflatten(values)
    q = arrays["q"]
    return _calls.empty_out(TORCH, q, arrays["v"]), _calls.empty_lse(TORCH, q, options.heads_first)


def _setup_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    save_call(ctx, *unflatten(inputs), *output)


def _differentiate_forward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    return tuple(
        differentiate_call(ctx, dout, dlse, INPUTS + Options._fields, ctx.needs_input_grad)
    )


def _fake_backward(wanted: str, *values: Any) -> list[Tensor]:
    _, arrays = unflatten(values, _BACKWARD_INPUTS)
    return [_empty_gradient(name, arrays) for name in wanted.split()]


def _backward(wanted: str, *values: Any) -> list[Tensor]:
    options, arrays = unflatten(values, _BACKWARD_INPUTS)
    return list(_run_backward(options, arrays, dict.fromkeys(wanted.split())).values())


def _merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _calls.merge(TORCH, outs, lses, dtype)


def _fake_merge(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:], dtype=dtype), lses.new_empty(lses.shape[1:])


def _setup_merge(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output)


def _differentiate_merge(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor, None]:
    outs, lses, out, lse = ctx.saved_tensors
    empty = lses.isinf()
    weights = (lses - lse).exp().masked_fill(empty, 0)
    agreement = ((outs.float() - out.float()) * dout).sum(-1)
    dlses = (weights * (agreement + dlse)).masked_fill(empty, 0)
    return (weights.unsqueeze(-1) * dout).to(outs.dtype), dlses, None


define("oneflash::forward", f"({_parameters(INPUTS)}) -> (Tensor, Tensor)", _forward, _fake_forward)
define(
    "oneflash::append_and_forward",
    f"({_parameters(INPUTS, written=('k', 'v'))}) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
define(
    "oneflash::backward",
    f"(str wanted, {_parameters(_BACKWARD_INPUTS)}) -> Tensor[]",
    _backward,
    _fake_backward,
)
define(
    "oneflash::merge",
    "(Tensor outs, Tensor lses, ScalarType dtype) -> (Tensor, Tensor)",
    _merge,
    _fake_merge,
)
define(
    "oneflash::dropout_mask",
    "(Tensor rng_state, SymInt[] shape, float dropout) -> Tensor",
    functools.partial(_calls.dropout_mask, TORCH),
    lambda rng_state, shape, _: rng_state.new_empty(shape, dtype=torch.bool),
)
torch.library.register_autograd(
    "oneflash::forward", _differentiate_forward, setup_context=_setup_forward
)
torch.library.register_autograd("oneflash::merge", _differentiate_merge, setup_context=_setup_merge)
