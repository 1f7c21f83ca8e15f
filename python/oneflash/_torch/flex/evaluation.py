"""Computes an expression for many scores at once, in torch's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Union

import torch
from torch import Tensor

from oneflash._torch.flex.expression import Expression, Node

# Batch entries, heads, queries and keys: a range along that axis, or indices with four axes.
Grid = Sequence[Union[range, Tensor]]


def widened(x: Any) -> Any:
    """Arithmetic is in float32 at least, as in torch's kernels."""
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < 4 else x


def indices_along(axis: int, given: range | Tensor, device: torch.device) -> Tensor:
    if isinstance(given, Tensor):
        return given
    shape = [len(given) if each == axis else 1 for each in range(4)]
    return torch.arange(given.start, given.stop, device=device).view(shape)


def at_distances(queries: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A query and a key for each key - query from 1 - queries to keys - 1, along the last axis."""
    distances = torch.arange(1 - queries, keys, device=device).view(1, 1, 1, -1)
    return (-distances).clamp(min=0), distances.clamp(min=0)


def _gather(source: Tensor, indices: Sequence[Any]) -> Tensor:
    """Hidden scores are computed too, and their indices may lie outside `source`."""
    if source.requires_grad:
        source = widened(source)  # many gradients may add into one element
    tensors: list[Tensor] = []
    for index in indices:
        if isinstance(index, Tensor):
            extent = source.shape[len(tensors)]
            tensors.append(index.long().clamp(-extent, extent - 1))
        else:
            source = source.select(len(tensors), index)
    gathered: Tensor = torch.ops.aten.index(source, tensors) if tensors else source
    return gathered


def is_view(node: Node) -> bool:
    """Whether it loads from a captured tensor by fixed indices and each input at most once."""
    if node.name != "load" or not node.broadcasts:
        return False
    inputs = [index for index in node.args[1:] if type(index) is Node]
    return all(x.name == "input" for x in inputs) and 0 < len(inputs) == len(set(inputs))


class _Evaluator:
    def __init__(self, expression: Expression, inputs: Sequence[Any], device: torch.device) -> None:
        self.expression, self.inputs, self.device = expression, inputs, device
        self.values: dict[Node, Any] = {}

    def value(self, given: Any) -> Any:
        if type(given) is Node:
            if given not in self.values:
                self.values[given] = self._compute(given)
            return self.values[given]
        return given

    def _operand(self, given: Any) -> Any:
        if type(given) in (tuple, list):
            return type(given)(map(self._operand, given))
        return widened(self.value(given))

    def _compute(self, node: Node) -> Any:
        name, args = node.name, node.args
        if name == "input":
            return indices_along(args[0] - 1, self.inputs[args[0]], self.device)
        if name == "captured":
            return self.expression.captured[args[0]]
        if name == "number":
            return self.expression.numbers[args[0]]
        if name == "constant":
            return torch.full((), self.value(args[0]), dtype=args[1], device=self.device)
        if name == "cast":
            return self.value(args[0]).to(args[1])
        if name == "load":
            source = self.value(args[0])
            view = self._view(source, args[1:]) if is_view(node) else None
            return _gather(source, list(map(self.value, args[1:]))) if view is None else view
        kwargs = {key: self._operand(each) for key, each in node.kwargs.items()}
        if node.function == "opaque":
            return kwargs["function"](*self._operand(args))
        if node.function == "part":
            return self.value(args[0])[args[1]]
        return node.function(*self._operand(args), **kwargs)

    def _view(self, source: Tensor, indices: Sequence[Any]) -> Tensor | None:
        axes: list[int] = []
        for index in indices:
            if type(index) is not Node:
                source = source.select(len(axes), index)
                continue
            span, extent = self.inputs[index.args[0]], source.shape[len(axes)]
            if not isinstance(span, range) or 1 != extent < span.stop:
                return None
            if extent not in (1, len(span)):
                source = source.narrow(len(axes), span.start, len(span))
            axes.append(index.args[0] - 1)
        source = source.permute(sorted(range(len(axes)), key=axes.__getitem__))
        return source[tuple(slice(None) if axis in axes else None for axis in range(4))]


def _map_scalars(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """vmap over every axis of tensors that broadcast together."""
    if not tensors[0].ndim:
        return function(*tensors).reshape(())
    axes = tuple(None if x.shape[0] == 1 else 0 for x in tensors)
    inner = [x[0] if axis is None else x for x, axis in zip(tensors, axes)]
    if 0 not in axes:
        return _map_scalars(function, inner)[None]
    mapped: Tensor = torch.vmap(lambda *xs: _map_scalars(function, xs), axes)(*inner)
    return mapped


def evaluate(
    node: Node,
    expression: Expression,
    grid: Grid,
    device: torch.device,
    scores: Tensor | None = None,
) -> Tensor:
    """The values of one of the expression's nodes, with an extent of 1 where they do not vary."""
    inputs: Sequence[Any] = (scores, *grid)
    if node.broadcasts:
        result: Tensor = _Evaluator(expression, inputs, device).value(node)
        return (result if result.ndim else result[None, None, None, None]).to(device)
    tensors = [
        indices_along(place - 1, given if node.uses >> place & 1 else range(1), device)
        for place, given in enumerate(inputs)
    ]
    return _map_scalars(lambda *xs: _Evaluator(expression, xs, device).value(node), tensors)


def sample(node: Node, expression: Expression, device: torch.device) -> Any:
    """Its value for the first score, which tells its shape and type."""
    zero = torch.zeros((), dtype=torch.int64, device=device)
    with torch.no_grad():
        return _Evaluator(expression, (zero.float(), zero, zero, zero, zero), device).value(node)
