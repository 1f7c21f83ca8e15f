"""Repeats a public function's call without running the function.

A model makes the same call in every layer. The first is watched. If it only passed its own tensors
to the direct route and returned the results, later calls with equal scalars and tensors of the same
metadata go to that prepared pass at once. Any other call runs the function, as do all errors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from oneflash._errors import ARGUMENT_ERRORS
from oneflash._torch import dispatch, handover
from oneflash._torch.arrays import are_plain
from oneflash._torch.direct import is_traced
from oneflash._torch.memo import Memo

_TENSORS = (Tensor, torch.nn.Parameter)
_SCALARS = (type(None), bool, int, float, str)

Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


class _Form:
    """The calls of one function with the same keywords and types of arguments."""

    def __init__(self, types: Sequence[type]) -> None:
        places = [index for index, each in enumerate(types) if each in _TENSORS]
        others = [index for index, each in enumerate(types) if each not in _TENSORS]
        self.pick_tensors: Picker = itemgetter(*places)
        self.pick_scalars = itemgetter(*others) if others else len


@functools.lru_cache(256)
def _form_of(function: object, keywords: tuple[str, ...], *types: type) -> _Form | None:
    is_simple = all(each in (*_TENSORS, *_SCALARS, tuple) for each in types)
    return _Form(types) if is_simple and sum(each in _TENSORS for each in types) >= 3 else None


class _Repeat(NamedTuple):
    forward: dispatch.Forward
    arrange: Picker  # from the function's tensors, those of `forward`
    twins: list[tuple[int, int]]  # arguments that were one tensor, and so were not told apart
    returns_lse: bool


_NEVER = _Repeat(lambda _: (), tuple, [], False)
_repeats: Memo[_Repeat] = Memo()


def _learn(tensors: Sequence[Tensor], seen: list[dispatch.Seen], returned: Any) -> _Repeat:
    if len(seen) != 1:
        return _NEVER
    forward, passed, results = seen[0]
    returns_lse = type(returned) is tuple
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    if set(map(id, passed)) != set(places):  # it made a tensor, or read one's value
        return _NEVER
    if list(map(id, returned if returns_lse else [returned])) != list(map(id, results)):
        return _NEVER
    twins = [(i, places[id(x)]) for i, x in enumerate(tensors) if places[id(x)] != i]
    return _Repeat(forward, itemgetter(*(places[id(x)] for x in passed)), twins, returns_lse)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _SCALARS


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_traced() or forward_ad._current_level >= 0:
        return function(*args, **kwargs)
    values = (*args, *kwargs.values())
    form = _form_of(function, tuple(kwargs), *map(type, values))
    if form is None:
        return function(*args, **kwargs)
    tensors, scalars = form.pick_tensors(values), form.pick_scalars(values)
    key = form, scalars, torch.is_grad_enabled(), handover.read_switch()
    repeat = _repeats.find(key, tensors)
    if repeat is not None and repeat is not _NEVER:
        forward, arrange, twins, returns_lse = repeat
        for one, other in twins:
            if tensors[one] is not tensors[other]:
                break
        else:
            try:
                results = forward(arrange(tensors))
            except ARGUMENT_ERRORS as error:
                parts = getattr(error, "parts", ())
                is_drivers = type(error) is RuntimeError and not any(x.is_argument for x in parts)
                if is_drivers or not parts:
                    raise
                return function(*args, **kwargs)  # which names the argument as its caller does
            return tuple(results) if returns_lse else results[0]
    if repeat is _NEVER or get_ident() in dispatch.watchers or not _is_constant(scalars):
        return function(*args, **kwargs)
    seen = dispatch.watchers[get_ident()] = []
    try:
        returned = function(*args, **kwargs)
    finally:
        del dispatch.watchers[get_ident()]
    if seen and are_plain(tensors):
        _repeats.keep(key, tensors, _learn(tensors, seen, returned))
    return returned
