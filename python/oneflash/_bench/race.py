"""Races one row: checks each contestant's results, then times those that are right."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from oneflash import UnsupportedError, record_plans
from oneflash._bench import busy, graphs
from oneflash._bench.contestants import Contestant, HeadsFirst, NotApplicable
from oneflash._bench.graphs import Call
from oneflash._bench.rows import Row
from oneflash._bench.sample import Sample, WrongResult, agree
from oneflash._bench.timing import Job, Timer
from oneflash._bench.workload import Workload

_FORWARDS_IN = {"forward": 1.0, "backward": 2.5, "both": 3.5}
# A graph holds about 0.3 ms of an H100's work, beside which its launch does not count.
_GRAPH_FLOPS, _GRAPH_BYTES, _GRAPH_CALLS = 2e11, 1e9, 20


class Pass:
    """One contestant's calls for one pass of a row."""

    def __init__(self, contestant: Contestant, work: Workload, direction: str) -> None:
        if direction != "forward":
            contestant.require_backward(work)
        prepared = contestant.prepare(work)
        self.work, self.direction = work, direction
        self.heads_first = isinstance(prepared, HeadsFirst)
        self.attend = prepared.attend if isinstance(prepared, HeadsFirst) else prepared
        self.bias = work.bias
        self.inputs = [self.swap(x) for x in (work.q, work.k, work.v)]
        if direction != "forward":
            self.inputs = [x.detach().requires_grad_() for x in self.inputs]
            if self.bias is not None and work.row.feature in ("learned bias", "distances"):
                self.bias = self.bias.detach().requires_grad_()
                self.inputs.append(self.bias)
            self.dout = self.swap(work.dout)

    def swap(self, x: Tensor) -> Tensor:
        """Between the workload's layout and the contestant's."""
        return x.transpose(1, 2) if self.heads_first else x

    def forward(self) -> Tensor:
        return self.attend(self.inputs[0], self.inputs[1], self.inputs[2], self.bias)

    def whole(self) -> Sequence[Tensor]:
        """out, then any gradients."""
        out = self.forward()
        if self.direction == "forward":
            return (out,)
        return (out, *torch.autograd.grad(out, self.inputs, self.dout))

    def check(self, sample: Sample) -> None:
        out = self.forward()
        sample.check_output(self.swap(out))
        if self.direction != "forward":
            sample.check_gradients(
                lambda dout: [
                    self.swap(x) for x in torch.autograd.grad(out, self.inputs, self.swap(dout))[:3]
                ]
            )

    def timed(self) -> list[Call]:
        """One call, or one for each copy of a cache."""
        if self.direction == "backward":
            arguments = (self.forward(), self.inputs, self.dout)
            return [functools.partial(torch.autograd.grad, *arguments, retain_graph=True)]
        if self.direction == "both":
            return [self.whole]

        def over(k: Tensor, v: Tensor) -> Call:
            q, attend, bias = self.inputs[0], self.attend, self.bias
            return lambda: (attend(q, k, v, bias),)

        return [over(self.swap(k), self.swap(v)) for k, v in self.work.caches]


@dataclasses.dataclass
class _Entrant:
    job: Job
    calls_in_job: int
    results: list[Tensor]  # out, dq, dk and dv in the workload's layout, where they can be compared


def _without_dropout(work: Workload) -> Workload:
    plain = copy.copy(work)
    plain.row, plain.feature_options = dataclasses.replace(work.row, feature=""), {}
    return plain


def _measured(call: Call, device: torch.device, entry: dict[str, Any]) -> list[Tensor]:
    """The call's results. `entry` gets what it allocates on top of its inputs."""
    if device.type == "cpu":
        return [x.detach() for x in call()]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = [x.detach() for x in call()]
    entry["peak_bytes"] = int(torch.cuda.max_memory_allocated() - before)
    return results


def _enter(
    contestant: Contestant,
    work: Workload,
    direction: str,
    sample: Callable[[], Sample],
    entry: dict[str, Any],
) -> _Entrant:
    row, own = work.row, Pass(contestant, work, direction)
    if row.feature == "dropout" and not contestant.is_ours:  # a peer's mask is not to be had
        plain = _without_dropout(work)
        Pass(contestant, plain, direction).check(Sample(plain))
    else:
        own.check(sample())
    with record_plans() as plans:
        results = _measured(own.whole, work.device, entry)
    if plans:
        entry["plans"] = [str(plan) for plan in plans]
    comparable = row.feature != "dropout" and row.dtype != "fp8"
    calls = own.timed()
    timed: Callable[[], object] = calls[0]
    if row.graphed or row.serving:
        flops = work.forward_flops * _FORWARDS_IN[direction]
        count = min(_GRAPH_FLOPS / max(flops, 1), _GRAPH_BYTES / work.bytes_moved(direction))
        if work.device.type == "cuda":
            calls *= math.ceil(min(count, _GRAPH_CALLS) / len(calls))
        between = torch.zeros(4096, device=work.device).add_(1) if row.serving else None
        expected = results[direction == "backward" :] if comparable else None
        timed = graphs.replayed(calls, work.device, between, expected)
    job = Job(timed, _context(contestant, work), is_peer=not contestant.is_ours)
    return _Entrant(job, len(calls), [own.swap(x) for x in results[:4]] if comparable else [])


def _context(
    contestant: Contestant, work: Workload
) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    if not work.row.busy_multiprocessors or work.device.type != "cuda":
        return contestant.context
    # Such a row is replayed from a graph, where a contestant's context has no effect.
    return functools.partial(busy.multiprocessors, work.row.busy_multiprocessors)


def _failure(contestant: Contestant, error: Exception) -> dict[str, Any]:
    absent = isinstance(error, (NotApplicable, UnsupportedError))
    wrong = isinstance(error, WrongResult)
    status = "wrong" if wrong else "failed" if contestant.is_ours and not absent else "n/a"
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return {"status": status, "reason": reason}


def _race_pass(
    work: Workload,
    direction: str,
    contestants: Sequence[Contestant],
    sample: Callable[[], Sample],
    timer: Timer,
) -> dict[str, Any]:
    entries: dict[str, dict[str, Any]] = {}
    entrants: dict[str, _Entrant] = {}
    for contestant in contestants:
        entry = entries[contestant.name] = {"status": "-"}
        began = time.perf_counter()
        try:
            with contestant.context():
                entrants[contestant.name] = _enter(contestant, work, direction, sample, entry)
        except Exception as error:
            entry.update(_failure(contestant, error))
        entry["setup_seconds"] = time.perf_counter() - began

    peers = [each.results for each in entrants.values() if each.job.is_peer]
    for name, each in list(entrants.items()):
        if peers and not each.job.is_peer and not any(agree(each.results, x) for x in peers):
            entries[name].update(status="wrong", reason="wrong result: it is like no peer's")
            del entrants[name]

    row = work.row
    flops, decode = work.forward_flops * _FORWARDS_IN[direction], row.decode and row.queries == 1
    if any(not each.job.is_peer for each in entrants.values()):
        timer.race([each.job for each in entrants.values()])
        for name, each in entrants.items():
            seconds = each.job.seconds / each.calls_in_job
            speed = (work.cache_bytes if decode else flops) / seconds
            entries[name].update(status="ok", seconds=seconds, speed=speed)
    return {
        "row": row.name,
        "family": row.family,
        "pass": direction,
        "decode": decode,
        "flops": flops,
        "bytes": work.bytes_moved(direction),
        "entries": entries,
    }


def race_row(
    row: Row, directions: Sequence[str], contestants: Sequence[Contestant], timer: Timer
) -> Iterator[dict[str, Any]]:
    """One result for each pass. A speed is in bytes a second for decode, and otherwise FLOP/s."""
    if timer.device.type == "cuda":
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        if torch.cuda.memory_reserved() > total / 4:
            torch.cuda.empty_cache()  # of earlier graphs too, which a capture cannot reclaim
    work = Workload(row, timer.device)
    sample = functools.cache(functools.partial(Sample, work))
    for direction in directions:
        yield _race_pass(work, direction, contestants, sample, timer)
