"""Checks that fail a release. Each yields the faults that it finds."""

from __future__ import annotations

import base64
import csv
import hashlib
import re
import sys
import zipfile
from collections.abc import Iterator
from email.parser import BytesParser
from pathlib import Path

from packaging.requirements import Requirement

from release import artifacts, gpu_code, inventory, tools
from release.binaries import Linkage, read_linkage
from release.fatbins import Fatbins
from release.platforms import ARCHITECTURES, PLATFORMS, Platform
from release.process import ReleaseError, run

MAX_WHEEL_BYTES = 40_000_000
MAX_GLIBC = (2, 17)
PRIVATE_EXPORTS = {"oneflash_private_layer"}  # for the Python package of the same release
# Anything else, be it torch, Python, the CUDA runtime or a C++ runtime, would tie the wheel to it.
SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|dl|pthread|rt)\.so\.\d|ld-linux-[\w-]+\.so\.\d|kernel32\.dll|api-ms-win-[\w-]+\.dll"
)


def c_api(header: str) -> set[str]:
    return set(re.findall(r"^ONEFLASH_API\b[^(]*?(\w+)\(", header, re.MULTILINE))


def linkage_faults(found: Linkage, platform: Platform, api: set[str]) -> Iterator[str]:
    if found.machine != platform.machine:
        yield f"is built for {found.machine}, not {platform.machine}"
    yield from (f"does not export {name}" for name in sorted(api - found.exports))
    yield from (f"exports {name}, which is not C API" for name in sorted(found.exports - api))
    for library in sorted(found.libraries):
        if not SYSTEM_LIBRARY.fullmatch(library):
            yield f"links to {library}"
    for version in sorted(found.symbol_versions):
        glibc = re.fullmatch(r"GLIBC_(\d+)\.(\d+)[.\d]*", version)
        if not glibc or (int(glibc[1]), int(glibc[2])) > MAX_GLIBC:
            yield f"needs {version}"


def fatbin_faults(fatbins: Fatbins) -> Iterator[str]:
    if not tools.NVCC_VERSION.startswith(f"{fatbins.nvcc}."):
        yield f"the GPU code is from nvcc {fatbins.nvcc}, but must be from {tools.NVCC_VERSION}"
    for architecture in ARCHITECTURES:
        if not any(architecture in planned for planned in fatbins.kernels.values()):
            yield f"no kernel is compiled for architecture {architecture}"
    for kernel, planned in fatbins.kernels.items():
        # A kernel that uses nothing of Hopper's own has plain sm_90 code.
        wanted = {architecture.removesuffix("a") for architecture in planned}
        for architecture in sorted(wanted - gpu_code.architectures(fatbins.path(kernel))):
            yield f"{kernel}.fatbin lacks architecture {architecture}"


def embedding_faults(library: bytes, fatbins: Fatbins) -> Iterator[str]:
    for kernel in fatbins.kernels:
        if fatbins.path(kernel).read_bytes() not in library:
            yield f"lacks the kernel {kernel}"


def record_faults(wheel: zipfile.ZipFile) -> Iterator[str]:
    (record,) = (name for name in wheel.namelist() if re.fullmatch(r"[^/]+-info/RECORD", name))
    listed = {row[0]: row[1] for row in csv.reader(wheel.read(record).decode().splitlines())}
    for name in sorted({*listed, *wheel.namelist()} - {record}):
        if name not in wheel.namelist():
            yield f"lacks {name}, which RECORD lists"
            continue
        digest = base64.urlsafe_b64encode(hashlib.sha256(wheel.read(name)).digest()).rstrip(b"=")
        if listed.get(name) != f"sha256={digest.decode()}":
            yield f"has {name}, which does not match RECORD"


def content_faults(
    wheel: zipfile.ZipFile, platform: Platform, version: str, tree: Path
) -> Iterator[str]:
    info, names = f"oneflash-{version}.dist-info", set(wheel.namelist())
    sources = (path for path in (tree / "python/oneflash").rglob("*") if path.is_file())
    wanted = {path.relative_to(tree / "python").as_posix() for path in sources}
    wanted = {name for name in wanted if "__pycache__" not in name}
    wanted |= {"oneflash.pth", "oneflash/include/oneflash.h", f"{info}/licenses/LICENSE"}
    yield from (f"lacks {name}" for name in sorted(wanted - names))
    for name in sorted(names - wanted):
        if not name.startswith(("oneflash/lib/", f"{info}/")):
            yield f"has the stray file {name}"
    tags = BytesParser().parsebytes(wheel.read(f"{info}/WHEEL")).get_all("Tag")
    if tags != [f"py3-none-{platform.wheel_tag}"]:
        yield f"is tagged {tags}"
    described = BytesParser().parsebytes(wheel.read(f"{info}/METADATA"))
    for requirement in map(Requirement, described.get_all("Requires-Dist", [])):
        if requirement.name == "torch" and "extra" not in str(requirement.marker):
            yield "depends on torch, which installing it must never change"


def _wheel_faults(
    path: Path, platform: Platform, version: str, tree: Path, fatbins: Fatbins
) -> Iterator[str]:
    if path.stat().st_size > MAX_WHEEL_BYTES:
        yield f"has {path.stat().st_size} bytes, but may have {MAX_WHEEL_BYTES}"
    with zipfile.ZipFile(path) as wheel:
        yield from content_faults(wheel, platform, version, tree)
        library = wheel.read(platform.library)
    api = c_api((tree / "include/oneflash.h").read_text()) | PRIVATE_EXPORTS
    yield from linkage_faults(read_linkage(library), platform, api)
    yield from embedding_faults(library, fatbins)
    if not platform.is_windows:
        report = " ".join(run(sys.executable, "-m", "auditwheel", "show", path).split())
        verdict = re.search(r'following platform tag: "manylinux_(\d+)_(\d+)_', report)
        if not verdict or (int(verdict[1]), int(verdict[2])) > MAX_GLIBC:
            yield f"fails auditwheel: {report}"


def _refuse(faults: list[str]) -> None:
    if faults:
        raise ReleaseError("verification failed:\n" + "\n".join(faults))


def verify_fatbins(fatbins: Fatbins) -> None:
    faults = list(fatbin_faults(fatbins))
    for path in map(fatbins.path, fatbins.kernels):
        for check in gpu_code.compression_faults, gpu_code.cache_hint_faults, gpu_code.spill_faults:
            faults += [f"{path.name} {fault}" for fault in check(path)]
    _refuse(faults)


def verify_files(dist: Path, tree: Path, fatbins: Fatbins) -> None:
    version = inventory.read_manifest(dist)["version"]
    faults = []
    for platform in PLATFORMS:
        path = dist / artifacts.wheel_name(version, platform)
        found = _wheel_faults(path, platform, version, tree, fatbins)
        faults += [f"{path.name} {fault}" for fault in found]
    wheels = sorted(dist.glob("*.whl"))
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            faults += [f"{path.name} {fault}" for fault in record_faults(wheel)]
    _refuse(faults)
    sdist = dist / f"oneflash-{version}.tar.gz"
    run(sys.executable, "-m", "twine", "check", "--strict", sdist, *wheels)
