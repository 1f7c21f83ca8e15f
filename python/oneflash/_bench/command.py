"""Runs `oneflash bench` from its parsed arguments."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import math
import os
import platform
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

import oneflash
from oneflash import _abi
from oneflash._bench import (
    chip_report,
    contestants,
    programs,
    report,
    rows,
    sweep,
    timing,
    upstream,
)
from oneflash._bench.arguments import REPORT
from oneflash._bench.contestants import PEERS, Contestant
from oneflash._bench.graphs import one_stream
from oneflash._bench.programs.program import Program
from oneflash._bench.race import race_row
from oneflash._bench.report import Run
from oneflash._bench.rows import Row

_TURNS = {"sweep": 3, "programs": 15}
_TURN_SECONDS = {"sweep": 0.002}


def _require_known(option: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"{option} is {name!r}, but must be among: {', '.join(known)}")


def _require_room(row: Row, on_gpu: bool) -> None:
    """A host that runs out of memory ends the process, and perhaps others, without an error."""
    memory = math.inf
    if on_gpu:
        memory = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if row.input_bytes > memory:
        raise ValueError(
            f"--shape is {row.name!r}, whose inputs take {row.input_bytes / 1e9:.3g} GB, but the "
            f"device has {memory / 1e9:.3g} GB"
        )


def _directions(row: Row, arguments: argparse.Namespace) -> list[str]:
    wanted = arguments.passes or row.passes
    return [each for each in wanted if each == "forward" or row.passes != rows.FORWARD]


def _draw_sweep(arguments: argparse.Namespace) -> list[Row]:
    if "sweep" not in arguments.groups:
        for option in ("seed", "draws", "families"):
            if getattr(arguments, option) is not None:
                raise ValueError(f"--{option} is given, but applies only to the group sweep")
        return []
    families = arguments.families or sweep.FAMILIES
    _require_known("a family", families, sweep.FAMILIES)
    drawn = sweep.draw(arguments.seed or 0, arguments.draws or 200)
    if not (kept := [row for row in drawn if row.family in families]):
        raise ValueError(f"--draws is {len(drawn)}, but that is too few to draw any of {families}")
    return kept


def _select_rows(
    arguments: argparse.Namespace, on_gpu: bool, has_programs: bool
) -> dict[str, list[Row]]:
    known = rows.groups(torch.get_num_threads())
    known.update({name: [] for name in programs.GROUPS}, sweep=_draw_sweep(arguments))
    _require_known("a group", arguments.groups, known)
    for_gpu = ["chip"] if arguments.report else ["grid", "model", "decode"]
    default = for_gpu if on_gpu else ["small"]
    chosen = {
        name: known[name] for name in arguments.groups or ([] if arguments.shape else default)
    }
    if arguments.shape:
        usual = rows.FUSED_PEERS if on_gpu else ("torch",)
        chosen["custom"] = [rows.parse_shape(text, usual) for text in arguments.shape]
        for row in chosen["custom"]:
            _require_room(row, on_gpu)
    peers_given = arguments.peers is not None
    if peers_given:
        _require_known("a peer", arguments.peers, PEERS)
    _require_known("a pass", arguments.passes or [], (*rows.PASSES, "both"))
    selected: dict[str, list[Row]] = {}
    for name, group in chosen.items():
        for row in group:
            if not arguments.only or any(text in row.name for text in arguments.only):
                peers = tuple(arguments.peers) if peers_given else row.peers
                selected.setdefault(name, []).append(dataclasses.replace(row, peers=peers))
    if not selected and has_programs:
        return selected
    if not selected:
        raise ValueError(f"--only is {arguments.only}, but no row's name contains that")
    if not any(_directions(row, arguments) for group in selected.values() for row in group):
        raise ValueError(f"--passes is {arguments.passes}, but these rows have only a forward")
    return selected


def _select_programs(
    arguments: argparse.Namespace, device: torch.device
) -> dict[str, list[Program]]:
    groups = [group for group in arguments.groups if group in programs.GROUPS]
    if groups and groups == arguments.groups and not arguments.shape:
        for option in ("passes", "peers", "variant", "chart"):
            if getattr(arguments, option) is not None:
                raise ValueError(
                    f"--{option} is given, but does not apply to the group {groups[0]}"
                )
    return {group: programs.select(group, device, arguments.only) for group in groups}


def _start_run(timer: timing.Timer, ours: Sequence[Contestant]) -> Run:
    if timer.device.type == "cuda":
        device_name = torch.cuda.get_device_name()
    else:
        instructions = _abi.describe(False)["cpu"]["instruction_set"]
        device_name = f"{platform.machine()} CPU, {instructions}, {torch.get_num_threads()} threads"
    ceiling_name, ceiling_speed = timing.ceiling(timer)
    return {
        "oneflash": oneflash.__version__,
        "nvcc": _abi.describe(False)["cuda"]["nvcc"],
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version() if timer.device.type == "cuda" else None,
        "device": timer.device.type,
        "device_name": device_name,
        "turns": timer.turns,
        "pause_seconds": timer.pause_seconds,
        "ceiling": {
            "name": ceiling_name,
            "speed": ceiling_speed,
            "bytes": timing.memory_ceiling(timer),
        },
        "timing": {},
        "ours": [contestant.name for contestant in ours],
        "results": [],
    }


def _require_sound_outputs(arguments: argparse.Namespace) -> None:
    paths = [(f"--{name}", getattr(arguments, name)) for name in ("json", "chart", "report")]
    for (one, path), (other, same) in itertools.combinations(paths, 2):
        if path and same and path.resolve() == same.resolve():
            raise ValueError(f"{one} and {other} are both {str(path)!r}, but must differ")
    if arguments.report and (arguments.variant or programs.GROUPS.keys() & arguments.groups):
        raise ValueError(
            "--report is given, but takes neither --variant nor the group programs or jax"
        )
    if arguments.report == Path(REPORT) and arguments.report.exists():
        raise ValueError(f"--report is {REPORT!r}, but that exists: move it, or name another file")


def _save(run: Run, arguments: argparse.Namespace, finished: bool = False) -> None:
    if arguments.report:
        chip_report.write(run, arguments.report)
    if path := arguments.json:
        # Summarising and indenting after each row would slow a sweep.
        whole = {**run, "summary": report.summarise(run)} if finished else run
        path.write_text(json.dumps(whole, indent=1 if finished else None) + "\n", encoding="utf-8")


def _timer(device: torch.device, arguments: argparse.Namespace, group: str = "") -> timing.Timer:
    return timing.Timer(
        device,
        turns=arguments.turns or _TURNS.get(group, timing.Timer.turns),
        pauses=not arguments.sustained,
        turn_seconds=arguments.turn_ms / 1000 if arguments.turn_ms else _TURN_SECONDS.get(group),
        drops_slow_peers=group == "sweep",
    )


def _race_group(
    run: Run,
    group: str,
    members: list[Row],
    ours: list[Contestant],
    timer: timing.Timer,
    arguments: argparse.Namespace,
) -> None:
    named = dict.fromkeys(name for row in members for name in row.peers)
    peers = [name for name in named if not upstream.is_missing(name)]
    run["timing"][group] = {"turns": timer.turns, "turn_seconds": timer.turn}
    table = report.Table(run, group, [row.name for row in members], [*run["ours"], *peers])
    for row in members:
        racing = [*ours, *(PEERS[name] for name in row.peers if name in peers)]
        try:
            for result in race_row(row, _directions(row, arguments), racing, timer):
                result["group"] = group
                run["results"].append(result)
                print(*table.lines(result), sep="\n", flush=True)
        except (RuntimeError, MemoryError, ValueError) as error:
            run["failed_rows"] = [*run.get("failed_rows", []), row.name]
            print(f"{row.name}: failed: {str(error).strip().splitlines()[0]}", flush=True)
        _save(run, arguments)  # a run that is cut short keeps what it has


def main(arguments: argparse.Namespace) -> int:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is 'cuda', but torch finds no GPU; `oneflash doctor` says why")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    _require_sound_outputs(arguments)
    jobs = _select_programs(arguments, device)
    selected = _select_rows(arguments, device.type == "cuda", any(jobs.values()))
    ours = [contestants.variant(text) for text in arguments.variant or ["oneflash"]]
    if len({contestant.name for contestant in ours}) < len(ours):
        raise ValueError(f"--variant is {arguments.variant}, but the names must differ")
    if arguments.chart:
        from oneflash._bench import chart

    warnings.simplefilter("ignore", UserWarning)  # torch explains at length why a kernel refuses
    run = _start_run(_timer(device, arguments), ours)
    if "sweep" in selected:
        run["seed"] = arguments.seed or 0
    unit, scale = report.unit_of(run, {"decode": False})
    print(f"oneflash {run['oneflash']} and torch {run['torch']} on {run['device_name']}")
    ceiling = run["ceiling"]
    print(
        f"Ceilings: {ceiling['name']}, {ceiling['speed'] / scale:.0f} {unit}; "
        f"reading memory, {ceiling['bytes'] / 1e9:.0f} GB/s"
    )
    with one_stream(device):
        for group, members in selected.items():
            _race_group(run, group, members, ours, _timer(device, arguments, group), arguments)
    if selected:
        print(*report.summary_lines(run), sep="\n")
    for group, members_of_group in jobs.items():
        for result in programs.race(members_of_group, _timer(device, arguments, group)):
            run.setdefault("programs", []).append(result)
            print(programs.line(result), flush=True)
    _save(run, arguments, finished=True)
    if arguments.report:
        print(f"Wrote {arguments.report}.")
    if arguments.chart:
        chart.draw(run, arguments.chart)
    statuses = {
        result["entries"][name]["status"] for result in run["results"] for name in run["ours"]
    }
    statuses |= {"wrong" for result in run.get("programs", []) if result["wrong"]}
    return int("failed_rows" in run or bool(statuses & {"wrong", "failed"}))
