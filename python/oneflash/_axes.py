"""The axes along which a call falls into independent parts: its batch and its heads.

Sharding splits a call along them, and vmap joins calls along them. A field's `axes` has a letter
for each axis of its tensor:

    b  batch     h  heads     g  key heads     a capital: the extent may also be 1, for all
    s  says where sequences lie, so that the batch cannot be split or joined
    .  any other

A tensor with no letters ties all parts together, as the state of dropout does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from oneflash._arrays import Array, Arrays
from oneflash._fields import ATTENTION

BATCH, HEADS = "b", "hg"
MOST_HEADS = 65535


def field_of(key: str) -> str:
    """The name of a tensor, or of the one whose tangent it is, as in "q'1"."""
    return key.partition("'")[0]


def axes_of(name: str, rank: int, heads_first: bool) -> str:
    """A tensor of lower rank, such as a packed one, lacks the first."""
    field = ATTENTION.fields[field_of(name)]
    if heads_first and field.follows_layout and rank == 4:
        return "".join(field.axes[axis] for axis in (0, 2, 1, 3))
    return field.axes[max(len(field.axes) - rank, 0) :].rjust(rank, ".")


def axis_of(name: str, rank: int, heads_first: bool, letters: str) -> int | None:
    axes = axes_of(name, rank, heads_first).lower()
    return next((axis for axis, letter in enumerate(axes) if letter in letters), None)


def separable(names: Collection[str]) -> tuple[str, ...]:
    """Those of BATCH and HEADS along which a call with these tensors may be split or joined."""
    described = [ATTENTION.fields[field_of(name)].axes for name in names]
    if not all(described):
        return ()
    return (HEADS,) if any("s" in axes for axes in described) else (BATCH, HEADS)


def source_of(result: str) -> str:
    """The input whose batch and heads a result has."""
    if result in ("out", "lse", "delta"):
        return "q"
    return result.removeprefix("d")


class Fold:
    """Joins the calls of a vmap into one. `module` is torch or jax.numpy.

    Each of `arrays` has a leading axis, of extent `count` if it is mapped, and else 1.
    """

    def __init__(
        self, module: Any, count: int, heads_first: bool, arrays: Arrays, wanted: Sequence[str]
    ) -> None:
        self.module, self.count, self.heads_first = module, count, heads_first
        self._move = getattr(module, "movedim", module.moveaxis)  # vmap lacks torch's alias
        self.given, self.wanted = arrays, wanted
        self.arrays = {name: self._with_all_axes(name, x) for name, x in arrays.items()}
        self.per_call = {field_of(name) for name, x in arrays.items() if len(x) != 1}
        self.per_call.update(map(source_of, wanted))
        self.letters = next(filter(self._can_join, separable(arrays)), "")

    def __bool__(self) -> bool:
        return bool(self.letters)

    @staticmethod
    def _with_all_axes(name: str, x: Array) -> Array:
        field = ATTENTION.fields[field_of(name)]
        missing = len(field.axes) + 1 - x.ndim if field.axes[:1].isupper() else 0
        return x.reshape(len(x), *[1] * missing, *x.shape[1:]) if missing > 0 else x

    def _axis(self, name: str, x: Array, letters: str) -> int | None:
        return axis_of(name, x.ndim - 1, self.heads_first, letters)

    def _extent(self, letter: str) -> int:
        name = "k" if letter == "g" else "q"
        axis = self._axis(name, self.arrays[name], letter)
        return 0 if axis is None else int(self.arrays[name].shape[1 + axis])

    def _can_join(self, letters: str) -> bool:
        if any(self._axis(name, self.arrays[name], letters) is None for name in self.per_call):
            return False
        if letters == BATCH:
            return True
        is_shared_cache = "block_table" in self.arrays or "cache_batch_idx" in self.arrays
        return not is_shared_cache and self.count * self._extent("h") <= MOST_HEADS

    def _join(self, name: str, x: Array) -> Array:
        axis = self._axis(name, x, self.letters)
        if axis is None:
            return x[0]
        shape, letter = list(x.shape[1:]), axes_of(name, x.ndim - 1, self.heads_first)[axis]
        if letter.isupper() and shape[axis] == 1:
            if field_of(name) not in self.per_call:
                return x[0]
            shape[axis] = self._extent(letter.lower())
        x = self._move(self.module.broadcast_to(x, (self.count, *shape)), 0, axis)
        shape[axis] *= self.count
        return x.reshape(shape)

    def _part(self, name: str, x: Array) -> Array:
        axis = axis_of(name, x.ndim, self.heads_first, self.letters)
        assert axis is not None
        shape = (*x.shape[:axis], self.count, x.shape[axis] // self.count, *x.shape[axis + 1 :])
        x = self._move(x.reshape(shape), axis, 0)
        if not ATTENTION.fields[name].broadcasts:
            return x
        if self.arrays[source_of(name)].shape[1 + axis] == 1:
            x = x.sum(1 + axis)
        return x.reshape(self.count, *self.given[source_of(name)].shape[1:])

    def run(self, call: Callable[[Arrays], Sequence[Array]]) -> list[Array]:
        """`call` gives the wanted results. Here they gain a leading axis."""
        results = call({name: self._join(name, x) for name, x in self.arrays.items()})
        return [self._part(name, x) for name, x in zip(self.wanted, results)]
