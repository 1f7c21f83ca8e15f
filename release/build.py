"""A whole release, step by step."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path

from release import artifacts, catalogue, fatbins, site, source, tools, verify
from release.folders import replacing
from release.platforms import PLATFORMS
from release.process import ROOT, ReleaseError, run, step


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
    artifacts.write_manifest(commit, gpu_code, dist)
    return tree


def _try_installed(dist: Path) -> None:
    tests = ROOT / "tests/release"
    options = ("--confcutdir", tests, "-m", "release", "-q")  # the suite's conftest needs torch
    run(sys.executable, "-m", "pytest", *options, tests, env={"ONEFLASH_DIST": str(dist)}, cwd=ROOT)


def release(dist: Path, work: Path, given: Path | None, kernel_filter: str, url: str) -> None:
    """`given` is a folder of fatbins to use as they are. `dist` changes only if all goes well."""
    catalogue.clean_url("the site's URL", url)
    commit = source.identify(ROOT)
    tools.require_system_programs()
    with step("Tools"):
        tools.zig()
        for tool in (tools.CUDA, tools.WINDOWS_PYTHON, tools.ARM_PYTHON):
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
            _try_installed(staged)
    for path in artifacts.checked_files(dist):
        print(f"{path.stat().st_size / 1e6:6.1f} MB  {path}")
    if gpu_code.kernel_filter:
        print(f"This is a trial build, with only the kernels that match {gpu_code.kernel_filter}.")


def reproduce(dist: Path, work: Path, given: Path | None) -> None:
    """Builds the commit again in other folders, and compares the result with `dist`."""
    first = {path.name: artifacts.sha256(path) for path in artifacts.checked_files(dist)}
    commit, again = source.identify(ROOT), work / "again"
    shutil.rmtree(again, ignore_errors=True)
    (again / "dist").mkdir(parents=True)
    gpu_code = fatbins.read(given) if given else fatbins.compile_into(again / "gpu", "")
    _build_files(commit, gpu_code, again / "host", again / "dist")
    second = {path.name: artifacts.sha256(path) for path in (again / "dist").iterdir()}
    if differing := sorted({name for name, _ in first.items() ^ second.items()}):
        raise ReleaseError(f"{dist} and {again / 'dist'} differ in {', '.join(differing)}")
    print(f"All {len(first)} files have the same bytes.")
