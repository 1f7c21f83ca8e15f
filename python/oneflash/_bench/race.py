"""Races one row: checks each contestant's results, then times those that are right."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash import UnsupportedError
from oneflash._bench.contestants import Contestant, NotApplicable
from oneflash._bench.rows import Row
from oneflash._bench.sample import Sample, WrongResult
from oneflash._bench.timing import Job, Timer
from oneflash._bench.workload import SCORE_FEATURES, Workload

_FORWARDS_IN = {"forward": 1.0, "backward": 2.5, "both": 3.5}


def _replayed(calls: Sequence[Callable[[], object]], device: torch.device) -> Callable[[], object]:
    def run_all() -> None:
        for call in calls:
            call()

    if device.type == "cpu":
        return run_all
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    return graph.replay


def _checked_call(
    contestant: Contestant, work: Workload, direction: str, sample: Callable[[bool], Sample]
) -> tuple[Callable[[], object], Callable[[], object]]:
    """The call to time, and the call whose peak memory is reported."""
    attend = contestant.prepare(work)
    expected = sample(contestant.is_ours or work.row.feature not in SCORE_FEATURES)
    if direction == "forward":
        calls = [functools.partial(attend, work.q, k, v, work.bias) for k, v in work.caches]
        expected.check_output(calls[0]())
        return _replayed(calls, work.device) if work.row.decode else calls[0], calls[0]

    leaves = [x.detach().requires_grad_() for x in (work.q, work.k, work.v)]
    bias = work.bias
    if bias is not None and work.row.feature == "learned bias":
        bias = bias.detach().requires_grad_()
        leaves.append(bias)

    def forward() -> Tensor:
        return attend(leaves[0], leaves[1], leaves[2], bias)

    def both() -> object:
        return torch.autograd.grad(forward(), leaves, work.dout)

    out = forward()
    backward = functools.partial(torch.autograd.grad, out, leaves, retain_graph=True)
    expected.check_output(out)
    expected.check_gradients(backward)
    return both if direction == "both" else functools.partial(backward, work.dout), both


def _peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """What the call allocates on top of its inputs."""
    if device.type == "cpu":
        return None
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def _failure(contestant: Contestant, error: Exception) -> dict[str, Any]:
    absent = isinstance(error, (NotApplicable, UnsupportedError))
    wrong = isinstance(error, WrongResult)
    status = "wrong" if wrong else "failed" if contestant.is_ours and not absent else "n/a"
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return {"status": status, "reason": reason}


def race_row(
    row: Row, directions: Sequence[str], contestants: Sequence[Contestant], timer: Timer
) -> Iterator[dict[str, Any]]:
    """One result for each pass. A speed is in bytes a second for decode, and otherwise FLOP/s."""
    work = Workload(row, timer.device)
    sample = functools.cache(functools.partial(Sample, work))
    for direction in directions:
        entries: dict[str, dict[str, Any]] = {}
        jobs: dict[str, Job] = {}
        for contestant in contestants:
            try:
                with contestant.context():
                    timed, measured = _checked_call(contestant, work, direction, sample)
                    peak = _peak_bytes(measured, work.device)
                entries[contestant.name] = {"status": "ok", "peak_bytes": peak}
                jobs[contestant.name] = Job(timed, contestant.context)
            except Exception as error:
                entries[contestant.name] = _failure(contestant, error)
        if any(contestant.is_ours and contestant.name in jobs for contestant in contestants):
            timer.race(list(jobs.values()))
        amount = work.cache_bytes if row.decode else work.forward_flops * _FORWARDS_IN[direction]
        for name, job in jobs.items():
            if job.turns:
                seconds = job.seconds / len(work.caches)
                entries[name].update(seconds=seconds, speed=amount / seconds)
            else:
                entries[name] = {"status": "-"}
        yield {"row": row.name, "pass": direction, "decode": row.decode, "entries": entries}
