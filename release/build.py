"""A whole release, step by step."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from release import artifacts, catalogue, fatbins, inventory, site, source, tools, verify
from release.folders import replacing
from release.platforms import PLATFORMS
from release.process import ROOT, ReleaseError, step


def _build_files(commit: source.Source, gpu_code: fatbins.Fatbins, work: Path, dist: Path) -> Path:
    """Returns the source tree that they were built from."""
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    with step("sdist and alias wheels"):
        tree = source.build_sdist(commit, work, dist)
        artifacts.build_alias_wheels(tree, dist)
    for platform in PLATFORMS:
        with step(f"Wheel and SDK for {platform.name}"):
            artifacts.build_wheel(commit, tree, platform, gpu_code, dist)
            artifacts.build_sdk(commit, tree, platform, dist)
    inventory.seal(dist, artifacts.manifest(commit, gpu_code))
    return tree


def try_installed(dist: Path, selection: str) -> None:
    """Runs those of the tests marked `release` that pytest's -k would choose."""
    tests = ROOT / "tests/release"
    alone = ("--confcutdir", str(tests))  # the suite's conftest needs torch
    chosen = ("-m", "release", "-k", selection, "-n", "auto", "--maxprocesses", "3", "-q")
    command = [sys.executable, "-m", "pytest", *alone, *chosen, str(tests)]
    if subprocess.run(command, env={**os.environ, "ONEFLASH_DIST": str(dist)}, cwd=ROOT).returncode:
        raise ReleaseError(f"the files in {dist} failed their tests")


def release(dist: Path, work: Path, given: Path | None, kernel_filter: str, url: str) -> None:
    """`given` is a folder of fatbins to use as they are. `dist` changes only if all goes well."""
    catalogue.clean_url("the site's URL", url)
    commit = source.identify(ROOT)
    tools.require_system_programs()
    with step("Tools"):
        for tool in tools.ALL:
            tool.prefix()
    with step("GPU code"):
        gpu_code = (
            fatbins.read(given) if given else fatbins.compile_into(work / "gpu", kernel_filter)
        )
        verify.verify_fatbins(gpu_code)
    with replacing(dist) as staged:
        tree = _build_files(commit, gpu_code, work / "host", staged)
        with step("Verification"):
            verify.verify_files(staged, tree, gpu_code)
        with step("Site"):
            site.write([catalogue.from_folder(staged)], url, staged / "site")
        with step("Installing and running, natively, under Wine and under qemu"):
            try_installed(staged, "not test_suite")
    for path in inventory.checked_files(dist):
        print(f"{path.stat().st_size / 1e6:6.1f} MB  {path}")
    if gpu_code.kernel_filter:
        print(f"This is a trial build, with only the kernels that match {gpu_code.kernel_filter}.")


def reproduce(dist: Path, work: Path, given: Path | None) -> None:
    """Builds the commit again in other folders, and compares the result with `dist`."""
    first = {path.name: inventory.sha256(path) for path in inventory.checked_files(dist)}
    commit, again = source.identify(ROOT), work / "again"
    shutil.rmtree(again, ignore_errors=True)
    (again / "dist").mkdir(parents=True)
    kernel_filter = inventory.read_manifest(dist)["kernel_filter"]
    gpu_code = fatbins.read(given) if given else fatbins.compile_into(again / "gpu", kernel_filter)
    _build_files(commit, gpu_code, again / "host", again / "dist")
    second = {path.name: inventory.sha256(path) for path in (again / "dist").iterdir()}
    if differing := sorted({name for name, _ in first.items() ^ second.items()}):
        raise ReleaseError(f"{dist} and {again / 'dist'} differ in {', '.join(differing)}")
    print(f"All {len(first)} files have the same bytes.")
