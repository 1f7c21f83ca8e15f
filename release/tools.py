"""The pinned tools, installed from conda-forge on first use.

They go under ONEFLASH_TOOLS, or else .tools. ONEFLASH_TOOL_<NAME> points to an existing one.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from release.folders import replacing
from release.process import ROOT, ReleaseError, run

NVCC_VERSION = "12.9.86"
ZIG_VERSION = "0.15.2"
PYTHON_VERSION = "3.13"  # of the Windows and Arm interpreters that try the wheels


def folder() -> Path:
    return Path(os.environ.get("ONEFLASH_TOOLS") or ROOT / ".tools").resolve()


@dataclass(frozen=True)
class Tool:
    name: str
    program: str
    packages: tuple[str, ...]
    platform: str = "linux-64"

    def prefix(self) -> Path:
        variable = f"ONEFLASH_TOOL_{self.name.upper()}"
        if given := os.environ.get(variable):
            if not Path(given, self.program).exists():
                raise ReleaseError(f"{variable} is {given!r}, but must hold {self.program}")
            return Path(given).resolve()
        prefix = folder() / self.name
        receipt, wanted = prefix / "oneflash-packages.txt", "\n".join(self.packages)
        if not receipt.exists() or receipt.read_text() != wanted:
            shutil.rmtree(prefix, ignore_errors=True)  # of other pins, or of a broken install
            channel = ("--override-channels", "--channel", "conda-forge")
            target = ("--prefix", prefix, "--platform", self.platform)
            # Another platform's packages ask for a system that this machine is not.
            system = {"CONDA_OVERRIDE_WIN": "10", "CONDA_OVERRIDE_GLIBC": "2.28"}
            run("micromamba", "create", "--yes", *channel, *target, *self.packages, env=system)
            receipt.write_text(wanted)
        return prefix

    def path(self) -> Path:
        return self.prefix() / self.program


CUDA = Tool(
    "cuda",
    "bin/nvcc",
    (
        f"cuda-nvcc-tools={NVCC_VERSION}",
        f"cuda-nvcc-dev_linux-64={NVCC_VERSION}",
        "cuda-cudart-dev_linux-64=12.9.79",
        "cuda-cuobjdump=12.9.82",
        "cuda-nvdisasm=12.9.88",
    ),
)
ZIG = Tool("zig", "bin/zig", (f"zig={ZIG_VERSION}",))
_PYTHON = (f"python={PYTHON_VERSION}", "pip")
WINDOWS_PYTHON = Tool("windows_python", "python.exe", _PYTHON, "win-64")
ARM_PYTHON = Tool("arm_python", f"bin/python{PYTHON_VERSION}", _PYTHON, "linux-aarch64")
# PyPI's torch for Linux would bring 4 GB of CUDA libraries.
TORCH_PYTHON = Tool("torch_python", "bin/python", (*_PYTHON, "pytorch=2.10.0=cpu_*"))
ACTIONLINT = Tool("actionlint", "bin/actionlint", ("actionlint=1.7",))
ALL = (CUDA, ZIG, WINDOWS_PYTHON, ARM_PYTHON, TORCH_PYTHON, ACTIONLINT)


def zig() -> Path:
    """zig compiles its C++ runtime for each target, and keeps that in a cache beside the tools."""
    os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(folder() / "zig-cache"))
    os.environ.setdefault("ZIG_LOCAL_CACHE_DIR", os.environ["ZIG_GLOBAL_CACHE_DIR"])
    program = ZIG.path()
    if (found := run(program, "version").strip()) != ZIG_VERSION:
        raise ReleaseError(f"{program} is zig {found}, but a release takes {ZIG_VERSION}")
    return program


def nvcc() -> Path:
    program = CUDA.path()
    if (found := run(program, "--version").partition(", V")[2].split()[0]) != NVCC_VERSION:
        raise ReleaseError(f"{program} is nvcc {found}, but a release takes {NVCC_VERSION}")
    return program


def require_system_programs() -> None:
    """Refuses before the long build, not after it."""
    programs = ("git", "g++", "wine", "qemu-aarch64", "aarch64-linux-gnu-g++")
    if missing := [program for program in programs if not shutil.which(program)]:
        raise ReleaseError(f"missing: {', '.join(missing)}. Run release/system-packages.sh as root")


def python_packages(requirements: Sequence[str], platform: str, python: str) -> Path:
    """A folder that holds the packages and their dependencies, for a platform as uv names it."""
    digest = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:8]
    target = folder() / "packages" / f"{platform}-{python}-{digest}"
    if not target.exists():
        install = (sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable)
        with replacing(target) as staged:
            where = ("--target", staged, "--python-platform", platform, "--python-version", python)
            run(*install, *where, *requirements)
    return target
