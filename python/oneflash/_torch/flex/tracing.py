"""Calls a score_mod or mask_mod with stand-ins that record what it does.

That is quick enough to do in every call, so whatever the function reads is read afresh.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from oneflash._arrays import type_name
from oneflash._torch.flex.evaluation import sample
from oneflash._torch.flex.expression import (
    ANY_INPUT,
    INPUTS,
    POINTWISE,
    Expression,
    Node,
    shared_node,
)

_NO_DATA = torch.empty((), device="meta")
_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device)
_QUESTIONS = {"dtype", "shape", "size", "ndim", "dim", "numel", "__len__", "is_floating_point"}
_CASTS = {
    Tensor.bool: torch.bool,
    Tensor.int: torch.int32,
    Tensor.long: torch.int64,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.float: torch.float32,
    Tensor.double: torch.float64,
}
_FILLS = {Tensor.new_zeros: 0, Tensor.new_ones: 1}
_IN_PLACE = {
    getattr(Tensor, f"__i{name}__"): getattr(Tensor, f"__{name}__")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}


class Untraceable(Exception):
    pass


class _Symbol(Tensor):
    node: Node
    tracer: _Tracer

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        return _find_symbol((*args, *kwargs.values())).tracer.record(function, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a traced tensor>"


def _find_symbol(values: Sequence[Any]) -> Any:
    for value in values:
        found = _find_symbol(value) if isinstance(value, (tuple, list)) else value
        if type(found) is _Symbol:
            return found
    return None


class _AheadOfModes(torch.overrides.TorchFunctionMode):
    """Other modes would get the stand-ins first, and torch.export's reads indices as numbers."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _Symbol in types:
            return _Symbol.__torch_function__(function, types, args, kwargs)
        return function(*args, **kwargs or {})


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class _Tracer:
    def __init__(self, query: Tensor) -> None:
        self.device = query.device
        self.score_dtype = torch.float64 if query.dtype == torch.float64 else torch.float32
        self.captured: list[Tensor] = []
        self.numbers: list[Any] = []
        self.known: dict[int, Node] = {}
        self.has_gradients = torch.is_grad_enabled()

    def expression(self, root: Node) -> Expression:
        return Expression(root, self.captured, self.numbers)

    def symbol(self, node: Node) -> Any:
        symbol = Tensor._make_subclass(_Symbol, _NO_DATA)
        symbol.node, symbol.tracer = node, self
        return symbol

    def operand(self, value: Any) -> Any:
        if type(value) is _Symbol:
            return value.node
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            if id(value) not in self.known:
                self.known[id(value)] = shared_node("captured", len(self.captured), rank=value.ndim)
                self.captured.append(value)
            return self.known[id(value)]
        if isinstance(value, (tuple, list)):
            return (list if isinstance(value, list) else tuple)(map(self.operand, value))
        if isinstance(value, torch.SymInt):
            self.numbers.append(value)
            return Node("number", (len(self.numbers) - 1,))
        if isinstance(value, (numbers.Real, torch.SymFloat)):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, slice):
            parts = self.operand((value.start, value.stop, value.step))
            if not any(type(part) is Node for part in parts):
                return slice(*parts)
        raise Untraceable(f"it passes {type_name(value)} to torch")

    def _sample(self, node: Node) -> Any:
        return sample(node, self.expression(node), self.device)

    def _dtype(self, node: Node) -> torch.dtype:
        if node.name == "input":
            return self.score_dtype if node is INPUTS[0] else torch.int64
        dtype: torch.dtype = self._sample(node).dtype
        return dtype

    def record(self, function: Any, given: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if self.has_gradients and not torch.is_grad_enabled():
            raise Untraceable("it has a derivative of its own")
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise Untraceable(f"it calls {function.name()}, which takes functions")
        args = self.operand(given)
        kwargs = {key: self.operand(value) for key, value in keywords.items()}
        if function in POINTWISE and "out" not in kwargs:
            node = Node(function, args, kwargs) if kwargs else shared_node(function, *args)
            return self.symbol(node)
        name = _name_of(function)
        if function in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            if type(given[0]) is not _Symbol or given[0].node.rank:
                raise Untraceable(f"it calls {name} on a tensor of its own")
            pure = _IN_PLACE.get(function) or getattr(Tensor, name[:-1])
            given[0].node = self.record(pure, given, keywords).node
            return given[0]
        if name == "device":
            return self.device
        if name == "dtype":
            return self._dtype(args[0])
        if name == "item" and args[0].name == "captured":  # how a compiler passes a float
            return self._sample(args[0]).item()
        if special := self._special(function, args, kwargs):
            return self.symbol(special)
        result = self._sample(node := Node(function, args, kwargs))
        if name in _QUESTIONS:
            return result
        if isinstance(result, Tensor):
            return self.symbol(Node(function, args, kwargs, result.ndim))
        if not (isinstance(result, tuple) and all(isinstance(x, Tensor) for x in result)):
            raise Untraceable(f"it reads a value with {name}")
        node.broadcasts = False
        parts = [self.symbol(Node("part", (node, i), rank=x.ndim)) for i, x in enumerate(result)]
        return type(result)(parts)

    def _special(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Node | None:
        """A load, a cast or a constant."""
        if function in (Tensor.__getitem__, torch.ops.aten.index, torch.ops.aten.index.Tensor):
            source, indices = args
            if type(indices) is not tuple and (
                type(indices) is not list or function is Tensor.__getitem__
            ):
                indices = (indices,)
            if not all(type(x) is int or (type(x) is Node and not x.rank) for x in indices):
                return None
            if len(indices) > source.rank:
                raise IndexError(f"{len(indices)} indices into a tensor with {source.rank} axes")
            return shared_node(
                "load", *(source.args if source.name == "load" else [source]), *indices
            )
        if function in _FILLS and (args[1:] == ((),) or kwargs.get("size") == ()):
            dtype = kwargs.get("dtype") or self._dtype(args[0])
            return shared_node("constant", _FILLS[function], dtype)
        dtype = _CASTS.get(function)
        if function in (Tensor.to, Tensor.type_as):
            wanted = [x for x in (*args[1:], *kwargs.values()) if type(x) in (Node, torch.dtype)]
            if not wanted:
                return args[0] if args[0].uses & ANY_INPUT else None
            dtype = self._dtype(wanted[0]) if type(wanted[0]) is Node else wanted[0]
        if dtype in (torch.float16, torch.bfloat16):
            dtype = torch.float32
        return None if dtype is None else shared_node("cast", args[0], dtype)


def _opaque(function: Callable[..., Any], inputs: Sequence[Node], why: str) -> Expression:
    def call(*scalars: Tensor) -> Tensor:
        from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

        with TransformGetItemToIndex():  # or an index would be read as a Python number
            result: Tensor = function(*scalars)
        return result

    root = Node("opaque", inputs, {"function": call})
    root.broadcasts, root.drift = False, None
    return Expression(root, opacity=why)


def trace(
    name: str, function: Callable[..., Any], extra: Sequence[Any], query: Tensor
) -> Expression:
    """`name` is "score_mod" or "mask_mod". `extra` are its last arguments, from torch.compile."""
    inputs = INPUTS if name == "score_mod" else INPUTS[1:]
    extra = [float(x) if isinstance(x, torch.SymFloat) else x for x in extra]
    tracer = _Tracer(query)
    lifted = [tracer.symbol(tracer.operand(x)) if isinstance(x, Tensor) else x for x in extra]
    try:
        with _AheadOfModes() if torch._C._is_torch_function_mode_enabled() else nullcontext():
            result = function(*map(tracer.symbol, inputs), *lifted)
    except Exception as error:  # a fault of the function's own comes again when it is evaluated
        why = str(error) if isinstance(error, Untraceable) else f"it raised {error!r}"
        why = f"{name} cannot be traced, since {why}"
        return _opaque(lambda *scalars: function(*scalars, *extra), inputs, why)
    if isinstance(result, (bool, int, float)):
        dtype = torch.bool if isinstance(result, bool) else torch.float32
        return Expression(Node("constant", (result, dtype)))
    if not isinstance(result, Tensor):
        raise TypeError(f"{name} returned {type_name(result)}, but must return a tensor")
    root = tracer.operand(result)
    if root.rank and (shape := tuple(tracer._sample(root).shape)) != (1,) * root.rank:
        raise ValueError(f"{name} returned shape {shape}, but must return one value for a score")
    return tracer.expression(root)
