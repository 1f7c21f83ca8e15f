"""python -m release: the steps behind `make release` and the workflows."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from release import build, catalogue, compat, fatbins, publish, site
from release.folders import replacing
from release.process import ReleaseError

_LOCAL_URL = "http://localhost:8000"
# A developer's shell may set these, and the tests would then try something other than the wheel.
_OVERRIDES = ("PYTHONPATH", "ONEFLASH_LIBRARY", "ONEFLASH_BACKEND", "ONEFLASH_CUDA_DRIVER")


def _path(text: str) -> Path:
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m release", description=__doc__)
    parser.add_argument("--dist", type=_path, default="dist", help="the release's folder")
    parser.add_argument("--work", type=_path, default="build-release", help="for everything else")
    verbs = parser.add_subparsers(dest="verb", required=True)
    gpu = verbs.add_parser("fatbins", help="compile the GPU code into WORK/gpu")
    whole = verbs.add_parser("build", help="build, verify and test a release")
    again = verbs.add_parser("reproduce", help="build it again, and compare the bytes")
    suite = verbs.add_parser("suite", help="run the numerical tests under Wine and qemu")
    verbs.add_parser("publish", help="upload it to GitHub")
    pages = verbs.add_parser("site", help="write the site of several releases")
    cells = verbs.add_parser("compat", help="test the wheel with other Pythons, torches and JAXes")
    verbs.add_parser("matrix", help="print every cell that exists, as JSON")
    verbs.add_parser("table", help="print the results of compat, as Markdown")
    for verb in (gpu, whole):
        verb.add_argument("--kernels", default="", help="for a trial: only the kernels that match")
    for verb in (whole, again):
        verb.add_argument("--fatbins", type=_path, help="use the GPU code in this folder")
    for verb in (whole, pages):
        verb.add_argument("--url", default=_LOCAL_URL, help="where the site will be served")
    suite.add_argument("--system", choices=("Windows", "Arm"), help="default: both")
    pages.add_argument("folder", type=_path, help="where to write it")
    pages.add_argument("releases", type=_path, nargs="*", help="folders made by build")
    pages.add_argument("--github", action="store_true", help="list the repository's releases")
    cells.add_argument(
        "cells", nargs="*", metavar="PYTHON:[jax]VERSION", help="default: each version once"
    )
    return parser


def _write_site(arguments: argparse.Namespace) -> None:
    releases = [catalogue.from_folder(folder) for folder in arguments.releases]
    releases += catalogue.from_github() if arguments.github else []
    with replacing(arguments.folder) as staged:
        site.write(releases, arguments.url, staged)


def main(words: list[str]) -> None:
    arguments = _parser().parse_args(words)
    verb, dist, work = arguments.verb, arguments.dist, arguments.work
    if verb == "fatbins":
        print(fatbins.compile_into(work / "gpu", arguments.kernels).folder)
    elif verb == "build":
        build.release(dist, work, arguments.fatbins, arguments.kernels, arguments.url)
    elif verb == "reproduce":
        build.reproduce(dist, work, arguments.fatbins)
    elif verb == "suite":
        build.try_installed(dist, f"test_suite and {arguments.system or 'test_suite'}")
    elif verb == "publish":
        publish.publish(dist)
    elif verb == "site":
        _write_site(arguments)
    elif verb == "compat":
        compat.test(dist, [*map(compat.parse_cell, arguments.cells)], work / "compat")
    elif verb == "matrix":
        print(json.dumps(compat.matrix()))
    else:
        print(compat.table(work / "compat"), end="")


if __name__ == "__main__":
    # The pinned cmake and ninja lie beside this Python.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for variable in _OVERRIDES:
        os.environ.pop(variable, None)
    try:
        main(sys.argv[1:])
    except ReleaseError as error:
        sys.exit(f"error: {error}")
