"""Answers the callbacks of oneflash_attention.

ctypes prints and drops an exception that leaves a callback, and Ctrl-C can raise one before a
function's first line. So each callback resumes a generator, which is inside its `try` already.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Generator
from types import GeneratorType
from typing import Any

_USER = ctypes.py_object  # the generator
_FUNCTIONS = {
    "allocate_workspace": ctypes.CFUNCTYPE(ctypes.c_void_p, _USER, ctypes.c_uint64)(
        GeneratorType.send
    ),
    "report_plan": ctypes.CFUNCTYPE(None, _USER, ctypes.c_char_p)(GeneratorType.send),
    "is_interrupted": ctypes.CFUNCTYPE(ctypes.c_int32, _USER)(next),
}
ADDRESSES = {name: ctypes.cast(x, ctypes.c_void_p).value or 0 for name, x in _FUNCTIONS.items()}


def listen(
    allocate: Callable[[int], int] | None, plans: list[bytes], errors: list[BaseException]
) -> Generator[int, Any, None]:
    """Once started, its id is the call's `user`. A CPU call has no `allocate`."""
    request, answer = None, 0
    while True:
        try:
            while True:  # Python runs signal handlers as it goes round
                request = yield answer
                if isinstance(request, bytes):
                    plans.append(request)
                elif allocate and not errors:
                    answer = allocate(request)
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
            answer = 0 if allocate else 1  # no memory; or yes, interrupted
