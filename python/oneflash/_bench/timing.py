"""The timing method, and the ceilings of the machine."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

_TURN_SECONDS = 0.02
_PAUSE_IN_TURNS = 3
_OUT_OF_THE_RACE = 1.5  # times the fastest peer's time


@dataclasses.dataclass
class Job:
    """Something to time, and the seconds that one call took in each of its turns."""

    call: Callable[[], object]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    is_peer: bool = False
    wait: Callable[[Any], object] | None = None  # for a result that is made outside torch's stream
    turns: list[float] = dataclasses.field(default_factory=list)

    def repeat(self, count: int) -> None:
        for _ in range(count - 1):
            self.call()
        last = self.call()
        if self.wait:
            self.wait(last)

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)


@dataclasses.dataclass(frozen=True)
class Timer:
    """Jobs take turns: a pause, one warm call, then a turn's worth of calls. The median counts.

    A GPU is limited by power, so without the pause each job would pay for the one before it.
    """

    device: torch.device
    turns: int = 5
    pauses: bool = True
    turn_seconds: float | None = None  # None: the usual length
    drops_slow_peers: bool = False  # after their first turn

    @property
    def turn(self) -> float:
        return self.turn_seconds or _TURN_SECONDS

    @property
    def pause_seconds(self) -> float:
        return _PAUSE_IN_TURNS * self.turn * self.pauses

    def _time(self, job: Job, count: int) -> float:
        if self.device.type == "cpu":
            began = time.perf_counter()
            job.repeat(count)
            return (time.perf_counter() - began) / count
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        job.repeat(count)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / count

    def _take_turn(self, job: Job, count: int) -> float:
        if not job.wait or self.device.type == "cpu":
            return self._time(job, count)
        one = self._time(job, 1)  # with the half millisecond that starting and waiting take
        return (self._time(job, count + 1) * (count + 1) - one) / count

    def race(self, jobs: list[Job]) -> None:
        estimates = []
        for job in jobs:
            with job.context():
                estimate = self._time(job, 1)
                for count in (3, 10):  # a first call is slow, and so is a GPU that stood idle
                    if count * estimate < self.turn:
                        estimate = self._time(job, count)
                estimates.append(estimate)
        racing = list(zip(jobs, estimates))
        for _ in range(self.turns):
            for job, estimate in racing:
                with job.context():
                    time.sleep(self.pause_seconds)
                    if estimate < 0.1:  # a longer call warms itself
                        job.repeat(1)
                    job.turns.append(self._take_turn(job, max(round(self.turn / estimate), 1)))
            if self.drops_slow_peers:
                best = min((job.seconds for job in jobs if job.is_peer), default=0.0)
                racing = [
                    (job, estimate)
                    for job, estimate in racing
                    if not job.is_peer or job.seconds < _OUT_OF_THE_RACE * best
                ]

    def seconds(self, call: Callable[[], object]) -> float:
        call()
        job = Job(call)
        self.race([job])
        return job.seconds


def _fma_peak(threads: int) -> float | None:
    """FLOP/s of a loop of nothing but float32 multiply-adds, or None without a C compiler."""
    compiler = shutil.which("cc")
    if compiler is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "fma_peak.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-o", str(built)]
        source = str(Path(__file__).with_name("fma_peak.c"))
        if subprocess.run([compiler, *flags, source], capture_output=True).returncode:
            return None
        loop = ctypes.CDLL(str(built)).multiply_and_add
    loop.restype = ctypes.c_double
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            began = time.perf_counter()
            flops = sum(pool.map(loop, [20_000_000] * threads))
            rates.append(flops / (time.perf_counter() - began))
    return float(max(rates))


def ceiling(timer: Timer) -> tuple[str, float]:
    """The most arithmetic that the device does in a second, and how that was found."""
    on_gpu = timer.device.type == "cuda"
    peak = None if on_gpu else _fma_peak(torch.get_num_threads())
    if peak is not None:
        return "float32 FMA peak", peak
    side, dtype = (2048, torch.float32)
    if on_gpu:
        side, dtype = (
            8192,
            torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.half,
        )
    a, b = (torch.randn(side, side, dtype=dtype, device=timer.device) for _ in range(2))
    name = f"{side}-cubed {str(dtype).removeprefix('torch.')} matrix product"
    return name, 2.0 * side**3 / timer.seconds(lambda: a @ b)


def memory_ceiling(timer: Timer) -> float:
    """The bytes that the device reads in a second."""
    count = 2**28 if timer.device.type == "cuda" else 2**26
    values = torch.ones(count, device=timer.device)
    return values.nbytes / timer.seconds(values.sum)
