"""The scalar options of a call. Their values are checked by the library, their types here."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Optional

from oneflash import _abi

Window = Optional[Sequence[Optional[int]]]

LONGEST = 2**30  # sequence
LARGEST_INT64 = 2**63 - 1
_LARGEST_COUNT = 2**31 - 1  # beyond every limit, so larger values mean the same
_LEAST_DROPOUT = 2.0**-16  # the kernels compare 15 random bits, so less than this drops nothing


class Options(NamedTuple):
    """After the first two, these are oneflash_attention's scalars, in order."""

    heads_first: bool
    flags: int
    num_splits: int
    scale: float
    window_left: int
    window_right: int
    chunk: int
    softcap: float
    dropout: float


def _real(name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, (str, bytes)) or getattr(value, "requires_grad", False):
        raise TypeError(f"{name} is {value!r}, but must be a plain number")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} is {value!r}, but must be a number") from None


def integer(name: str, value: Any, largest: int = _LARGEST_COUNT) -> int:
    if not isinstance(value, int):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}, but must be an integer") from None
    return max(-largest, min(value, largest))


def _window_bounds(window: Any) -> tuple[int, int]:
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (is_pair or getattr(window, "shape", None) == (2,)):
        raise TypeError(f"window is {window!r}, but must be None or a pair (left, right)")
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


def make_options(
    *,
    causal: bool = False,
    window: Window = None,
    scale: float | None = None,
    layout: str = "bshd",
    softcap: float | None = None,
    dropout: float = 0.0,
    chunk: int | None = None,
    top_left: bool = False,
    deterministic: bool = False,
    center_keys: bool = False,
    num_splits: int = 0,
    flags: int = 0,
) -> Options:
    left = right = -1
    if causal:
        flags |= _abi.CAUSAL
    if window is not None:
        flags |= _abi.WINDOW
        left, right = _window_bounds(window)
    if scale is not None:
        flags |= _abi.SCALE
    if top_left:
        flags |= _abi.TOP_LEFT
    if deterministic:
        flags |= _abi.DETERMINISTIC
    if center_keys:
        flags |= _abi.CENTER_KEYS
    dropout = _real("dropout", dropout) if dropout else 0.0
    return Options(
        layout != "bshd" and is_heads_first(layout),
        flags,
        integer("num_splits", num_splits) if num_splits else 0,
        0.0 if scale is None else _real("scale", scale),
        left,
        right,
        integer("chunk", chunk) if chunk else 0,
        _real("softcap", softcap) if softcap else 0.0,
        0.0 if 0.0 < dropout < _LEAST_DROPOUT else dropout,
    )
