"""Records what each pass did."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Launch:
    kernel: str


@dataclasses.dataclass(frozen=True)
class Plan:
    """One pass. `backend` is "torch" if the call was handed to torch, and `reason` says why."""

    direction: str
    backend: str
    launches: tuple[Launch, ...] = ()
    workspace_bytes: int = 0
    reason: str = ""

    @property
    def kernels(self) -> list[str]:
        return [launch.kernel for launch in self.launches]

    def __str__(self) -> str:
        if self.reason:
            return f"{self.direction} on {self.backend}: {self.reason}"
        head = f"{self.direction} on {self.backend}, {self.workspace_bytes} bytes of workspace"
        return "\n  ".join([head, *self.kernels])


# Of the whole process, since autograd runs a GPU's backward passes on threads of its own.
recordings: dict[int, list[Plan]] = {}


@contextlib.contextmanager
def record_plans() -> Iterator[list[Plan]]:
    """Gives a list that gains an entry for each pass made inside, by any route and any thread."""
    plans: list[Plan] = []
    recordings[id(plans)] = plans
    try:
        yield plans
    finally:
        del recordings[id(plans)]


def record(plan: Plan) -> None:
    for plans in list(recordings.values()):
        plans.append(plan)


def record_handover(reason: str, direction: str = "forward") -> None:
    """For a route that stands in for other code, as it hands a call to torch's kernels."""
    torch = sys.modules.get("torch")
    if not (torch and torch.compiler.is_compiling()):  # tracing makes no pass
        record(Plan(direction, "torch", reason=reason))
