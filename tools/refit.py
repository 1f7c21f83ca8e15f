"""Measures the constants of src/plan/tuning.h on this GPU, and writes them into that file.

Every candidate plan of each drawn call is timed from a CUDA graph. Each plan says how often each
constant counts in its estimate, so the fit is linear. A large change can alter those counts: then
rebuild, and run it again.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import numpy
import torch

import oneflash
from oneflash._bench import contestants, graphs, race, sweep
from oneflash._bench.rows import FORWARD, Row, groups
from oneflash._bench.timing import Job, Timer
from oneflash._bench.workload import Workload
from oneflash._plans import Plan

TUNING = Path(__file__).resolve().parents[1] / "src" / "plan" / "tuning.h"
SCALAR = re.compile(r"X\((k\w+), ([\d.e-]+)\)")
KERNEL = re.compile(r'\{"(\w+)", ([\d.e-]+), ([\d.e-]+)\}')
MOST_FLOPS = 2e12  # of a forward. Longer calls teach no more, and meet the power limit
FIXED_GROUPS = "grid", "model", "uneven", "decode"
FIXED_WEIGHT = 6  # draws seldom reach these large, common shapes, so each counts as so many
BETWEEN = {"the kernel between calls over a cache": 2.0}  # fitted, but no part of the model
HOPELESS = 3.0  # times the least estimate


@dataclasses.dataclass
class Timing:
    terms: dict[str, float]  # how often each constant counts
    microseconds: float


def draw_rows(seed: int, draws: int) -> Iterator[Row]:
    """The sweep's calls, and among them steps over a cache."""
    random = Random(seed)
    for row in sweep.draw(seed, draws):
        yield row
        if row.family in ("prefill", "language"):
            keys = round(2 ** random.uniform(7, 15))
            batch = min(round(2 ** random.uniform(0, 7)), 2**27 // (keys * row.kv_heads * row.dim))
            queries = random.choice((1, 1, 2, 3, 4, 8, 16, 64, 256))
            keys = max(keys, queries)
            page = random.choice((0, 0, 1, 16, 64))
            name = (
                f"decode h{row.heads}/{row.kv_heads} d{row.dim} b{batch} q{queries} k{keys} p{page}"
            )
            yield dataclasses.replace(
                row,
                name=name,
                batch=max(batch, 1),
                keys=keys,
                queries=queries,
                decode=True,
                page=page,
            )


def time_candidates(work: Workload, direction: str) -> list[Timing]:
    calls = race.Pass(contestants.variant("oneflash"), work, direction).timed()
    between = torch.zeros(4096, device=work.device) if work.row.serving else None

    def plan_of(candidate: str) -> Plan:
        os.environ["ONEFLASH_CANDIDATE"] = candidate
        with oneflash.record_plans() as plans:
            calls[0]()
        return plans[-1]

    best = plan_of("")
    calls *= math.ceil(min(200 / best.estimated_microseconds, 10) / len(calls))
    plans, jobs = [], []
    for candidate in range(best.candidates):
        plan = plan_of(str(candidate))
        if plan.estimated_microseconds <= HOPELESS * best.estimated_microseconds:
            plans.append(plan)
            jobs.append(Job(graphs.replayed(calls, work.device, between, None)))
    del os.environ["ONEFLASH_CANDIDATE"]
    Timer(work.device, turns=3, turn_seconds=0.0004).race(jobs)
    further = dict.fromkeys(BETWEEN, float(work.row.serving))
    return [
        Timing({**plan.cost_terms, **further}, 1e6 * job.seconds / len(calls))
        for plan, job in zip(plans, jobs)
    ]


def measure(rows: Iterator[Row]) -> Iterator[tuple[Row, list[Timing]]]:
    device = torch.device("cuda")
    with graphs.one_stream(device):
        for row in rows:
            if torch.cuda.memory_reserved() > 2**34:
                torch.cuda.empty_cache()
            work = Workload(row, device)
            for direction in FORWARD if row.passes == FORWARD else ("forward", "backward"):
                if work.forward_flops <= MOST_FLOPS:
                    yield row, time_candidates(work, direction)


def read_constants(text: str) -> dict[str, float]:
    constants = {name: float(value) for name, value in SCALAR.findall(text)} | BETWEEN
    for name, step, tile in KERNEL.findall(text):
        constants.update({f"{name}.step": float(step), f"{name}.tile": float(tile)})
    return constants


def write_constants(text: str, constants: dict[str, float]) -> str:
    def value(name: str) -> str:
        return f"{constants[name]:.3g}"

    text = SCALAR.sub(lambda found: f"X({found[1]}, {value(found[1])})", text)
    return KERNEL.sub(
        lambda found: f'{{"{found[1]}", {value(found[1] + ".step")}, {value(found[1] + ".tile")}}}',
        text,
    )


def fit(calls: Sequence[Sequence[Timing]], constants: dict[str, float]) -> dict[str, float]:
    """Solves for the factor that each constant changes by. One that nothing measures stays."""
    names = list(constants)
    equations, targets = [], []
    for timings in calls:
        times = numpy.array([each.microseconds for each in timings])
        terms = numpy.array([[each.terms.get(name, 0) for name in names] for each in timings])
        shares = terms * list(constants.values()) / times[:, None]
        # The order of a call's fastest candidates matters more than an error that they share.
        weights = (times.min() / times) ** 2
        common = 0.7 * numpy.average(shares, axis=0, weights=weights)
        equations.append((shares - common) * weights[:, None])
        targets.append(0.3 * weights)
    matrix, target = numpy.concatenate(equations), numpy.concatenate(targets)
    factors, trust = numpy.ones(len(names)), numpy.full(len(names), 0.3)
    for _ in range(20):
        damping = numpy.minimum(1, 0.04 / numpy.abs(matrix @ factors - target).clip(1e-9)) ** 0.5
        left = numpy.concatenate([matrix * damping[:, None], numpy.diag(trust)])
        factors = numpy.linalg.lstsq(
            left, numpy.concatenate([target * damping, trust]), rcond=None
        )[0]
        trust[factors < 0.25] *= 2  # no time may become negative
    return {name: constants[name] * max(factor, 0.25) for name, factor in zip(names, factors)}


def regret(timings: Sequence[Timing], constants: dict[str, float]) -> float:
    """How many times as long the plan that these constants pick takes as the fastest."""

    def estimate(timing: Timing) -> float:
        return sum(count * constants[name] for name, count in timing.terms.items())

    return min(timings, key=estimate).microseconds / min(each.microseconds for each in timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=400)
    arguments = parser.parse_args()
    # The model does not see lengths that differ within a batch.
    fixed = [row for group in FIXED_GROUPS for row in groups(1)[group]]
    rows = (row for row in [*fixed, *draw_rows(arguments.seed, arguments.draws)] if not row.lengths)
    calls = [
        timings
        for row, timings in measure(rows)
        for _ in range(FIXED_WEIGHT if row in fixed else 1)
    ]
    text = TUNING.read_text()
    before = read_constants(text)
    after = fit(calls, before)
    for label, constants in (("before", before), ("after", after)):
        regrets = [regret(timings, constants) for timings in calls]
        print(
            f"{label}: over {len(calls)} passes the chosen plan takes {numpy.mean(regrets):.3f} "
            f"times as long as the fastest, and at worst {max(regrets):.2f}"
        )
    TUNING.write_text(write_constants(text, after))


if __name__ == "__main__":
    main()
