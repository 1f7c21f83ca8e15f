"""Runs other programs, and says what each step of a release cost."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class ReleaseError(Exception):
    """A fault that is shown to the user without a traceback."""


def run(*command: object, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Returns what the command printed. `env` is added to this process's environment."""
    words = [str(word) for word in command]
    try:
        # Python under Wine does not start unless all three streams are pipes.
        done = subprocess.run(
            words,
            input="",
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(env or {})},
            cwd=cwd,
        )
    except FileNotFoundError:
        raise ReleaseError(f"{words[0]} is not installed: see docs/releasing.md") from None
    if done.returncode:
        raise ReleaseError(
            f"{shlex.join(words)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done.stdout


def jobs() -> str:
    """How many compilers may run at once."""
    return os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count())


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    print(f"{name} ...", flush=True)
    wall, cpu = time.monotonic(), sum(os.times()[:4])
    yield
    cpu = sum(os.times()[:4]) - cpu
    print(f"  {time.monotonic() - wall:.0f} s, {cpu:.0f} CPU s", flush=True)
