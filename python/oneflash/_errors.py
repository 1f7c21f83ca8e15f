"""Puts an error, which comes in the terms of the C interface, into those of the caller."""

from __future__ import annotations

import re
from collections.abc import Mapping

from oneflash._abi import UnsupportedError

ARGUMENT_ERRORS = (TypeError, ValueError, RuntimeError)

_ABOUT_ROWS_AND_HEADS = re.compile(r"(q|k|v|qv|k_new|v_new) has ")
_FOUR_AXES = re.compile(r"\(([^(),]+), ([^(),]+), ([^(),]+), ([^(),]+)\)")
_NAME = re.compile(r"(?<![\w'.])\w+")  # not a quoted value


def reword(error: Exception, names: Mapping[str, str], heads_first: bool = False) -> None:
    """`names` gives the caller's name for each argument that it calls something else."""
    if isinstance(error, UnsupportedError):  # it speaks of features, and not of arguments
        return
    if len(error.args) != 1 or not isinstance(message := error.args[0], str):
        return
    if heads_first and _ABOUT_ROWS_AND_HEADS.match(message):
        message = _FOUR_AXES.sub(r"(\1, \3, \2, \4)", message)
    message = _NAME.sub(lambda word: names.get(word[0], word[0]), message)
    error.args = (re.sub(r"\b(\w+) \(\1\)", r"\1", message),)  # where it gave both names
