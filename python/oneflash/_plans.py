"""Records what each pass did."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import TypeVar

from oneflash._imports import imported_torch

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Launch:
    """`dependency` is what it needs of the work before it: see docs/c-api.md."""

    kernel: str
    blocks: int
    threads: int
    cluster: int
    dependency: str

    def __str__(self) -> str:
        clusters = f" in clusters of {self.cluster}" if self.cluster > 1 else ""
        grid = f"{self.blocks} blocks of {self.threads} threads{clusters}"
        return f"{self.kernel}: {grid}, {self.dependency}"


@dataclasses.dataclass(frozen=True)
class Plan:
    """One pass. `backend` is "torch" if the call was handed to torch, and `reason` says why."""

    direction: str
    backend: str
    launches: tuple[Launch, ...] = ()
    workspace_bytes: int = 0
    features: tuple[str, ...] = ()
    reason: str = ""
    # A GPU's choice among its candidates: see docs/c-api.md.
    packed_heads: int = 1
    splits: int | str = 1
    gqa_splits: int = 1
    candidates: int = 0
    estimated_microseconds: float = 0.0
    cost_terms: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    query_splits: int = 1

    @property
    def kernels(self) -> list[str]:
        return [launch.kernel for launch in self.launches]

    def __str__(self) -> str:
        if self.reason:
            return f"{self.direction} on {self.backend}: {self.reason}"
        features = f" with {', '.join(self.features)}" if self.features else ""
        head = f"{self.direction} on {self.backend}{features}"
        for name in ("packed_heads", "splits", "gqa_splits", "query_splits"):
            if (value := getattr(self, name)) != 1:
                head += f", {name}={value}"
        lines = [f"{head}, {self.workspace_bytes} bytes of workspace", *map(str, self.launches)]
        return "\n  ".join(lines)


def parse(text: bytes) -> Plan:
    """From the library's JSON."""
    found = json.loads(text)
    members = [field.name for field in dataclasses.fields(Launch)]
    launches = tuple(Launch(*(each[name] for name in members)) for each in found["launches"])
    found.update(direction=found["pass"], launches=launches, features=tuple(found["features"]))
    return Plan(**{f.name: found[f.name] for f in dataclasses.fields(Plan) if f.name in found})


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
    torch = imported_torch()
    if not (torch and torch.compiler.is_compiling()):  # tracing makes no pass
        record(Plan(direction, "torch", reason=reason))


def hand_over(reason: str, call: Callable[[], Result], direction: str = "forward") -> Result:
    """Makes torch's `call`, and records that unless a route further down records the pass."""
    if not recordings:
        return call()
    with record_plans() as plans:
        result = call()
    if not plans:
        record_handover(reason, direction)
    return result
