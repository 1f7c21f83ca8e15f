"""Calls into the library, for any kind of array: allocates results and packs the arguments.

`arrays` maps the names of a struct's tensors to the arrays given. It is never changed.
"""

from __future__ import annotations

import array
import ctypes
import functools
import math
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oneflash import _abi, _callbacks, _plans
from oneflash._arrays import Array, ArrayKind, Arrays, contiguous_strides
from oneflash._errors import wrong
from oneflash._fields import (
    ATTENTION,
    DROPOUT,
    MAX_RANK,
    MERGE,
    Layout,
    Options,
    describe_result,
)

Strides = tuple[tuple[str, tuple[int, ...]], ...]  # of the results that are not contiguous

_DEVICE = ATTENTION.offsets["device"]  # as in every struct
_WORD = {name: offset // 8 for name, offset in ATTENTION.offsets.items()}
_WORKSPACE, _WORKSPACE_BYTES = _WORD["workspace"], _WORD["workspace_bytes"]
_FOLLOW_LAYOUT = [name for name, field in ATTENTION.fields.items() if field.follows_layout]
_LONG = 2**28  # elements of q times those of k: a CPU call with fewer ends before anyone minds
_pack_device = struct.Struct("=iiQ").pack_into
_TENSOR_HEAD = "=Qii"
_pack_extents = struct.Struct(f"={2 * MAX_RANK}q").pack_into
# An oneflash_tensor for each rank, with the unused extents as padding.
_PACK_TENSOR = [
    struct.Struct(_TENSOR_HEAD + f"{rank}q{8 * (MAX_RANK - rank)}x" * 2).pack_into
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


class Struct:
    """A struct in 64-bit words, so that an address is set with one store."""

    def __init__(self, layout: Layout, scalars: Sequence[Any], heads_first: bool = False) -> None:
        self.layout, self.heads_first = layout, heads_first
        self.words = array.array("Q", _scalar_packer(layout)(*scalars))

    def put_all(self, kind: ArrayKind, arrays: Arrays) -> list[int]:
        place = kind.place(next(iter(arrays.values())))
        return [self.put(name, *kind.view(name, x, place)) for name, x in arrays.items()]

    def put(
        self, name: str, address: int, dtype: int, shape: Sequence[int], strides: Sequence[int]
    ) -> int:
        """Packs a tensor, and returns the index of its address among the words."""
        field, rank = self.layout.fields[name], len(shape)
        if rank > MAX_RANK:
            complaint = f"has shape {tuple(shape)}, but may have {MAX_RANK} axes at most"
            raise wrong(ValueError, name, complaint)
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

    def plan(self, device: Sequence[int], direction: int) -> tuple[str, int]:
        """The back end that would serve the call, and the bytes of workspace that it needs."""
        found = ctypes.create_string_buffer(_abi.PLAN.pack(_abi.PLAN.size, 0, 0))
        if status := _abi.library.oneflash_get_plan(self.on(device), direction, found):
            self.fail(status)
        _, backend, workspace_bytes = _abi.PLAN.unpack_from(found)
        return _abi.BACKENDS[backend], workspace_bytes

    def fail(self, status: int) -> NoReturn:
        _abi.fail(status, _FOLLOW_LAYOUT if self.heads_first else ())


class Call(Struct):
    """A "forward" or "backward" pass, packed once for any arrays of the same metadata.

    It allocates the `wanted` results. Those that the caller has allocated are among `arrays`.
    """

    def __init__(
        self,
        kind: ArrayKind,
        direction: str,
        options: Options,
        arrays: Arrays,
        wanted: Sequence[str] = (),
        strides: Strides = (),
    ) -> None:
        super().__init__(ATTENTION, options[1:], options.heads_first)
        self.slots = self.put_all(kind, arrays)
        self.kind, self.direction = kind, direction
        self.growing: list[tuple[int, int, Callable[[Any], Any]]] = []
        self.function = f"oneflash_{direction}"
        on_cpu = kind.device(arrays["q"])[0] == _abi.CPU
        self.is_long = on_cpu and math.prod((*arrays["q"].shape, *arrays["k"].shape)) >= _LONG
        # What the last run needed. None makes a run listen to the library.
        self.workspace_bytes = 0 if on_cpu and not self.is_long else None
        self.results: list[tuple[int, tuple[Any, ...]]] = []  # a slot, and how to allocate
        for name in wanted:
            shape, dtype = describe_result(name, arrays, options.heads_first)
            dtype = kind.dtype(dtype) if isinstance(dtype, str) else dtype
            dense = contiguous_strides(shape)
            steps = dict(strides).get(name, dense) if strides else dense
            slot = self.put(name, 0, kind.code(name, dtype), shape, steps)
            self.results.append((slot, (shape, steps, dtype)))

    def let_grow(self, place: int, name: str) -> None:
        """Each run then reads the shape and strides of that torch tensor, which has four axes."""
        swaps = self.heads_first and self.layout.fields[name].follows_layout
        offset = self.layout.offsets[name] + struct.calcsize(_TENSOR_HEAD)
        self.growing.append((place, offset, _swap_middle if swaps else tuple))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Takes arrays in the order of those that it was made from, and returns the results."""
        kind, like = self.kind, arrays[0]
        address = kind.address
        words = self.words[:]  # other threads may be running the same call
        device = kind.device(like)
        _pack_device(words, _DEVICE, *device)
        for slot, each in zip(self.slots, arrays):
            words[slot] = address(each)
        for place, offset, order in self.growing:
            _pack_extents(
                words, offset, *order(arrays[place].shape), *order(arrays[place].stride())
            )
        results, empty = [], kind.allocator(like)
        for slot, description in self.results:
            result = empty(*description)
            words[slot] = address(result)
            results.append(result)
        size = self.workspace_bytes
        if size is not None and not _plans.recordings:
            borrowed = None
            try:
                if size:
                    borrowed, words[_WORKSPACE] = kind.borrow(like, size, device[2])
                    words[_WORKSPACE_BYTES] = size
                status = getattr(_abi.library, self.function)(words.tobytes())
            finally:
                if borrowed is not None:
                    kind.give_back(borrowed)
            if not status:
                return results
            if status != _abi.WORKSPACE_TOO_SMALL:  # other addresses may need more
                self.fail(status)
        self._run_with_callbacks(words, like)
        return results

    def _run_with_callbacks(self, words: array.array[int], like: Array) -> None:
        workspaces: list[Any] = []
        plans: list[bytes] = []
        errors: list[BaseException] = []
        device_type, _, stream = self.kind.device(like)

        def allocate(size: int) -> int:
            workspace, address = self.kind.borrow(like, size, stream)
            workspaces.append(workspace)
            words[_WORKSPACE_BYTES] = size
            return address

        on_cpu = device_type == _abi.CPU
        listener = _callbacks.listen(None if on_cpu else allocate, plans, errors)
        next(listener)
        words[_WORD["user"]] = id(listener)
        hears_signals = threading.current_thread() is threading.main_thread()
        for name, is_wanted in (
            ("allocate_workspace", not on_cpu),
            ("report_plan", _plans.recordings),
            ("is_interrupted", on_cpu and hears_signals),
        ):
            words[_WORD[name]] = _callbacks.ADDRESSES[name] if is_wanted else 0
        try:
            status = getattr(_abi.library, self.function)(words.tobytes())
        finally:
            for workspace in workspaces:
                self.kind.give_back(workspace)
        listener.close()
        if errors:
            raise errors.pop()
        if status:
            self.fail(status)
        if not self.is_long:
            self.workspace_bytes = words[_WORKSPACE_BYTES]
        for text in plans:
            _plans.record(_plans.parse(text))


def pack(kind: ArrayKind, options: Options, arrays: Arrays) -> bytes:
    """The oneflash_attention of a call whose results are among `arrays`."""
    return Call(kind, "forward", options, arrays).on(kind.device(arrays["q"]))


def plan(kind: ArrayKind, options: Options, arrays: Arrays, direction: int) -> tuple[str, int]:
    return Call(kind, "forward", options, arrays).plan(kind.device(arrays["q"]), direction)


def merge(kind: ArrayKind, outs: Array, lses: Array, dtype: Any) -> tuple[Array, Array]:
    """`outs` is (parts, rows, heads, dim) and `lses` (parts, rows, heads)."""
    device = kind.device(outs)
    out = kind.empty(outs, tuple(outs.shape[1:]), dtype)
    lse = kind.empty(outs, tuple(lses.shape[1:]), kind.dtype("float32"))
    call = Struct(MERGE, (0,))
    call.put_all(kind, {"outs": outs, "lses": lses, "out": out, "lse": lse})
    if status := _abi.library.oneflash_merge(call.on(device)):
        _abi.fail(status)
    return out, lse


def dropout_mask(kind: ArrayKind, rng_state: Array, shape: Sequence[int], dropout: float) -> Array:
    device = kind.device(rng_state)
    keep = kind.empty(rng_state, tuple(shape), kind.dtype("bool"))
    call = Struct(DROPOUT, (0, dropout))
    call.put_all(kind, {"rng_state": rng_state, "keep": keep})
    if status := _abi.library.oneflash_dropout_mask(call.on(device)):
        _abi.fail(status)
    return keep
