"""The scalar options of a call. Their values are checked by the library, their types here."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Optional

from oneflash import _abi
from oneflash._errors import wrong
from oneflash._fields import ATTENTION, Options

__all__ = [
    "LARGEST_INT64",
    "LONGEST",
    "Options",
    "Window",
    "integer",
    "is_heads_first",
    "key_heads_beside",
    "make_options",
    "real",
]

Window = Optional[Sequence[Optional[int]]]

LONGEST = 2**30  # sequence
LARGEST_INT64 = 2**63 - 1
_LARGEST_COUNT = 2**31 - 1  # beyond every limit, so larger values mean the same
_LEAST_DROPOUT = 2.0**-16  # the kernels compare 15 random bits, so less than this drops nothing


def real(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, (str, bytes)) or getattr(value, "requires_grad", False):
        raise wrong(TypeError, name, f"is {value!r}, but must be a plain number")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise wrong(TypeError, name, f"is {value!r}, but must be a number") from None


def integer(name: str, value: Any, largest: int = _LARGEST_COUNT) -> int:
    if not isinstance(value, int):
        try:
            value = operator.index(value)
        except TypeError:
            raise wrong(TypeError, name, f"is {value!r}, but must be an integer") from None
    return max(-largest, min(value, largest))


def _window_bounds(window: Any) -> tuple[int, int]:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (is_pair or getattr(window, "shape", None) == (2,)):
        raise wrong(TypeError, "window", f"is {window!r}, but must be None or a pair (left, right)")
    left, right = window
    return (
        -1 if left is None else integer("window[0]", left),
        -1 if right is None else integer("window[1]", right),
    )


def key_heads_beside(num_heads_q: int | None, heads: int) -> int:
    """Of flash-attn's `qkv` in the form that has all the `heads` of q, k and v on one axis."""
    if not num_heads_q or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise ValueError(
            f"num_heads_q is {num_heads_q}, but must leave an even number of qkv's {heads} heads "
            "for k and v"
        )
    return (heads - num_heads_q) // 2


def is_heads_first(layout: str) -> bool:
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout is {layout!r}, but must be 'bshd' or 'bhsd'")
    return layout == "bhsd"


# Each scalar's place among the options, and what checks its type.
_SCALARS = {
    field.name: (Options._fields.index(field.name), real if field.code == "d" else integer)
    for field in ATTENTION.scalars()
}
_UNUSED = (False, *(0.0 if field.code == "d" else 0 for field in ATTENTION.scalars()))
_FLAGS, _SCALE, _LEFT, _RIGHT, _DROPOUT = (
    _SCALARS[name][0] for name in ("flags", "scale", "window_left", "window_right", "dropout")
)


def make_options(
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    layout: str = "bshd",
    dropout: float = 0.0,
    top_left: bool = False,
    deterministic: bool = False,
    center_keys: bool = False,
    flags: int = 0,
    **scalars: Any,
) -> Options:
    """`scalars` go by their names in oneflash_attention. None and zero mean "not used"."""
    values: list[Any] = list(_UNUSED)
    for name, value in scalars.items():
        if value:
            index, convert = _SCALARS[name]
            values[index] = convert(name, value)
    if layout != "bshd":
        values[0] = is_heads_first(layout)
    if causal:
        flags |= _abi.CAUSAL
    if window is None:
        values[_LEFT] = values[_RIGHT] = -1
    else:
        flags |= _abi.WINDOW
        values[_LEFT], values[_RIGHT] = _window_bounds(window)
    if scale is not None:
        flags |= _abi.SCALE
        values[_SCALE] = real("scale", scale)
    if dropout:
        share = real("dropout", dropout)
        values[_DROPOUT] = 0.0 if 0.0 < share < _LEAST_DROPOUT else share
    if top_left:
        flags |= _abi.TOP_LEFT
    if deterministic:
        flags |= _abi.DETERMINISTIC
    if center_keys:
        flags |= _abi.CENTER_KEYS
    values[_FLAGS] = flags
    return Options(*values)
