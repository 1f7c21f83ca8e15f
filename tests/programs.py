"""Runs Python in a process of its own."""

import datetime
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

ROOT = Path(__file__).resolve().parent.parent


def run(*command, status=0, **options):
    """Returns all that the command printed."""
    done = subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_python(code, python=sys.executable, **options):
    return run(python, "-c", textwrap.dedent(code), **options)


def run_ranks(count, function, folder, *arguments):
    """Calls function(*arguments) on `count` gloo ranks, which meet through a file in `folder`."""
    torch.multiprocessing.spawn(_rank_main, (count, function, folder, arguments), nprocs=count)


def _rank_main(rank, count, function, folder, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    meeting = Path(folder, "ranks").as_uri()
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", meeting, patience, world_size=count, rank=rank)
    function(*arguments)
    dist.destroy_process_group()
