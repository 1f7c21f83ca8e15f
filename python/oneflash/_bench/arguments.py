"""The arguments of `oneflash bench`. Reading them needs no torch."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from oneflash._bench import rows, sweep

REPORT = "oneflash-report.json"


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def _peers(text: str) -> list[str]:
    return [] if text == "none" else _names(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a count from 1 to 65535")
    return int(text)


def _output(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a file in an existing folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"is {text!r}, but that cannot be written")
    return path


def _image(text: str) -> Path:
    if Path(text).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise argparse.ArgumentTypeError(f"is {text!r}, but must end in .svg, .png or .pdf")
    return _output(text)


def _report(text: str) -> Path:
    if Path(text).suffix.lower() != ".json":
        raise argparse.ArgumentTypeError(f"is {text!r}, but must end in .json")
    return _output(text)


def add_to(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument
    add(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of: sweep, programs, jax, {', '.join(rows.groups(1))} "
        "(default: grid model decode; on a CPU, small)",
    )
    add("--seed", type=int, help="of the sweep (default: 0)")
    add("--draws", type=_positive, help="how many rows the sweep draws (default: 200)")
    add(
        "--families",
        type=_names,
        metavar="LIST",
        help=f"keep the sweep's rows of these: {','.join(sweep.FAMILIES)}",
    )
    add(
        "--shape",
        action="append",
        help="a row of your own, such as batch=2,keys=8192,heads=32,kv_heads=8,dim=128,causal",
    )
    add("--only", action="append", metavar="TEXT", help="keep the rows whose name contains this")
    add("--passes", type=_names, metavar="LIST", help="from forward,backward,both")
    add(
        "--peers",
        type=_peers,
        metavar="LIST",
        help="from cudnn,flash,efficient,torch,fa3,fa4,flex,stored,alias,sdpa, or none "
        "(default: by row)",
    )
    add(
        "--variant",
        action="append",
        metavar="NAME[:VAR=VALUE,...]",
        help="race oneflash under this environment; repeat it to race several",
    )
    add("--device", choices=("cpu", "cuda"), help="default: the GPU, if there is one")
    add("--threads", type=_positive, help="CPU threads, for every contestant")
    add(
        "--turns",
        type=_positive,
        help="turns to take the median of (default: 5; sweep: 3; programs: 15)",
    )
    add("--turn-ms", type=_positive, metavar="MS", help="a turn's length (default: 20; sweep: 2)")
    add("--sustained", action="store_true", help="do not pause between turns")
    add("--json", type=_output, metavar="FILE", help="write the results")
    add("--chart", type=_image, metavar="FILE", help="draw the results (needs matplotlib)")
    add(
        "--report",
        type=_report,
        nargs="?",
        const=REPORT,
        metavar="FILE",
        help=f"write a small file to attach to a report of a chip (default: {REPORT})",
    )
