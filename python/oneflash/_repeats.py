"""Marks the public functions whose repeated calls on torch tensors may skip their bodies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# oneflash._torch.repeats.call, once torch is imported.
on_torch: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any] | None = None


def repeatable(function: Function) -> Function:
    """What `function` does must follow from its scalars and its tensors' metadata alone.

    It may not ask whether two arguments are one tensor.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return on_torch(function, args, kwargs) if on_torch else function(*args, **kwargs)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]  # for getfullargspec
    return cast(Function, call)
