"""Builds the files of a release. The same commit and tools give the same bytes."""

from __future__ import annotations

import gzip
import io
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

from release import tools
from release.fatbins import Fatbins
from release.platforms import Platform
from release.process import jobs, run
from release.source import Source


def wheel_name(version: str, platform: Platform) -> str:
    return f"oneflash-{version}-py3-none-{platform.wheel_tag}.whl"


def sdk_name(version: str, platform: Platform) -> str:
    return f"oneflash-sdk-{version}-{platform.name}.{'zip' if platform.is_windows else 'tar.gz'}"


def build_wheel(
    source: Source, tree: Path, platform: Platform, fatbins: Fatbins, dist: Path
) -> None:
    settings = {
        "build-dir": tree.parent / platform.name,
        "cmake.toolchain-file": tree / "cmake/zig.cmake",
        "cmake.define.ZIG": tools.zig(),
        "cmake.define.ZIG_TARGET": platform.zig_target,
        "cmake.define.ONEFLASH_FATBINS": fatbins.folder,
        "install.strip": "false",  # the linker has, and this machine's strip knows one target
    }
    environment = {
        "SOURCE_DATE_EPOCH": str(source.epoch),
        "_PYTHON_HOST_PLATFORM": platform.wheel_tag,
        "CMAKE_BUILD_PARALLEL_LEVEL": jobs(),
        **dict.fromkeys(("CFLAGS", "CXXFLAGS", "ASMFLAGS", "LDFLAGS", "CMAKE_ARGS"), ""),
    }
    command = (sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", dist)
    options = [f"--config-setting={key}={value}" for key, value in settings.items()]
    run(*command, *options, cwd=tree, env=environment)


def build_alias_wheels(tree: Path, dist: Path) -> None:
    run(sys.executable, "-B", tree / "python/wheels/alias_wheels.py", dist)


def build_sdk(source: Source, tree: Path, platform: Platform, dist: Path) -> None:
    """The wheel's own header, library and CMake package, with the licence and an example."""
    with zipfile.ZipFile(dist / wheel_name(source.version, platform)) as wheel:
        folders = ("oneflash/include/", "oneflash/lib/")
        files = {name: wheel.read(name) for name in wheel.namelist() if name.startswith(folders)}
    files["oneflash/LICENSE"] = (tree / "LICENSE").read_bytes()
    for path in (tree / "examples/c").iterdir():
        files[f"oneflash/example/{path.name}"] = path.read_bytes()
    path = dist / sdk_name(source.version, platform)
    if platform.is_windows:
        with zipfile.ZipFile(path, "w") as zipped:
            for name, content in sorted(files.items()):
                zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return
    with gzip.GzipFile(path, "wb", mtime=0) as packed, tarfile.open(None, "w", packed) as tar:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), source.epoch
            tar.addfile(entry, io.BytesIO(content))


def manifest(source: Source, fatbins: Fatbins) -> dict[str, object]:
    toolchain = {"nvcc": fatbins.nvcc, "zig": tools.ZIG_VERSION}
    toolchain.update({name: metadata.version(name) for name in ("cmake", "scikit-build-core")})
    return {
        "version": source.version,
        "commit": source.commit,
        "date": source.date,
        "notes": source.notes,
        "toolchain": toolchain,
        "architectures": fatbins.architectures,
        "kernels": len(fatbins.kernels),
        "kernel_filter": fatbins.kernel_filter,
    }
