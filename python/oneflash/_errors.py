"""Errors that name arguments. Each keeps its message in parts, to be put into a caller's terms."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

ARGUMENT_ERRORS = (TypeError, ValueError, RuntimeError)


class Part(NamedTuple):
    text: str
    is_argument: bool = False  # then `text` is its name in the C interface


def error_of(kind: type[Exception], parts: Iterable[Part]) -> Exception:
    parts = list(parts)
    error = kind("".join(part.text for part in parts))
    error.parts = parts  # type: ignore[attr-defined]
    return error


def wrong(kind: type[Exception], name: str, complaint: str) -> Exception:
    """An error about one argument, or about an element such as window[0]."""
    argument, bracket, index = name.partition("[")
    return error_of(kind, [Part(argument, True), Part(f"{bracket}{index} {complaint}")])


def reword(error: Exception, names: Mapping[str, str]) -> None:
    """`names` gives the caller's name for each argument that it calls something else."""
    if parts := getattr(error, "parts", None):
        parts[:] = [
            Part(names.get(part.text, part.text), True) if part.is_argument else part
            for part in parts
        ]
        error.args = ("".join(part.text for part in parts),)
