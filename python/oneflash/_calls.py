"""Calls into the library, for any kind of array: allocates results and packs the arguments.

`arrays` maps the names of oneflash_attention's tensors to the arrays given. It is never changed.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from oneflash import _abi, _plans
from oneflash._abi import ATTENTION, MAX_RANK, TENSOR_BY_RANK
from oneflash._arrays import Array, ArrayKind
from oneflash._options import Options

Arrays = dict[str, Array]

_FOLLOW_LAYOUT = frozenset(("q", "k", "v", "out", "dout", "dq", "dk", "dv", "qv", "k_new", "v_new"))


def _pack(
    kind: ArrayKind,
    layout: _abi.Layout,
    first: Array,
    flags: int,
    scalars: tuple[Any, ...],
    arrays: Arrays,
    heads_first: bool = False,
) -> bytearray:
    call = bytearray(layout.size)
    layout.head.pack_into(call, 0, layout.size, flags, *kind.device(first), *scalars)
    place = kind.place(first)
    offsets = layout.offsets
    for name, array in arrays.items():
        address, dtype, shape, strides = kind.view(name, array, place)
        rank = len(shape)
        if rank > MAX_RANK:
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but may have {MAX_RANK} axes at most"
            )
        if heads_first and rank == 4 and name in _FOLLOW_LAYOUT:
            shape = shape[0], shape[2], shape[1], shape[3]
            strides = strides[0], strides[2], strides[1], strides[3]
        TENSOR_BY_RANK[rank].pack_into(call, offsets[name], address, dtype, rank, *shape, *strides)
    return call


def _pack_attention(kind: ArrayKind, options: Options, arrays: Arrays) -> bytearray:
    return _pack(kind, ATTENTION, arrays["q"], options[1], options[2:], arrays, options[0])


def _plan(call: bytearray, direction: int) -> tuple[str, int]:
    """The back end that would serve a call, and the bytes of workspace that it needs."""
    plan = ctypes.create_string_buffer(_abi.PLAN.pack(_abi.PLAN.size, 0, 0))
    status = _abi.library.oneflash_get_plan(bytes(call), direction, plan)
    if status:
        _abi.fail(status)
    _, backend, workspace_bytes = _abi.PLAN.unpack_from(plan)
    return _abi.BACKENDS[backend], workspace_bytes


def _attach_workspace(kind: ArrayKind, like: Array, call: bytearray, direction: int) -> Array:
    """The caller keeps the result until the call is enqueued; allocators follow stream order."""
    _, size = _plan(call, direction)
    if size == 0:
        return None
    for slack in (0, _abi.WORKSPACE_ALIGNMENT):  # GPU allocators align it already
        workspace = kind.empty(like, (size + slack,), kind.dtype("bool"))
        address = kind.view("workspace", workspace, kind.place(like))[0]
        skipped = -address % _abi.WORKSPACE_ALIGNMENT
        if skipped <= slack:
            break
    _abi.WORKSPACE.pack_into(call, _abi.WORKSPACE_OFFSET, address + skipped, size)
    return workspace


def empty_out(kind: ArrayKind, q: Array, v: Array) -> Array:
    shape = list(q.shape)
    try:
        shape[-1:] = (v.shape[-1],)
    except AttributeError:
        kind.refuse_kind("v", v)
    except IndexError:
        raise ValueError("v has shape (), but must have 3 or 4 axes") from None
    dtype = q.dtype
    is_fp8 = dtype.itemsize == 1 and "float8" in str(dtype)
    return kind.empty(q, shape, kind.dtype("bfloat16") if is_fp8 else dtype)


def empty_lse(kind: ArrayKind, q: Array, heads_first: bool = False) -> Array:
    shape = tuple(q.shape[:-1])
    if len(shape) >= 2 and not heads_first:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return kind.empty(q, shape, kind.dtype("float32"))


def forward(
    kind: ArrayKind, options: Options, arrays: Arrays, want_lse: bool = True
) -> tuple[Array, Array]:
    """Returns out and lse. `arrays` may hold the `out` to write."""
    q = arrays["q"]
    arrays = arrays.copy()
    out = arrays.get("out")
    if out is None:
        out = arrays["out"] = empty_out(kind, q, arrays["v"])
    lse = None
    if want_lse:
        lse = arrays["lse"] = empty_lse(kind, q, options[0])
    submit_forward(kind, q, bytes(_pack_attention(kind, options, arrays)))
    return out, lse


def submit_forward(kind: ArrayKind, like: Array, call: bytes) -> None:
    status = _abi.library.oneflash_forward(call)  # most calls need no workspace
    if status == _abi.WORKSPACE_TOO_SMALL:
        completed = bytearray(call)
        _workspace = _attach_workspace(kind, like, completed, _abi.FORWARD)
        status = _abi.library.oneflash_forward(bytes(completed))
    if status:
        _abi.fail(status)
    if _plans.recordings:
        _record(bytearray(call), _abi.FORWARD)


def _record(call: bytearray, direction: int) -> None:
    backend, size = _plan(call, direction)
    _plans.record(_plans.Plan(("forward", "backward")[direction], backend, (), size))


def backward(kind: ArrayKind, options: Options, arrays: Arrays) -> None:
    """Fills the gradients in `arrays`."""
    call = _pack_attention(kind, options, arrays)
    _workspace = _attach_workspace(kind, arrays["q"], call, _abi.BACKWARD)
    status = _abi.library.oneflash_backward(bytes(call))
    if status:
        _abi.fail(status)
    if _plans.recordings:
        _record(call, _abi.BACKWARD)


def plan(kind: ArrayKind, options: Options, arrays: Arrays, direction: int) -> tuple[str, int]:
    return _plan(_pack_attention(kind, options, arrays), direction)


def merge(kind: ArrayKind, outs: Array, lses: Array, dtype: Any) -> tuple[Array, Array]:
    """`outs` is (parts, rows, heads, dim) and `lses` (parts, rows, heads)."""
    out = kind.empty(outs, outs.shape[1:], dtype)
    lse = kind.empty(outs, lses.shape[1:], kind.dtype("float32"))
    arrays = {"outs": outs, "lses": lses, "out": out, "lse": lse}
    status = _abi.library.oneflash_merge(bytes(_pack(kind, _abi.MERGE, outs, 0, (), arrays)))
    if status:
        _abi.fail(status)
    return out, lse


def dropout_mask(kind: ArrayKind, rng_state: Array, shape: Sequence[int], dropout: float) -> Array:
    keep = kind.empty(rng_state, shape, kind.dtype("bool"))
    arrays = {"rng_state": rng_state, "keep": keep}
    call = _pack(kind, _abi.DROPOUT, rng_state, 0, (dropout,), arrays)
    status = _abi.library.oneflash_dropout_mask(bytes(call))
    if status:
        _abi.fail(status)
    return keep
