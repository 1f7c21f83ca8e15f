"""Accepts the calls of flash-attn's earlier releases, under the signature of its latest.

Upstream has renamed parameters, and put new ones among the old. A call belongs to the newest
release whose parameters fit its keywords and the types of its positional arguments.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from oneflash._abi import UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])
Values = dict[str, Any]

# The parameters that have gone: each one's annotation, and its successor if it has one.
_RETIRED = {
    **{f"descale_{name}": ("Tensor", f"{name}_descale") for name in "qkv"},
    "causal": ("bool", "is_causal"),
    "fused_ft_kernel": ("bool", None),
    "gqa_parallel": ("bool", None),
    "ignored_index": ("int", "ignore_index"),
    "max_seqlen_k_hint": ("int", None),
    "max_sequence_len": ("int", "max_seqlen"),
    "out": ("Tensor", "out_"),
    "sequence_len_offset": ("int", "seqlen_offset"),
    "sink_token_length": ("int", None),
    "window_size": ("Sequence[int]", None),
}
# For parameters that came later and have no default, by annotation. The integers bound a window.
_UNUSED: Values = {"Tensor | None": None, "bool": False, "float": 0.0, "int": -1}
# Where one tensor has taken another's place.
_RANKS = {
    "block_table": (2,),
    "cache_leftpad": (1,),
    "qv": (3, 4),
    "rotary_cos": (2,),
    "rotary_seqlens": (1,),
    "seqlens_rotary": (1,),
}


def _fits(name: str, annotation: str, value: Any) -> bool:
    if isinstance(value, torch.dtype):
        return "dtype" in annotation
    if value is None or annotation == "Any":
        return True
    if isinstance(value, Tensor) and (value.ndim or "Tensor" in annotation):
        if name == "alibi_slopes":  # where rng_state was
            return value.is_floating_point()
        return "Tensor" in annotation and (name not in _RANKS or value.ndim in _RANKS[name])
    if isinstance(value, (tuple, list)) or "Sequence" in annotation:
        return "Sequence" in annotation and not isinstance(value, (int, float))
    if isinstance(value, bool):
        return "bool" in annotation
    if isinstance(value, float):
        return "float" in annotation
    if "bool" in annotation:
        return isinstance(value, int) and value in (0, 1)
    if "int" in annotation or "float" in annotation:
        return isinstance(value, int) or hasattr(value, "__int__")
    return "Tensor" not in annotation


def _translate(given: Values, names: Sequence[str]) -> Values:
    if given.get("sink_token_length") and given.get("window_size", (-1, -1))[0] >= 0:
        raise UnsupportedError(
            f"sink_token_length is {given['sink_token_length']}, but must be 0 beside a left "
            "window: give oneflash.attention a mask that keeps the first keys"
        )
    values = {}
    for name, value in given.items():
        if name in names:
            values[name] = value
        elif name == "window_size":
            values["window_size_left"], values["window_size_right"] = value
        elif successor := _RETIRED[name][1]:
            values[successor] = value
    return values


def also_takes(
    *orders: str, results: Callable[[Any, Values], Any] | None = None
) -> Callable[[Function], Function]:
    """Each of `orders`, newest first, lists a release's parameters from the last that is unmoved.

    `results` gives what those releases returned, from the function's result and arguments.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = signature.parameters
        names = list(parameters)
        releases = [names[: names.index(order.split()[0])] + order.split() for order in orders]
        unmoved = len(list(takewhile(lambda each: len(set(each)) == 1, zip(names, *releases))))
        retired = tuple({name for release in releases for name in release} - set(names))
        annotations = {name: _RETIRED[name][0] for name in retired}
        annotations.update({name: str(each.annotation) for name, each in parameters.items()})
        required = [name for name, each in parameters.items() if each.default is each.empty]

        def fit(release: list[str], args: tuple[Any, ...], kwargs: Values) -> bool:
            for name in kwargs:
                if name not in release[len(args) :]:
                    return False
            for name, value in zip(release[unmoved:], args[unmoved:]):
                if not _fits(name, annotations[name], value):
                    return False
            for name in release[len(args) :]:
                if name in required and name not in kwargs:
                    return False
            return len(args) <= len(release)

        def call_earlier(args: tuple[Any, ...], kwargs: Values) -> Any:
            for release in releases:
                if fit(release, args, kwargs):
                    values = _translate({**dict(zip(release, args)), **kwargs}, names)
                    for name in required:
                        if name not in values and annotations[name] in _UNUSED:
                            values[name] = _UNUSED[annotations[name]]
                    found = function(**values)
                    return found if results is None else results(found, values)
            return function(*args, **kwargs)  # for its own error

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_latest = len(required) - len(kwargs) <= len(args) <= unmoved
            for name in retired:
                is_latest = is_latest and name not in kwargs
            if is_latest or fit(names, args, kwargs):
                return function(*args, **kwargs)
            return call_earlier(args, kwargs)

        call.__signature__ = signature  # type: ignore[attr-defined]  # for getfullargspec
        return cast(Function, call)

    return decorate


def gained(
    *additions: str, results: Callable[[Any, Values], Any] | None = None
) -> Callable[[Function], Function]:
    """`also_takes`, where each release only lacked the next one's `additions`. Newest first."""

    def decorate(function: Function) -> Function:
        names, orders = list(inspect.signature(function).parameters), []
        for addition in additions:
            names = [name for name in names if name not in addition.split()]
            orders.append(" ".join(names))
        return also_takes(*orders, results=results)(function)

    return decorate


def with_inputs(results: Sequence[Any], given: Values) -> tuple[Any, ...]:
    """Until late 2024 a private forward gave q, k, v and out again, padded, after its out."""
    out, *rest = results
    return out, given["q"], given["k"], given["v"], out, *rest


def with_gradients(delta: Tensor, given: Values) -> tuple[Any, ...]:
    """As a private backward once gave."""
    return given.get("dq"), given.get("dk"), given.get("dv"), delta


class Applies:
    """Stands for one of upstream's autograd Functions. A subclass sets `function`."""

    function: Callable[..., Any]
    arity: int | None = None  # later releases pass torch.is_grad_enabled() after these arguments

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if hasattr(cls, "forward") or hasattr(cls, "backward"):
            raise UnsupportedError(
                f"{cls.__name__} has a forward or backward of its own, but oneflash's base class "
                "would call neither: derive it from torch.autograd.Function"
            )
        return cls.function(*args[: cls.arity])
