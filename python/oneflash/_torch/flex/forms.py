"""Recognises the score functions that the kernels have."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oneflash._torch.flex.evaluation import is_view
from oneflash._torch.flex.expression import INPUTS, KEY, QUERY, SCORE, Node

_EXACT = (torch.float32, torch.float64)  # casts to these lose nothing that the kernels keep


class Unrecognised(Exception):
    """Its text completes "score_mod ..."."""


class Form(NamedTuple):
    """x + terms, or with a cap, cap * tanh(x) + terms, where x = scale * factor * score."""

    scale: float = 1.0
    factor: Node | None = None  # the same for all keys, so that it can go into the queries
    cap: float | None = None
    terms: tuple[Node, ...] = ()


def _node(value: Any) -> Node:
    return value if type(value) is Node else Node("constant", (value, torch.float32))


def _plus(form: Form, term: Any) -> Form:
    return form._replace(terms=(*form.terms, _node(term)))


def _times(form: Form, by: Any) -> Form:
    form = form._replace(terms=tuple(Node(Tensor.mul, (term, by)) for term in form.terms))
    if type(by) is not Node:
        if not math.isfinite(by):
            raise Unrecognised(f"multiplies the score by {by}")
        if form.cap is None:
            return form._replace(scale=form.scale * by)
        return form._replace(cap=form.cap * by)
    if form.cap is not None:
        raise Unrecognised("multiplies a tanh of the score by a tensor")
    if by.uses & KEY:
        raise Unrecognised("multiplies the score by something that varies with the key")
    by = _as_tensor(by)
    return form._replace(factor=Node(Tensor.mul, (form.factor, by)) if form.factor else by)


def _as_tensor(node: Node) -> Node:
    return Node("constant", (node, torch.float32)) if node.name == "number" else node


def _reciprocal(value: Any) -> Any:
    if type(value) is Node:
        return Node(Tensor.reciprocal, (_as_tensor(value),))
    return 1 / value if value else math.inf


@functools.lru_cache(256)
def form_of(node: Node) -> Form:
    if not node.uses & SCORE:
        return Form(scale=0.0, terms=(node,))
    if node.name == "input":
        return Form()
    name, operands = node.name, node.operands
    spelling = name or getattr(node.function, "__name__", node.function)
    scored = [i for i, each in enumerate(operands) if type(each) is Node and each.uses & SCORE]
    if len(scored) > 1:
        raise Unrecognised(f"has the score on both sides of {spelling}")
    if scored and name and not node.kwargs:
        place = scored[0]
        form, other = form_of(operands[place]), operands[-1 - place]
        if name == "cast" and other in _EXACT:
            return form
        if name == "add":
            return _plus(form, other)
        if name == "sub" and place == 0:
            return _plus(form, Node(Tensor.neg, (_node(other),)))
        if name == "sub":
            return _plus(_times(form, -1), other)
        if name in ("mul", "neg"):
            return _times(form, other if name == "mul" else -1)
        if name == "div" and place == 0:
            return _times(form, _reciprocal(other))
        if name == "tanh":
            if form.terms or form.cap is not None:
                raise Unrecognised("applies tanh to more than a multiple of the score")
            return form._replace(cap=1.0)
        if name == "where" and place and operands[3 - place] == -math.inf:
            branches = (0.0, -math.inf) if place == 1 else (-math.inf, 0.0)
            return _plus(form, Node(torch.where, (operands[0], *branches)))
    raise Unrecognised(f"applies {spelling} to the score")


class Layout(enum.Enum):
    """How the kernels get a sum of terms as their bias."""

    WHOLE = enum.auto()  # a view of a captured tensor, or no larger than the queries or the keys
    TABLE = enum.auto()  # one value for each distance
    PIECES = enum.auto()  # computed for some heads and queries at a time


def sum_of(terms: Sequence[Node]) -> Node | None:
    return functools.reduce(lambda a, b: Node(Tensor.add, (a, b)), terms) if terms else None


def without_casts(node: Node) -> Node:
    while node.name == "cast" and node.args[1] in _EXACT:
        node = node.args[0]
    return node


def layout_of(bias: Node | None) -> Layout:
    if bias is None or not bias.uses_all(QUERY | KEY) or is_view(without_casts(bias)):
        return Layout.WHOLE
    return Layout.TABLE if bias.drift == 0 else Layout.PIECES


def _varying(node: Node) -> list[Node]:
    return [each for each in node.operands if type(each) is Node and each.uses & (QUERY | KEY)]


def is_cheap(term: Node) -> bool:
    """Whether it is simple arithmetic on terms that need no pieces themselves."""
    if layout_of(term) is not Layout.PIECES:
        return True
    is_simple = term.name in ("add", "sub", "neg", "mul", "div", "cast")
    return is_simple and all(map(is_cheap, _varying(term)))


def is_alibi(term: Node, is_causal: bool) -> bool:
    """Whether it is a slope times abs(query - key), at least where that is visible."""
    term = without_casts(term)
    varying = _varying(term)
    if term.kwargs or not varying:
        return False
    if term.name == "sub":
        return is_causal and set(map(without_casts, varying)) == set(INPUTS[3:])
    if len(varying) > 1 or (term.name == "div" and varying[0] is not term.operands[0]):
        return False
    if term.name == "abs":
        return is_alibi(varying[0], True)
    return term.name in ("mul", "div", "neg") and is_alibi(varying[0], is_causal)
