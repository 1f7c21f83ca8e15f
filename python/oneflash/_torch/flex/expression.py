"""What a score_mod or mask_mod computes for one score, as a graph of torch's functions."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Bits of Node.uses. Those of the captured tensors follow.
SCORE, BATCH, HEAD, QUERY, KEY = (1 << index for index in range(5))
ANY_INPUT = SCORE | BATCH | HEAD | QUERY | KEY

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_POINTWISE = """add sub mul div neg abs tanh where masked_fill pow floor_divide remainder fmod mod
    floordiv and or xor invert lshift rshift bitwise_and bitwise_or bitwise_xor bitwise_not
    logical_and logical_or logical_xor logical_not clamp clip clamp_min clamp_max minimum maximum
    exp exp2 log log2 log1p sqrt rsqrt square reciprocal sigmoid relu sign floor ceil round sin cos
    zeros_like ones_like full_like""".split()
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub"}


def _pointwise_functions() -> dict[Any, tuple[str, bool]]:
    """Each one's name, and whether it takes its two operands in reverse."""
    found: dict[Any, tuple[str, bool]] = {}
    for spelling in (*_POINTWISE, *_COMPARISONS, *_SYNONYMS):
        for owner, form in ((torch, "{}"), (Tensor, "{}"), (Tensor, "__{}__"), (Tensor, "__r{}__")):
            if function := getattr(owner, form.format(spelling), None):
                is_reversed = form == "__r{}__" or function is Tensor.where
                found[function] = _SYNONYMS.get(spelling, spelling), is_reversed
    return found


POINTWISE = _pointwise_functions()


class Node:
    """A value. `name` is that of a pointwise function, "" for any other, or one of these:

    input (place), captured (place), number (place), constant (value, dtype), cast (x, dtype),
    load (x, *indices), part (tuple, place), and opaque (*inputs), which calls the user's function.
    """

    __slots__ = (
        "args",
        "broadcasts",
        "drift",
        "function",
        "kwargs",
        "name",
        "operands",
        "rank",
        "uses",
    )

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        rank: int = 0,
    ) -> None:
        """`function` is one of the names above, or a function. `rank` counts where it must."""
        self.function, self.args, self.kwargs = function, tuple(args), kwargs or {}
        name, is_reversed = POINTWISE.get(function, (function if type(function) is str else "", 0))
        self.name: str = name
        self.operands = (args[1], args[0], *args[2:]) if is_reversed else self.args
        sources = list(nodes_in((*args, *self.kwargs.values())))
        self.uses: int = functools.reduce(operator.or_, (each.uses for each in sources), 0)
        if name in ("input", "captured"):
            self.uses = 1 << args[0] if name == "input" else captured_bit(args[0])
        if name == "load":
            rank = args[0].rank - len(args) + 1
        elif name and sources:
            rank = max(each.rank for each in sources)
        self.rank: int = rank
        # Whether evaluating it on index arrays gives its value for each of their elements.
        self.broadcasts: bool = rank == 0
        if self.uses & ANY_INPUT and name != "input":
            if name == "load" and not sources[0].uses & ANY_INPUT:
                sources = sources[1:]
            self.broadcasts &= bool(name) and all(each.broadcasts for each in sources)
        # What it gains when the query and the key both move on by one; None if that varies.
        self.drift: int | None = _drift_of(self)

    def uses_all(self, bits: int) -> bool:
        return self.uses & bits == bits


def captured_bit(place: int) -> int:
    return (ANY_INPUT + 1) << place


def nodes_in(values: Iterable[Any]) -> Iterable[Node]:
    for value in values:
        if type(value) is Node:
            yield value
        elif type(value) in (tuple, list):
            yield from nodes_in(value)


def _drift_of(node: Node) -> int | None:
    if node.name == "input":
        return int(bool(node.uses & (QUERY | KEY)))
    if all(each.drift == 0 for each in nodes_in((*node.args, *node.kwargs.values()))):
        return 0
    drifts: list[Any] = [each.drift if type(each) is Node else 0 for each in node.operands]
    if None in drifts or node.kwargs:
        return None
    if node.name in _COMPARISONS and drifts[0] == drifts[1]:
        return 0
    if node.name in ("add", "sub"):
        return int(drifts[0] + (drifts[1] if node.name == "add" else -drifts[1]))
    if node.name == "neg":
        return int(-drifts[0])
    if node.name == "mul" and (factors := [x for x in node.operands if type(x) is int]):
        return int(factors[0] * sum(drifts))
    if node.name == "cast" and node.args[0].name == "input" and node.args[1].itemsize >= 4:
        return 1
    return None


@functools.lru_cache(4096, typed=True)
def shared_node(function: Any, *args: Any, rank: int = 0) -> Node:
    """Tracing a function again then gives the same nodes, and finds what is known of them."""
    return Node(function, args, rank=rank)


INPUTS = tuple(Node("input", (place,)) for place in range(5))


class Expression(NamedTuple):
    root: Node
    captured: Sequence[Tensor] = ()
    numbers: Sequence[Any] = ()  # a compiler's symbolic integers
    opacity: str = ""  # why the function could not be traced, if so


IDENTITY = Expression(INPUTS[0])


@functools.lru_cache(256)
def steps_of(root: Node, spell: Callable[[Any], Any] = lambda function: function) -> Any:
    """The graph as nested tuples, in an order of evaluation."""
    places: dict[Node, int] = {}
    steps: list[Any] = []

    def encode(value: Any) -> Any:
        kind = type(value)
        if kind is Node:
            if value not in places:
                keywords = tuple((name, encode(each)) for name, each in value.kwargs.items())
                args = tuple(map(encode, value.args))
                places[value] = len(steps)
                steps.append((spell(value.function), args, keywords, value.rank))
            return "node", places[value]
        if kind is slice:
            return "slice", tuple(map(encode, (value.start, value.stop, value.step)))
        if kind in (tuple, list):
            return kind.__name__, tuple(map(encode, value))
        if kind in (torch.dtype, torch.device):
            return kind.__name__, str(value).removeprefix("torch.")
        return kind.__name__, None if value is ... else value

    encode(root)
    return tuple(steps)


def _name_of(function: Any) -> str | None:
    if type(function) is str:
        return function
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{function}"
    name: str | None = torch.overrides.resolve_name(function)
    return name


def _function_named(name: str) -> Any:
    if not name.startswith("torch."):
        return name
    function = functools.reduce(getattr, name.split(".")[1:], torch)
    if not (callable(function) and _name_of(function)):
        raise ValueError(f"an expression calls {name}, but may call only functions of tensors")
    return function


def to_text(expression: Expression) -> str | None:
    """None if a function in it has no name. Saved programs hold this text."""
    steps = steps_of(expression.root, _name_of)
    return json.dumps(steps, separators=(",", ":")) if all(step[0] for step in steps) else None


@functools.lru_cache(256)
def from_text(text: str, numbers: tuple[int, ...]) -> Node:
    values: list[Any] = []

    def decode(encoded: Sequence[Any]) -> Any:
        kind, content = encoded
        if kind in ("tuple", "list", "slice"):
            parts = [decode(each) for each in content]
            return slice(*parts) if kind == "slice" else parts if kind == "list" else tuple(parts)
        if kind in ("dtype", "device"):
            return getattr(torch, content) if kind == "dtype" else torch.device(content)
        return values[content] if kind == "node" else ... if kind == "ellipsis" else content

    for name, encoded, keywords, rank in json.loads(text):
        args, kwargs = list(map(decode, encoded)), {key: decode(each) for key, each in keywords}
        is_number = name == "number"
        values.append(
            numbers[args[0]] if is_number else Node(_function_named(name), args, kwargs, rank)
        )
    root: Node = values[-1]
    return root
