"""torch.ops.oneflash: the library's calls as operators, for compilers and dispatch modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash import _abi, _calls
from oneflash._arrays import Arrays
from oneflash._fields import Options, describe_result
from oneflash._torch import batching, blockwise, derivatives, dispatch, flops, forward_mode
from oneflash._torch.arrays import TORCH
from oneflash._torch.direct import Pass, find_untraced_pass
from oneflash._torch.schemas import BACKWARD, FORWARD

_OUT_AND_LSE = ("out", "lse")

_library = torch.library.Library("oneflash", "FRAGMENT")


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines an operator whose one implementation serves the CPU and CUDA."""
    torch.library.define(name, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda"), real)
    torch.library.register_fake(name, fake)
    namespace, _, short_name = name.partition("::")
    flops.count_if_attention(getattr(getattr(torch.ops, namespace), short_name))


def _fake_results(names: Sequence[str], arrays: Arrays, heads_first: bool) -> list[Tensor]:
    described = (describe_result(name, arrays, heads_first) for name in names)
    return [
        arrays["q"].new_empty(shape, dtype=TORCH.dtype(dtype) if isinstance(dtype, str) else dtype)
        for shape, dtype in described
    ]


def _run(direction: str, options: Options, arrays: Arrays, wanted: tuple[str, ...]) -> list[Tensor]:
    """The dispatcher gives real tensors, but leaves them their subclasses."""
    tensors = list(arrays.values())
    found = find_untraced_pass(direction, options, tuple(arrays), tensors, wanted)
    return (found or Pass(direction, options, arrays, wanted)).launch(tensors)


def _forward(*values: Any) -> tuple[Tensor, ...]:
    return tuple(_run("forward", *FORWARD.unflatten(values), _OUT_AND_LSE))


def _fake_forward(*values: Any) -> tuple[Tensor, ...]:
    options, arrays = FORWARD.unflatten(values)
    return tuple(_fake_results(_OUT_AND_LSE, arrays, options.heads_first))


def _below_autograd(operator: Any, keyset: Any, values: Sequence[Any]) -> dispatch.Forward:
    def redispatch(_: object) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keyset & torch._C._after_autograd_keyset, *values)

    return redispatch


def _define_forward(name: str, written: Sequence[str] = ()) -> None:
    schema = f"({FORWARD.parameters(written)}) -> (Tensor, Tensor)"
    define(f"oneflash::{name}", schema, _forward, _fake_forward)
    operator = getattr(torch.ops.oneflash, name).default

    def autograd_kernel(keyset: Any, *values: Any) -> tuple[Tensor, ...]:
        redispatch = _below_autograd(operator, keyset, values)
        options, arrays = FORWARD.unflatten(values)
        # Compiled code comes this way, and need not pass through the dispatcher twice.
        results = dispatch.attend_directly(options, arrays, True)
        return tuple(results or dispatch.record_gradient(redispatch, options, arrays))

    _library.impl(name, autograd_kernel, "Autograd", with_keyset=True)


def _max_scores(*values: Any) -> Tensor:
    options, arrays = FORWARD.unflatten(values)
    return _run(
        "forward", options._replace(flags=options.flags | _abi.MAX_SCORES), arrays, ("lse",)
    )[0]


def _fake_max_scores(*values: Any) -> Tensor:
    return _fake_forward(*values)[1]


def _backward(wanted: str, *values: Any) -> list[Tensor]:
    return _run("backward", *BACKWARD.unflatten(values), tuple(wanted.split()))


def _fake_backward(wanted: str, *values: Any) -> list[Tensor]:
    options, arrays = BACKWARD.unflatten(values)
    return _fake_results(wanted.split(), arrays, options.heads_first)


def _derivative(*values: Any) -> Sequence[Tensor]:
    options, arrays, wanted = derivatives.unflatten(values)
    plain, directions = derivatives.split_directions(arrays)
    if not directions:
        return _run("backward", options, arrays, wanted)
    if len(directions) > 1 or not set(wanted) <= set(_OUT_AND_LSE):
        return blockwise.derive(options, arrays, wanted)
    tangents = forward_mode.run(options, plain, directions[0])[2:]
    return [tangents[_OUT_AND_LSE.index(name)] for name in wanted]


def _with_tangents(*values: Any) -> Sequence[Tensor]:
    options, arrays, _ = derivatives.unflatten(values)
    plain, (direction,) = derivatives.split_directions(arrays)
    return forward_mode.run(options, plain, direction)


def _record_with_tangents(keyset: Any, *values: Any) -> list[Tensor]:
    """The results and their tangents get the nodes that two calls would have given them."""
    options, arrays, _ = derivatives.unflatten(values)
    results = _below_autograd(torch.ops.oneflash.with_tangents.default, keyset, values)(())
    plain, directions = derivatives.split_directions(arrays)
    out, lse = dispatch.record_gradient(lambda _: results[:2], options, plain, may_fuse=False)
    call = {**plain, "out": out, "lse": lse}
    return [
        out,
        lse,
        *derivatives.derive(options, call, directions, _OUT_AND_LSE, results[2:]).values(),
    ]


def _fake_derivative(*values: Any) -> list[Tensor]:
    options, arrays, wanted = derivatives.unflatten(values)
    return _fake_results(wanted, arrays, options.heads_first)


def _record_derivative(keyset: Any, *values: Any) -> list[Tensor]:
    options, arrays, wanted = derivatives.unflatten(values)
    names, tensors = tuple(arrays), list(arrays.values())
    compute = _below_autograd(torch.ops.oneflash.derivative.default, keyset, values)
    if not (values[2] or torch._C._are_functorch_transforms_active()):
        # Modes then see the usual operator.
        compute = functools.partial(dispatch.gradients, options, names, wanted=wanted)
    if not (dispatch.needs_gradient(tensors) or derivatives.is_transformed()):
        return list(compute(tensors))
    return list(derivatives.record(derivatives.Derived, compute, (options, names, wanted), tensors))


def _mapped_forward(rule: Callable[..., Any], *values: Any) -> tuple[Tensor, ...]:
    options, arrays = FORWARD.unflatten(values)

    def run(arrays: Arrays) -> Any:
        return torch.ops.oneflash.forward(*FORWARD.flatten(options, arrays))

    return tuple(rule(options, arrays, _OUT_AND_LSE, run))


def _mapped_max_scores(rule: Callable[..., Sequence[Tensor]], *values: Any) -> Tensor:
    options, arrays = FORWARD.unflatten(values)

    def run(arrays: Arrays) -> Any:
        return [torch.ops.oneflash.max_scores(*FORWARD.flatten(options, arrays))]

    return rule(options, arrays, ("lse",), run)[0]


def _mapped_backward(rule: Callable[..., Any], wanted: str, *values: Any) -> list[Tensor]:
    options, arrays = BACKWARD.unflatten(values)

    def run(arrays: Arrays) -> Any:
        return torch.ops.oneflash.backward(wanted, *BACKWARD.flatten(options, arrays))

    return list(rule(options, arrays, wanted.split(), run))


def _mapped_derivative(rule: Callable[..., Any], *values: Any) -> list[Tensor]:
    options, arrays, wanted = derivatives.unflatten(values)

    def run(arrays: Arrays) -> Any:
        return torch.ops.oneflash.derivative(*derivatives.flatten(options, arrays, wanted))

    return list(rule(options, arrays, wanted, run))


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


_define_forward("forward")
_define_forward("append_and_forward", written=("k", "v"))
define("oneflash::max_scores", f"({FORWARD.parameters()}) -> Tensor", _max_scores, _fake_max_scores)
_BACKWARD_PARAMETERS = f"(str wanted, {BACKWARD.parameters()})"
define("oneflash::backward", f"{_BACKWARD_PARAMETERS} -> Tensor[]", _backward, _fake_backward)
_DERIVATIVE_PARAMETERS = f"(str wanted, str keys, Tensor[] directions, {BACKWARD.parameters()})"
define(
    "oneflash::derivative", f"{_DERIVATIVE_PARAMETERS} -> Tensor[]", _derivative, _fake_derivative
)
define(
    "oneflash::with_tangents",
    f"{_DERIVATIVE_PARAMETERS} -> Tensor[]",
    _with_tangents,
    _fake_derivative,
)
_library.impl("with_tangents", _record_with_tangents, "Autograd", with_keyset=True)
_library.impl("derivative", _record_derivative, "Autograd", with_keyset=True)
for _key, _rule in {
    "FuncTorchBatched": batching.under_func_vmap,
    "Batched": batching.under_autograd_vmap,
}.items():
    _library.impl("forward", functools.partial(_mapped_forward, _rule), _key)
    _library.impl("max_scores", functools.partial(_mapped_max_scores, _rule), _key)
    _library.impl("backward", functools.partial(_mapped_backward, _rule), _key)
    _library.impl("derivative", functools.partial(_mapped_derivative, _rule), _key)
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
torch.library.register_autograd("oneflash::merge", _differentiate_merge, setup_context=_setup_merge)
