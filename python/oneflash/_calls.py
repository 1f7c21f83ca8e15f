"""Calls into the library, for any kind of array: allocates results and packs the arguments.

`arrays` maps the names of a struct's tensors to the arrays given. It is never changed.
"""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from oneflash import _abi, _plans
from oneflash._arrays import Array, ArrayKind, Arrays, Survey, contiguous_strides
from oneflash._fields import (
    ATTENTION,
    DROPOUT,
    MAX_RANK,
    MERGE,
    Layout,
    Options,
    describe_result,
)

__all__ = ["Arrays", "Strides", "dropout_mask", "merge", "pack", "plan", "run"]

Strides = tuple[tuple[str, tuple[int, ...]], ...]  # of the results that are not contiguous

_MOST_PREPARED = 1024  # of 4 KB each
_DEVICE = ATTENTION.offsets["device"]  # as in every struct
_WORKSPACE = ATTENTION.offsets["workspace"] // 8
_pack_device = struct.Struct("=iiQ").pack_into
# An oneflash_tensor for each rank, with the unused extents as padding.
_PACK_TENSOR = [
    struct.Struct("=Qii" + f"{rank}q{8 * (MAX_RANK - rank)}x" * 2).pack_into
    for rank in range(MAX_RANK + 1)
]
_swap_middle = operator.itemgetter(0, 2, 1, 3)


@functools.cache
def _scalar_packer(layout: Layout) -> Callable[..., bytes]:
    """Makes a whole struct, of zeros but for its size and its scalars."""
    codes = "=I"
    for field in layout.scalars():
        codes += f"{layout.offsets[field.name] - struct.calcsize(codes)}x{field.code}"
    whole = struct.Struct(f"{codes}{layout.size - struct.calcsize(codes)}x")
    return functools.partial(whole.pack, layout.size)


class _Struct:
    """A struct in 64-bit words, so that an address is set with one store."""

    def __init__(
        self,
        kind: ArrayKind,
        layout: Layout,
        scalars: Sequence[Any],
        arrays: Arrays,
        heads_first: bool = False,
    ) -> None:
        self.layout, self.heads_first = layout, heads_first
        self.words = array.array("Q", _scalar_packer(layout)(*scalars))
        place = kind.place(next(iter(arrays.values())))
        self.slots = [self.put(name, *kind.view(name, x, place)) for name, x in arrays.items()]

    def put(
        self, name: str, address: int, dtype: int, shape: Sequence[int], strides: Sequence[int]
    ) -> int:
        """Packs a tensor, and returns the index of its address among the words."""
        field, rank = self.layout.fields[name], len(shape)
        if rank > MAX_RANK:
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but may have {MAX_RANK} axes at most"
            )
        if field.broadcasts and rank < MAX_RANK:
            ones = (1,) * (MAX_RANK - rank)
            rank, shape, strides = MAX_RANK, (*ones, *shape), (*ones, *strides)
        elif self.heads_first and field.follows_layout and rank == 4:
            shape, strides = _swap_middle(shape), _swap_middle(strides)
        offset = self.layout.offsets[name]
        _PACK_TENSOR[rank](self.words, offset, address, dtype, rank, *shape, *strides)
        return offset // 8

    def on(self, device: Sequence[int]) -> bytes:
        _pack_device(self.words, _DEVICE, *device)
        return self.words.tobytes()


class _Prepared(_Struct):
    """An attention call, packed once for all arrays of the same shapes, strides and types."""

    def __init__(
        self,
        kind: ArrayKind,
        options: Options,
        arrays: Arrays,
        wanted: Sequence[str],
        strides: Strides,
    ) -> None:
        super().__init__(kind, ATTENTION, options[1:], arrays, options.heads_first)
        self.workspace_bytes = 0  # what it last needed
        self.results: list[tuple[int, tuple[Any, ...]]] = []  # a slot, and how to allocate
        given = dict(strides)
        for name in wanted:
            shape, dtype = describe_result(name, arrays, options.heads_first)
            dtype = kind.dtype(dtype) if isinstance(dtype, str) else dtype
            dense = contiguous_strides(shape)
            steps = given.get(name, dense)
            slot = self.put(name, 0, kind.code(name, dtype), shape, steps)
            self.results.append((slot, (shape, dtype) if steps == dense else (shape, dtype, steps)))


_prepared: dict[object, _Prepared] = {}


def _plan(call: bytes, direction: str) -> tuple[str, int]:
    plan = ctypes.create_string_buffer(_abi.PLAN.pack(_abi.PLAN.size, 0, 0))
    status = _abi.library.oneflash_get_plan(call, _abi.PASSES.index(direction), plan)
    if status:
        _abi.fail(status)
    _, backend, workspace_bytes = _abi.PLAN.unpack_from(plan)
    return _abi.BACKENDS[backend], workspace_bytes


def _allocate_workspace(kind: ArrayKind, like: Array, size: int) -> tuple[Array, int]:
    """Returns an array and an aligned address in it.

    The caller keeps the array only until the call is enqueued: allocators follow stream order.
    """
    workspace = kind.empty(like, (size,), kind.dtype("bool"))
    address = kind.address(workspace)
    if address % _abi.WORKSPACE_ALIGNMENT:  # GPU allocators align it already
        workspace = kind.empty(like, (size + _abi.WORKSPACE_ALIGNMENT,), kind.dtype("bool"))
        address = kind.address(workspace)
    return workspace, address + -address % _abi.WORKSPACE_ALIGNMENT


def run(
    kind: ArrayKind,
    direction: str,
    options: Options,
    arrays: Arrays,
    wanted: tuple[str, ...],
    strides: Strides = (),
    survey: Survey | None = None,
) -> list[Array]:
    """Makes the "forward" or the "backward" pass, and returns the `wanted` results.

    Results that the caller has allocated are among `arrays` instead.
    """
    signature, addresses = survey or kind.survey(arrays)
    key = signature, options, wanted, strides
    call = _prepared.get(key)
    if call is None:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        call = _prepared[key] = _Prepared(kind, options, arrays, wanted, strides)
    like = arrays["q"]
    words = call.words[:]  # other threads may be using the same call
    _pack_device(words, _DEVICE, *kind.device(like))
    for slot, address in zip(call.slots, addresses):
        words[slot] = address
    results = []
    for slot, description in call.results:
        result = kind.empty(like, *description)
        words[slot] = kind.address(result)
        results.append(result)
    library = _abi.library
    function = library.oneflash_forward if direction == "forward" else library.oneflash_backward
    size = call.workspace_bytes
    while True:
        if size:
            _workspace, words[_WORKSPACE] = _allocate_workspace(kind, like, size)
            words[_WORKSPACE + 1] = size
        status = function(words.tobytes())
        if status != _abi.WORKSPACE_TOO_SMALL:
            break
        size = call.workspace_bytes = _plan(words.tobytes(), direction)[1]
    if status:
        _abi.fail(status)
    if _plans.recordings:
        backend, size = _plan(words.tobytes(), direction)
        _plans.record(_plans.Plan(direction, backend, (), size))
    return results


def pack(kind: ArrayKind, options: Options, arrays: Arrays) -> bytes:
    """The oneflash_attention of a call whose results are among `arrays`."""
    return _Prepared(kind, options, arrays, (), ()).on(kind.device(arrays["q"]))


def plan(kind: ArrayKind, options: Options, arrays: Arrays, direction: int) -> tuple[str, int]:
    """The back end that would serve a call, and the bytes of workspace that it needs."""
    return _plan(pack(kind, options, arrays), _abi.PASSES[direction])


def merge(kind: ArrayKind, outs: Array, lses: Array, dtype: Any) -> tuple[Array, Array]:
    """`outs` is (parts, rows, heads, dim) and `lses` (parts, rows, heads)."""
    device = kind.device(outs)
    out = kind.empty(outs, tuple(outs.shape[1:]), dtype)
    lse = kind.empty(outs, tuple(lses.shape[1:]), kind.dtype("float32"))
    call = _Struct(kind, MERGE, (0,), {"outs": outs, "lses": lses, "out": out, "lse": lse})
    if status := _abi.library.oneflash_merge(call.on(device)):
        _abi.fail(status)
    return out, lse


def dropout_mask(kind: ArrayKind, rng_state: Array, shape: Sequence[int], dropout: float) -> Array:
    device = kind.device(rng_state)
    keep = kind.empty(rng_state, tuple(shape), kind.dtype("bool"))
    call = _Struct(kind, DROPOUT, (0, dropout), {"rng_state": rng_state, "keep": keep})
    if status := _abi.library.oneflash_dropout_mask(call.on(device)):
        _abi.fail(status)
    return keep
