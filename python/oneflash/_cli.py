"""The `oneflash` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import oneflash
from oneflash import _doctor, _switch
from oneflash._bench import arguments as bench_arguments


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="oneflash", description=oneflash.__doc__)
    parser.add_argument("--version", action="version", version=f"oneflash {oneflash.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check the installation and every device")
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    aliases = commands.add_parser("aliases", help="hide or restore the names of flash-attn")
    aliases.add_argument("state", nargs="?", choices=("on", "off"), help="default: print it")
    bench_arguments.add_to(
        commands.add_parser("bench", help="race the attention kernels installed")
    )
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
