"""What a program is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import oneflash
from oneflash._bench.timing import Job


class Program(NamedTuple):
    name: str
    prepare: Callable[[], dict[str, Job]]  # by contestant. The first is the one to beat
    agree: bool = True  # whether the others must give its first result
    is_gpu_bound: bool = False


@contextlib.contextmanager
def activated() -> Iterator[None]:
    oneflash.activate("sdpa")
    try:
        yield
    finally:
        oneflash.deactivate("sdpa")
