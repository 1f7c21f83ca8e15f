"""The rules that give every derivative of attention, of any order and in either mode.

Let F(x) be out and lse, where x is q, k, v, bias and sinks. A direction t is a change of x. Then a
call with directions t1, ..., tn gives either or both of

    "out", "lse"   the derivative of F along them all, D^n F(x)[t1, ..., tn]
    "dq", ...      the gradient by x of that derivative's product with u, which is dout and dlse

With no directions these are the two passes. Both are linear in u and in each direction, and the
order of directions does not matter, so their own derivatives are sums of such calls.

Among a call's arrays, the part of direction 1 that changes q is "q'1". The forward's out and lse
are there too, as constants that spare some work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from oneflash._abi import UnsupportedError
from oneflash._arrays import Arrays
from oneflash._axes import field_of
from oneflash._errors import wrong
from oneflash._fields import Options, gradients_for
from oneflash._masks import lists
from oneflash._torch.schemas import BACKWARD

Gradients = tuple[Tensor, ...]

OUTPUTS = ("out", "lse")
_COTANGENTS = ("dout", "dlse")
_OF_DIFFERENTIABLE_CALLS = {
    *("q", "k", "v", "out", "lse", "dout", "dlse", "bias", "sinks", "alibi_slopes", "rng_state"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "mask", "mask_tiles", "mask_bits"),
    *lists.NAMES,
}


def require_differentiable(arrays: Arrays) -> None:
    """Beyond the first gradient."""
    for name, x in arrays.items():
        is_known = name in _OF_DIFFERENTIABLE_CALLS
        if not is_known or (name in "qkv" and x.itemsize == 1):
            found = f"has dtype {x.dtype}" if is_known else "is given"
            raise wrong(UnsupportedError, name, f"{found}, so the call has no such derivative")


def in_forward_mode() -> bool:
    """Whether forward_ad.dual_level or torch.func.jvp is at work."""
    return forward_ad._current_level >= 0


def _in_torch_func() -> bool:
    return _are_functorch_transforms_active()


if torch.__version__ < "2.5":  # whose compiler cannot trace that
    _in_torch_func._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_transformed() -> bool:
    return in_forward_mode() or _in_torch_func()


def has_tangent(x: Tensor) -> bool:
    """In forward mode, and outside torch.func."""
    return not (x.is_nested or x.is_inference()) and forward_ad.unpack_dual(x).tangent is not None


def keep_duals_out_of_graphs() -> None:
    """A compiled graph enters a dual level without telling Python, so we would miss tangents."""
    if torch.compiler.is_compiling() and in_forward_mode() and not _in_torch_func():
        torch._dynamo.graph_break()


def split_directions(arrays: Arrays) -> tuple[Arrays, list[Arrays]]:
    groups: dict[str, Arrays] = {"": {}}
    for key, x in arrays.items():
        name, _, number = key.partition("'")
        groups.setdefault(number, {})[name] = x
    return groups.pop(""), list(groups.values())


def flatten(options: Options, arrays: Arrays, wanted: Sequence[str]) -> list[Any]:
    """The arguments of torch.ops.oneflash.derivative."""
    directions = {key: x for key, x in arrays.items() if "'" in key}
    shared = BACKWARD.flatten(options, arrays)
    return [" ".join(wanted), " ".join(directions), list(directions.values()), *shared]


def unflatten(values: Sequence[Any]) -> tuple[Options, Arrays, tuple[str, ...]]:
    wanted, keys, directions, *shared = values
    options, arrays = BACKWARD.unflatten(shared)
    return options, {**arrays, **dict(zip(keys.split(), directions))}, tuple(wanted.split())


def derive(
    options: Options,
    arrays: Arrays,
    directions: Sequence[Arrays],
    wanted: Sequence[str],
    known: Sequence[Tensor] = (),
) -> Arrays:
    """The `wanted` results of a call with these directions. `known` ones spare the work."""
    arrays = {name: x.detach() if name in OUTPUTS else x for name, x in arrays.items()}
    if "dlse" in arrays and "dout" not in arrays:
        arrays["dout"] = torch.zeros_like(arrays["out"])
    for number, direction in enumerate(directions, 1):
        arrays.update({f"{name}'{number}": x for name, x in direction.items()})
    if known:
        details = options, tuple(arrays), wanted
        return dict(zip(wanted, record(Derived, lambda _: known, details, arrays.values())))
    return dict(zip(wanted, torch.ops.oneflash.derivative(*flatten(options, arrays, wanted))))


def _summed(terms: Iterable[Arrays]) -> Arrays:
    total: Arrays = {}
    for term in terms:
        total.update({key: total[key] + x if key in total else x for key, x in term.items()})
    return total


def _without_cotangents(arrays: Arrays) -> Arrays:
    return {name: x for name, x in arrays.items() if name not in _COTANGENTS}


def _pulled_back(
    options: Options, arrays: Arrays, directions: list[Arrays], needed: Collection[str], count: int
) -> Iterator[Arrays]:
    """The gradients of the product with u, by x, by u and by the first `count` directions."""
    for number in range(count + 1):  # where 0 stands for x and u
        suffix = f"'{number}" if number else ""
        names = [field_of(key) for key in needed if key == field_of(key) + suffix]
        wanted = [name[1:] if name in _COTANGENTS else "d" + name for name in names]
        if wanted:
            others = [each for index, each in enumerate(directions, 1) if index != number]
            found = derive(options, arrays, others, wanted if others else gradients_for(names))
            yield {name + suffix: found[result] for name, result in zip(names, wanted)}


def pull_back(options: Options, arrays: Arrays, cotangents: Arrays, needed: list[str]) -> Arrays:
    """From the gradients of a call's results, those of its `needed` arrays."""
    plain, directions = split_directions(arrays)
    of_outputs = {"d" + name: x for name, x in cotangents.items() if name in OUTPUTS}
    of_gradients = {name[1:]: x for name, x in cotangents.items() if name not in OUTPUTS}
    terms: list[Arrays] = []
    if of_outputs:
        with_these = {**_without_cotangents(plain), **of_outputs}
        rest = [key for key in needed if key not in _COTANGENTS]
        terms += _pulled_back(options, with_these, directions, rest, len(directions))
    if of_gradients:
        terms += _pulled_back(options, plain, [*directions, of_gradients], needed, len(directions))
    return _summed(terms)


def _is_differentiable(key: str) -> bool:
    return field_of(key) in _COTANGENTS or "d" + field_of(key) in gradients_for([field_of(key)])


def push_forward(
    ctx: Any,
    options: Options,
    names: Sequence[str],
    wanted: Sequence[str],
    tangents: Sequence[Any],
    known: Sequence[Tensor] = (),
) -> Arrays:
    """The body of a node's jvp. It has saved the tensors of `names`, which `tangents` follow."""
    changes = {name: x for name, x in zip(names, tangents) if x is not None}
    for name in changes:
        if not _is_differentiable(name):
            raise wrong(
                UnsupportedError, name, "has a tangent, but oneflash has no derivative by it"
            )
    # torch turns forward mode off here, which would hide this from an outer torch.func.jvp.
    with forward_ad._set_fwd_grad_enabled(True):
        primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]
        plain, directions = split_directions(dict(zip(names, primals)))
        terms = []
        if of_inputs := _without_cotangents(split_directions(changes)[0]):
            terms.append(derive(options, plain, [*directions, of_inputs], wanted, known))
        for index in range(len(directions)):
            own = {field_of(key): x for key, x in changes.items() if key.endswith(f"'{index + 1}")}
            if own:
                others = [*directions[:index], *directions[index + 1 :]]
                terms.append(derive(options, plain, [*others, own], wanted))
        if of_cotangents := {name: x for name, x in changes.items() if name in _COTANGENTS}:
            with_these = {**_without_cotangents(plain), **of_cotangents}
            gradients = [name for name in wanted if name not in OUTPUTS]
            terms.append(derive(options, with_these, directions, gradients))
        found = _summed(terms)
    return {
        name: found[name] if name in found else torch.zeros_like(plain[name]) for name in wanted
    }


class Derived(torch.autograd.Function):
    """A call of torch.ops.oneflash.derivative in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        compute, ctx.options, ctx.names, ctx.wanted = call
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(compute(tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        given = {name: x for name, x in zip(ctx.wanted, cotangents) if x is not None}
        needs = zip(ctx.names, ctx.needs_input_grad[1:])
        needed = [name for name, need in needs if need and _is_differentiable(name)]
        found = pull_back(ctx.options, dict(zip(ctx.names, ctx.saved_tensors)), given, needed)
        return None, *map(found.get, ctx.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        return tuple(push_forward(ctx, ctx.options, ctx.names, ctx.wanted, tangents).values())


@functools.cache
def _for_one_transform(node: Any) -> Any:
    methods = {name: staticmethod(getattr(node, name)) for name in ("forward", "backward", "jvp")}
    return type(node.__name__, (_SingleLevelFunction,), methods)


def record(
    node: Any, compute: Callable[[Any], Any], details: Sequence[Any], tensors: Iterable[Tensor]
) -> Any:
    """Applies an autograd.Function from an operator's autograd kernel.

    Under torch.func that kernel runs once for each transform, as those of torch's operators do.
    The outer ones must find the modes that the function turns off.
    """
    if not _are_functorch_transforms_active():
        return node.apply((compute, *details), *tensors)
    records, has_tangents = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def pass_on(tensors: Sequence[Tensor]) -> Any:
        with torch.set_grad_enabled(records), forward_ad._set_fwd_grad_enabled(has_tangents):
            return compute(tensors)

    with enable_single_level_autograd_function():
        return _for_one_transform(node).apply((pass_on, *details), *tensors)


# For the functions that lack these derivatives, which torch would silently take for zero.


def refuse_tangents(arrays: Arrays) -> None:
    if in_forward_mode():
        for name, array in arrays.items():
            if isinstance(array, Tensor) and has_tangent(array):
                raise UnsupportedError(
                    f"{name} has a tangent, but this function of oneflash has no forward-mode "
                    "derivative (jvp): use backward or torch.autograd.grad"
                )


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Gradients], *sources: Tensor) -> Gradients:
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError(
            "oneflash cannot differentiate twice through flex_attention or a ring of ranks: detach "
            "the gradients that came through it"
        )


def first_order(compute: Callable[[], Gradients], sources: Iterable[Tensor]) -> Gradients:
    """The gradients that `compute` makes from `sources`. Differentiating them raises.

    torch's once_differentiable looks only at the incoming gradient, and not at saved tensors.
    """
    if not torch.is_grad_enabled():  # as in any backward without create_graph
        return compute()
    gradients: Gradients = _FirstOrder.apply(compute, *sources)
    return gradients
