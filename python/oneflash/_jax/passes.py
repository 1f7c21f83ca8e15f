"""Describes a pass by the shapes and types of its arrays, and packs it for the XLA handler."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy

from oneflash import _abi, _plans
from oneflash._arrays import Arrays, contiguous_strides, refuse_dtype
from oneflash._calls import Struct
from oneflash._fields import ATTENTION, Options, describe_result

_ALIGNED = _abi.WORKSPACE_ALIGNMENT  # stands for the addresses that XLA will choose
_record = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(
    lambda _, text: _plans.record(_plans.parse(text))
)


class Pass(NamedTuple):
    """Operands and results have `mapped` leading axes from vmap. An operand's may have extent 1."""

    options: Options
    names: tuple[str, ...]  # of the operands
    wanted: tuple[str, ...]  # of the results; "k" and "v" are the caches after an append
    mapped: int = 0

    def mapped_shape(self, operands: Iterable[Any]) -> tuple[int, ...]:
        return numpy.broadcast_shapes(*(x.shape[: self.mapped] for x in operands))

    def results(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        leading = self.mapped_shape(operands)
        one = {
            name: jax.ShapeDtypeStruct(x.shape[self.mapped :], x.dtype)
            for name, x in zip(self.names, operands)
        }
        described = (
            (one[name].shape, one[name].dtype)
            if name in one
            else describe_result(name, one, self.options.heads_first)
            for name in self.wanted
        )
        return [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape, dtype in described]


class Packed(Struct):
    """The oneflash_attention of an unmapped pass, but for its addresses."""

    def __init__(self, call: Pass, operands: Sequence[Any]) -> None:
        super().__init__(ATTENTION, call.options[1:], call.options.heads_first)
        self.direction = _abi.BACKWARD if "dout" in call.names else _abi.FORWARD
        arrays: Arrays = dict(zip(call.names, operands))
        if "rng_state" in arrays:  # four uint32, since JAX has no int64 by default
            arrays["rng_state"] = jax.ShapeDtypeStruct((2,), "int64")
        self.places = [self._describe(name, x) for name, x in arrays.items()]
        self.results = call.results(operands)
        self.places += [self._describe(name, x) for name, x in zip(call.wanted, self.results)]

    def _describe(self, name: str, x: Any) -> int:
        code = _abi.DTYPES.get(x.dtype.name) or refuse_dtype(name, x.dtype)
        return 8 * self.put(name, _ALIGNED, code, x.shape, contiguous_strides(x.shape))

    def check(self) -> None:
        """What is wrong with a call is wrong on every device, so the CPU can tell."""
        ATTENTION.store(self.words, "backend", _abi.BACKENDS.index("cpu"))
        self.plan((_abi.CPU, 0, 0), self.direction)
        ATTENTION.store(self.words, "backend", 0)

    def reserve_workspace(self, device_type: int, indices: Iterable[int]) -> int:
        """Enough for any of these devices."""
        ATTENTION.store(self.words, "report_plan", ctypes.cast(_record, ctypes.c_void_p).value)
        size = max(self.plan((device_type, index, 0), self.direction)[1] for index in indices)
        ATTENTION.store(self.words, "report_plan", 0)
        size += _abi.WORKSPACE_ALIGNMENT if size else 0
        ATTENTION.store(self.words, "workspace_bytes", size)
        return size
