"""Runs `oneflash bench` from its parsed arguments."""

from __future__ import annotations

import argparse
import dataclasses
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
from oneflash._bench import contestants, report, rows, timing
from oneflash._bench.contestants import PEERS, Contestant
from oneflash._bench.race import race_row
from oneflash._bench.report import Run
from oneflash._bench.rows import Row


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
    return [each for each in wanted if each == "forward" or row.passes != ("forward",)]


def _select_rows(arguments: argparse.Namespace, on_gpu: bool) -> dict[str, list[Row]]:
    known = rows.groups(torch.get_num_threads())
    _require_known("a group", arguments.groups, known)
    default = ["grid", "model", "decode"] if on_gpu else ["small"]
    chosen = {
        name: known[name] for name in arguments.groups or ([] if arguments.shape else default)
    }
    if arguments.shape:
        usual = ("cudnn", "flash", "efficient", "fa3") if on_gpu else ("torch",)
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
    if not selected:
        raise ValueError(f"--only is {arguments.only}, but no row's name contains that")
    if not any(_directions(row, arguments) for group in selected.values() for row in group):
        raise ValueError(f"--passes is {arguments.passes}, but these rows have only a forward")
    return selected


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
        "ceiling": {"name": ceiling_name, "speed": ceiling_speed},
        "ours": [contestant.name for contestant in ours],
        "results": [],
    }


def _save(run: Run, path: Path | None) -> None:
    if path is not None:
        text = json.dumps({**run, "summary": report.summarise(run)}, indent=1)
        path.write_text(text + "\n", encoding="utf-8")


def _race_group(
    run: Run,
    group: str,
    members: list[Row],
    ours: list[Contestant],
    timer: timing.Timer,
    arguments: argparse.Namespace,
) -> None:
    peers = list(dict.fromkeys(name for row in members for name in row.peers))
    if "fa3" in peers and contestants.real_fa3() is None:
        peers.remove("fa3")
    carried = "H100" in run["device_name"] and "fa3" not in peers
    carried = carried and any(row.recorded for row in members)
    columns = [*run["ours"], *peers, *[report.FA3_LEVEL] * carried]
    table = report.Table(run, group, [row.name for row in members], columns)
    for row in members:
        racing = [*ours, *(PEERS[name] for name in row.peers if name in peers)]
        recorded = dict(zip(rows.PASSES, row.recorded))
        try:
            for result in race_row(row, _directions(row, arguments), racing, timer):
                result["group"] = group
                if result["pass"] in recorded:
                    report.add_fa3_level(run, result, recorded[result["pass"]])
                run["results"].append(result)
                print(*table.lines(result), sep="\n", flush=True)
                _save(run, arguments.json)  # a run that is cut short keeps what it has
        except (RuntimeError, MemoryError, ValueError) as error:
            run["failed_rows"] = [*run.get("failed_rows", []), row.name]
            print(f"{row.name}: failed: {str(error).strip().splitlines()[0]}", flush=True)


def main(arguments: argparse.Namespace) -> int:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is 'cuda', but torch finds no GPU; `oneflash doctor` says why")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    selected = _select_rows(arguments, device.type == "cuda")
    ours = [contestants.variant(text) for text in arguments.variant or ["oneflash"]]
    if len({contestant.name for contestant in ours}) < len(ours):
        raise ValueError(f"--variant is {arguments.variant}, but the names must differ")
    if arguments.json and arguments.chart and arguments.json.resolve() == arguments.chart.resolve():
        raise ValueError(f"--json and --chart are both {str(arguments.json)!r}, but must differ")
    if arguments.chart:
        from oneflash._bench import chart

    warnings.simplefilter("ignore", UserWarning)  # torch explains at length why a kernel refuses
    timer = timing.Timer(device, arguments.turns, 0.0 if arguments.sustained else 0.06)
    run = _start_run(timer, ours)
    unit, scale = report.unit_of(run, {"decode": False})
    print(f"oneflash {run['oneflash']} and torch {run['torch']} on {run['device_name']}")
    print(f"Ceiling: {run['ceiling']['name']}, {run['ceiling']['speed'] / scale:.0f} {unit}")
    for group, members in selected.items():
        _race_group(run, group, members, ours, timer, arguments)
    print(*report.summary_lines(run), sep="\n")
    _save(run, arguments.json)
    if arguments.chart:
        chart.draw(run, arguments.chart)
    statuses = {
        result["entries"][name]["status"] for result in run["results"] for name in run["ours"]
    }
    return int("failed_rows" in run or bool(statuses & {"wrong", "failed"}))
