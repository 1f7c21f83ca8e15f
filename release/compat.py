"""Tests one wheel against many Pythons, torches and JAXes. It also runs on Windows and on Arm."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from release import tools
from release.platforms import ARM, LINUX, PLATFORMS, WINDOWS, Platform
from release.process import ROOT, ReleaseError, run, step

LEAST_PYTHON_MINOR = 9
LEAST_TORCH, LEAST_JAX = Version("2.4"), Version("0.7")
RUNNERS = {LINUX: "ubuntu-24.04", ARM: "ubuntu-24.04-arm", WINDOWS: "windows-2022"}
# What meets Python or torch. The kernels' own tests gain nothing from another version of either.
TESTS = (
    *(f"tests/test_{subject}.py" for subject in ("dense", "sdpa", "derivatives")),
    *(f"tests/dropin/test_{subject}.py" for subject in ("functions", "names")),
)
COMPILER_TESTS = "tests/test_torch.py"  # run whole, since any route may trip an old compiler
JAX_TESTS = ("tests/test_jax.py", "tests/test_jax_sharding.py")
TEST_PACKAGES = ("pytest", "pytest-timeout", "pytest-xdist", "setuptools")

Cell = tuple[str, str]  # a Python, and a torch or a JAX: ("3.12", "2.8"), ("3.12", "jax0.7")


def _series(package: str, least: Version, python: str, platform: Platform) -> list[str]:
    """Those that the package index has a wheel of."""
    tags = [platform.wheel_tag]
    if not platform.is_windows:
        tags += [
            platform.wheel_tag.replace("_2_17_", name)
            for name in ("_2_28_", "_2_27_", "2014_", "1_")
        ]
    options = ("--only-binary=:all:", f"--python-version={python}")
    command = (sys.executable, "-m", "pip", "index", "versions", package, "--json", *options)
    try:
        reply = json.loads(run(*command, *(f"--platform={tag}" for tag in tags)))
    except ReleaseError as error:
        if "No matching distribution" in str(error):
            return []
        raise
    series = {Version(text).release[:2] for text in reply["versions"] if Version(text) >= least}
    return [f"{major}.{minor}" for major, minor in sorted(series)]


def all_cells(platform: Platform) -> list[Cell]:
    """Every pair that exists, up to the first Python that no torch supports."""
    cells: list[Cell] = []
    minor = LEAST_PYTHON_MINOR
    while series := _series("torch", LEAST_TORCH, f"3.{minor}", platform):
        series += [f"jax{each}" for each in _series("jaxlib", LEAST_JAX, f"3.{minor}", platform)]
        cells += [(f"3.{minor}", each) for each in series]
        minor += 1
    if not cells:
        raise ReleaseError(f"the package index lists no torch for {platform.name}")
    return cells


def covering(cells: list[Cell]) -> list[Cell]:
    """A few cells that between them have every Python, every torch and every JAX."""
    chosen: list[Cell] = []
    for new_versions in (2, 1):
        for cell in cells:
            seen = (any(cell[axis] == other[axis] for other in chosen) for axis in (0, 1))
            if 2 - sum(seen) == new_versions:
                chosen.append(cell)
    return chosen


def matrix() -> list[dict[str, str]]:
    """For GitHub Actions, which allows 256 jobs: one for each torch or JAX on each platform."""
    jobs: dict[tuple[str, str], list[str]] = {}
    for platform in PLATFORMS:
        for python, torch in all_cells(platform):
            jobs.setdefault((RUNNERS[platform], torch), []).append(f"{python}:{torch}")
    return [{"runner": runner, "cells": " ".join(cells)} for (runner, _), cells in jobs.items()]


def parse_cell(text: str) -> Cell:
    if not (match := re.fullmatch(r"(\d+\.\d+):((?:jax)?\d+\.\d+)", text)):
        raise ReleaseError(
            f"a cell is {text!r}, but must be such as 3.12:2.8 for torch, or 3.12:jax0.7"
        )
    return match[1], match[2]


def _framework(text: str) -> tuple[str, Version]:
    """Of a cell's second half."""
    return "jax" if text.startswith("jax") else "torch", Version(text.removeprefix("jax"))


def wheel_for_this_machine(dist: Path) -> tuple[Path, Platform]:
    for wheel in dist.glob("oneflash-*.whl"):
        if parse_wheel_filename(wheel.name)[3] & set(sys_tags()):
            for platform in PLATFORMS:
                if wheel.stem.endswith(platform.wheel_tag):
                    return wheel.resolve(), platform
    raise ReleaseError(f"{dist} has no release wheel for this machine: run `make release` first")


def _python_for_uv(version: str, platform: Platform) -> str:
    """From conda-forge, like the release's other tools. Without micromamba, uv fetches one."""
    if platform is LINUX and shutil.which("micromamba"):
        return str(tools.Tool(f"python{version}", "bin/python", (f"python={version}",)).path())
    return version


def _test_cell(wheel: Path, platform: Platform, cell: Cell, work: Path) -> str:
    """Returns pytest's summary."""
    uv = (sys.executable, "-m", "uv")
    with tempfile.TemporaryDirectory(dir=work) as folder:
        run(*uv, "venv", "--no-project", "--python", _python_for_uv(cell[0], platform), folder)
        python = Path(folder, "Scripts/python.exe" if os.name == "nt" else "bin/python")
        name, version = _framework(cell[1])
        packages = (f"{name}=={version}.*", "torch", *TEST_PACKAGES)  # the reference needs torch
        run(*uv, "pip", "install", "--python", python, wheel, *packages)
        run(python, "-m", "oneflash", "doctor", cwd=ROOT)
        # Inductor needs a C++ compiler, which a user of the wheel does not.
        pytest = (python, "-m", "pytest", "-q", "-k", "not inductor")
        tests = JAX_TESTS if name == "jax" else TESTS
        reports = [run(*pytest, "--sample=0", "-m", "not large", *tests, cwd=ROOT)]
        if name == "torch":
            reports.append(run(*pytest, COMPILER_TESTS, cwd=ROOT))
        return "; ".join(report.strip().splitlines()[-1] for report in reports)


def test(dist: Path, cells: list[Cell], results: Path) -> None:
    """Writes one JSON file for each cell into `results`."""
    wheel, platform = wheel_for_this_machine(dist)
    results.mkdir(parents=True, exist_ok=True)
    failed = []
    for python, torch in cells or covering(all_cells(platform)):
        passed = True
        with step("Python {}, {} {}".format(python, *_framework(torch))):
            try:
                print(f"  {_test_cell(wheel, platform, (python, torch), results.resolve())}")
            except ReleaseError as error:
                print(error)
                passed = False
                failed.append(f"{python}:{torch}")
        result = {"wheel": wheel.name, "python": python, "torch": torch, "passed": passed}
        (results / f"{platform.name}-{python}-{torch}.json").write_text(json.dumps(result))
    if failed:
        raise ReleaseError(f"these cells failed: {' '.join(failed)}")


def table(results: Path) -> str:
    """Markdown, with a table for each wheel."""
    wheels: dict[str, dict[Cell, str]] = {}
    for path in sorted(results.rglob("*.json")):
        result = json.loads(path.read_text())
        verdict = "passed" if result["passed"] else "**failed**"
        wheels.setdefault(result["wheel"], {})[result["python"], result["torch"]] = verdict
    if not wheels:
        raise ReleaseError(f"{results} holds no results")
    lines = ["# Compatibility", "", "An empty cell was not run."]
    for wheel, cells in wheels.items():
        pythons, frameworks = (sorted(set(axis), key=_framework) for axis in zip(*cells))
        rows = [["", *(f"Python {python}" for python in pythons)], ["---"] * (len(pythons) + 1)]
        for each in frameworks:
            label = "{} {}".format(*_framework(each))
            rows.append([label, *(cells.get((python, each), "") for python in pythons)])
        lines += ["", f"## `{wheel}`", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"
