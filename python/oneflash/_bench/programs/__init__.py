"""The groups `programs` and `jax`: jobs as users run them, with host time."""

from __future__ import annotations

import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from oneflash._bench.programs import calls, extras, layers, under_jax
from oneflash._bench.programs.program import Program
from oneflash._bench.timing import Job, Timer

_LIKENESS = 0.05  # the relative error that several layers in bfloat16 stay within


def _in_torch(device: torch.device) -> Iterator[Program]:
    for module in (calls, layers, extras):
        yield from module.programs(device)
    if importlib.util.find_spec("transformers"):
        from oneflash._bench.programs import models

        yield from models.programs(device)


GROUPS = {"programs": _in_torch, "jax": under_jax.programs}


def select(group: str, device: torch.device, only: Sequence[str] | None) -> list[Program]:
    if group == "jax" and not importlib.util.find_spec("jax"):
        raise ValueError("a group is 'jax', but JAX is not installed")
    found = GROUPS[group](device)
    return [each for each in found if not only or any(text in each.name for text in only)]


def _first_result(job: Job) -> Any:
    with job.context():
        result = job.call()
    first = result[0] if isinstance(result, tuple) else result
    return first if isinstance(first, torch.Tensor) else from_dlpack(first)


def _race(program: Program, timer: Timer) -> dict[str, Any]:
    jobs = program.prepare()
    expected, *others = (_first_result(job).detach().float() for job in jobs.values())
    wrong = [
        name
        for name, found in zip(list(jobs)[1:], others)
        if program.agree and not (found - expected).norm() <= _LIKENESS * expected.norm()
    ]
    del expected, others
    timed = {name: job for name, job in jobs.items() if name not in wrong}
    timer.race(list(timed.values()))
    seconds = {name: job.seconds for name, job in timed.items()}
    return {"program": program.name, "seconds": seconds, "wrong": wrong}


def race(programs: Sequence[Program], timer: Timer) -> Iterator[dict[str, Any]]:
    unpaused = dataclasses.replace(timer, pauses=False)  # a pause would put the host to sleep
    return (_race(each, timer if each.is_gpu_bound else unpaused) for each in programs)


def line(result: dict[str, Any]) -> str:
    """Each contestant's microseconds, and its speed over the first one's."""
    (first, baseline), *others = result["seconds"].items()
    cells = [f"{first} {baseline * 1e6:.1f} us"]
    cells += [f"{name} {time * 1e6:.1f} us ({baseline / time:.2f}x)" for name, time in others]
    cells += [f"{name} is wrong" for name in result["wrong"]]
    return f"{result['program']}: {', '.join(cells)}"
