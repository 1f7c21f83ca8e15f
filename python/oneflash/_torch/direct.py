"""The direct route: plain tensors go to the library without torch's dispatcher.

All that follows from a call's options and metadata is worked out once, and found again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_deterministic_algorithms,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import profiler
from torch.compiler import is_compiling

from oneflash import _abi, _calls
from oneflash._arrays import Arrays
from oneflash._calls import Strides
from oneflash._fields import Options, written_by
from oneflash._torch.arrays import TORCH, are_plain, mark_written
from oneflash._torch.memo import Memo


def is_traced() -> bool:
    """Whether a compiler, a tracer, a transform or a mode is at work, and must see operators."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or (
            _is_torch_function_mode_enabled()  # cheaper, and implied by the next
            and torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    )


class Pass(_calls.Call):
    """A call on real tensors that keeps torch informed of what it does."""

    def __init__(
        self,
        direction: str,
        options: Options,
        arrays: Arrays,
        wanted: Sequence[str],
        strides: Strides = (),
    ) -> None:
        if direction == "backward" and _get_deterministic_algorithms():
            options = options._replace(flags=options.flags | _abi.DETERMINISTIC)
        super().__init__(TORCH, direction, options, arrays, wanted, strides)
        only_reads = options.flags & (_abi.MAX_SCORES | _abi.TANGENTS)
        written = [] if only_reads else written_by(direction, arrays)
        self.written = [index for index, name in enumerate(arrays) if name in written]

    def launch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.written:
            mark_written([tensors[index] for index in self.written])
        if not profiler._is_profiler_enabled:
            return self.run(tensors)
        with torch._C._profiler._RecordFunctionFast(f"oneflash::{self.direction}"):
            return self.run(tensors)


_passes: Memo[Pass] = Memo()


def find_pass(*call: Any) -> Pass | None:
    """`find_untraced_pass`, or None if the call must be an operator."""
    return None if is_traced() else find_untraced_pass(*call)


def find_untraced_pass(
    direction: str,
    options: Options,
    names: tuple[str, ...],
    tensors: Sequence[Tensor],
    wanted: tuple[str, ...],
    strides: Strides = (),
) -> Pass | None:
    """None unless the tensors are plain."""
    key = options, names, wanted, strides, _get_deterministic_algorithms()
    found = _passes.find(key, tensors)
    if found is None and are_plain(tensors):
        made = Pass(direction, options, dict(zip(names, tensors)), wanted, strides)
        return _passes.keep(key, tensors, made)
    return found
