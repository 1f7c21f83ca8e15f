"""Refuses an `out` that shares memory with an input."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from oneflash._arrays import Array, ArrayKind, Arrays
from oneflash._errors import Part, error_of

_MOST_WORK = 10**5  # for NumPy's solver; beyond it two views count as overlapping


class _Footprint(NamedTuple):
    """In bytes from an array's address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    begin: int
    end: int


def _footprint(kind: ArrayKind, name: str, array: Array) -> _Footprint:
    _, _, shape, steps = kind.view(name, array, kind.place(array))
    size = array.dtype.itemsize
    strides = tuple(step * size for step in steps)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    begin, end = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + size
    return _Footprint(tuple(shape), strides, size, begin, end)


@functools.lru_cache(256)
def _share_a_byte(one: _Footprint, other: _Footprint, distance: int) -> bool:
    """Views of one buffer may interleave and yet be apart. NumPy decides, and reads nothing."""
    import numpy

    views = []
    for each, address in ((one, 2**60), (other, 2**60 + distance)):
        interface = dict(version=3, data=(address, True), shape=each.shape, strides=each.strides)
        interface["typestr"] = f"V{each.itemsize}"
        views.append(numpy.asarray(SimpleNamespace(__array_interface__=interface)))
    return numpy.may_share_memory(views[0], views[1], max_work=_MOST_WORK)  # type: ignore[arg-type]


class OverlapCheck:
    """For any arrays of the same metadata as `arrays`, which include `out`."""

    def __init__(self, kind: ArrayKind, arrays: Arrays) -> None:
        self.address, self.place = kind.address, list(arrays).index("out")
        self.out = _footprint(kind, "out", arrays["out"])
        self.inputs = [
            (index, name, _footprint(kind, name, array))
            for index, (name, array) in enumerate(arrays.items())
            if name != "out"
        ]

    def __call__(self, arrays: Sequence[Array]) -> None:
        out, origin = self.out, self.address(arrays[self.place])
        for index, name, each in self.inputs:
            distance = self.address(arrays[index]) - origin
            is_near = out.begin - each.end < distance < out.end - each.begin
            if is_near and _share_a_byte(out, each, distance):
                raise overlap_error(name)


def overlap_error(name: str) -> Exception:
    text = Part("out overlaps "), Part(name, True), Part(" in memory, but must be apart from it")
    return error_of(ValueError, text)
