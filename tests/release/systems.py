"""Runs programs where each wheel belongs: natively, under qemu or under Wine."""

import sys
from pathlib import PureWindowsPath

import pytest

from release import artifacts, inventory, tools
from release.platforms import ARM, LINUX, WINDOWS
from release.process import run

NUMPY = "numpy==2.2.6"


class Linux:
    platform = LINUX
    driver = "libcuda.so.1"
    library_path = "LD_LIBRARY_PATH"
    launcher = ()
    packages_for = ("x86_64-manylinux_2_28", "{}.{}".format(*sys.version_info))

    def __init__(self, folder):
        """pip installs under `folder`, so that the interpreter stays as it was."""
        self.folder = folder
        self.environment = {"PYTHONUSERBASE": self.path(folder), "PYTHONDONTWRITEBYTECODE": ""}
        self.prepare()
        self.use(NUMPY)

    def prepare(self):
        run(sys.executable, "-m", "venv", self.folder)
        self.interpreter, self.install_options = self.folder / "bin/python", ()

    def use(self, *requirements):
        folder = tools.python_packages(requirements, *self.packages_for)
        self.environment["PYTHONPATH"] = self.path(folder)

    def path(self, path):
        return str(path)

    def run(self, *command, libraries=None, **variables):
        if libraries:
            variables[self.library_path] = self.search_path(libraries)
        environment = {**self.environment, **variables}
        return run(*self.launcher, *command, env=environment, cwd=self.folder)

    def search_path(self, folder):
        return self.path(folder)

    def python(self, *words, **options):
        return self.run(self.interpreter, *words, **options)

    def install(self, dist):
        wheel = dist / artifacts.wheel_name(inventory.read_manifest(dist)["version"], self.platform)
        options = ("--isolated", "--no-index", "--no-deps", "--no-compile", *self.install_options)
        self.python("-m", "pip", "install", *options, self.path(wheel))


class Arm(Linux):
    platform = ARM
    launcher = ("qemu-aarch64", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu")
    packages_for = ("aarch64-manylinux_2_28", tools.PYTHON_VERSION)

    def prepare(self):
        self.interpreter, self.install_options = tools.ARM_PYTHON.path(), ("--user",)


class Windows(Linux):
    platform = WINDOWS
    driver = "nvcuda.dll"
    library_path = "WINEPATH"
    launcher = ("wine",)
    packages_for = ("x86_64-pc-windows-msvc", tools.PYTHON_VERSION)

    def prepare(self):
        self.interpreter, self.install_options = tools.WINDOWS_PYTHON.path(), ("--user",)
        self.environment.update(
            WINEPREFIX=str(tools.folder() / "wine"),
            WINEDEBUG="-all",
            WINEPATH=self.path(self.interpreter.parent / "Library/bin"),
            # Wine 8's own wbemprox crashes Python, and its ucrtbase lacks functions for NumPy.
            WINEDLLOVERRIDES="mscoree,mshtml,wbemprox,winedbg.exe=;ucrtbase=n,b",
            KMP_AFFINITY="disabled",  # torch's OpenMP would ask for NUMA nodes, which Wine lacks
        )
        self.run("winecfg", "-v", "win10")

    def path(self, path):
        return str(PureWindowsPath("Z:", path))

    def search_path(self, folder):
        return f"{self.path(folder)};{self.environment['WINEPATH']}"


def each(*kinds):
    """pytest's parameters. A system's tests stay in one worker, which then sets it up just once."""
    return [
        pytest.param(kind, id=kind.__name__, marks=pytest.mark.xdist_group(kind.__name__))
        for kind in kinds
    ]
