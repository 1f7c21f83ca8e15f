"""The `oneflash` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import oneflash
from oneflash import _doctor, _switch
from oneflash._bench import rows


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


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument
    add(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of: {', '.join(rows.groups(1))} (default: grid model decode; on a CPU, small)",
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
        help="from cudnn,flash,efficient,torch,fa3,flex,stored,alias, or none (default: by row)",
    )
    add(
        "--variant",
        action="append",
        metavar="NAME[:VAR=VALUE,...]",
        help="race oneflash under this environment; repeat it to race several",
    )
    add("--device", choices=("cpu", "cuda"), help="default: the GPU, if there is one")
    add("--threads", type=_positive, help="CPU threads, for every contestant")
    add("--turns", type=_positive, default=5, help="turns to take the median of (default: 5)")
    add("--sustained", action="store_true", help="do not pause between turns")
    add("--json", type=_output, metavar="FILE", help="write the results")
    add("--chart", type=_image, metavar="FILE", help="draw the results (needs matplotlib)")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="oneflash", description=oneflash.__doc__)
    parser.add_argument("--version", action="version", version=f"oneflash {oneflash.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check the installation and every device")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    aliases = commands.add_parser("aliases", help="hide or restore the names of flash-attn")
    aliases.add_argument("state", nargs="?", choices=("on", "off"), help="default: print it")
    _add_bench_arguments(commands.add_parser("bench", help="race the attention kernels installed"))
    return parser


def _bench(arguments: argparse.Namespace) -> int:
    try:
        from oneflash._bench import command

        return command.main(arguments)
    except BrokenPipeError:
        raise
    except ModuleNotFoundError as error:
        print(f"oneflash bench: needs {error.name}: pip install {error.name}", file=sys.stderr)
    except (ValueError, ImportError, OSError) as error:
        print(f"oneflash bench: {error}", file=sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    try:
        if arguments.command == "bench":
            status = _bench(arguments)
        elif arguments.command == "aliases":
            status = _switch.main(arguments.state)
        else:
            status = _doctor.main(arguments.json)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
