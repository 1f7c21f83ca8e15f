"""The GPU code, which is compiled once and embedded in every platform's library."""

from __future__ import annotations

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from release import tools
from release.process import ROOT, ReleaseError, jobs, run


@dataclass(frozen=True)
class Fatbins:
    folder: Path
    nvcc: str
    architectures: list[str]
    kernel_filter: str  # not empty in a trial build, which lacks kernels
    kernels: dict[str, list[str]]  # the architectures that each is meant to have

    def path(self, kernel: str) -> Path:
        return self.folder / f"{kernel}.fatbin"


def read(folder: Path) -> Fatbins:
    """`folder` is a CMake build folder, or its kernels folder: see cmake/fatbin_folder.cmake."""
    for kernels in (folder, folder / "kernels"):
        if (kernels / "compiled.json").exists():
            found = json.loads((kernels / "compiled.json").read_text())
            return Fatbins(
                kernels.resolve(),
                found["nvcc"],
                found["architectures"].split(";"),
                found["filter"],
                {name: listed.split(";") for name, listed in found["kernels"].items()},
            )
    raise ReleaseError(f"{folder} has no compiled.json: it must be a finished `make fatbins`")


def compile_into(folder: Path, kernel_filter: str) -> Fatbins:
    """Compiles only what has changed since the last call."""
    options = (
        f"-DONEFLASH_NVCC={tools.nvcc()}",
        "-DONEFLASH_CUDA_ARCHITECTURES=release",
        f"-DONEFLASH_KERNEL_FILTER={kernel_filter}",
    )
    run("cmake", "-S", ROOT, "-B", folder, "-GNinja", *options)
    if subprocess.run(["ninja", "-C", folder, "-j", jobs(), "fatbins"]).returncode:
        raise ReleaseError("the GPU code did not compile")
    return read(folder)
