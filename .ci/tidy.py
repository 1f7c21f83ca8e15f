"""Runs clang-tidy over every C, C++ and CUDA file: tidy.py BUILD [FOLDER...].

clang-tidy spends most of its time in system headers, 5 to 25 seconds for each translation unit.
So the sources of a folder are read as one unit, which takes that folder's .clang-tidy.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# These define a name that another source of their folder defines too.
ALONE = {
    "src/cpu/backward.cpp",
    "src/plan/decode.cpp",
    "src/plan/mma.cpp",
    "src/plan/simt.cpp",
    "tests/emulator/abi.cpp",
}
# A record of the first release, which may not be edited.
EXEMPT = "tests/abi/"

C = ["-xc", "-std=c11", "-Iinclude"]
# oneflash.h is C, and is checked as such.
CXX = [
    "-xc++",
    "-std=c++20",
    "-isysteminclude",
    "-Isrc",
    "-DONEFLASH_BUILDING",
    '-DONEFLASH_VERSION=""',
]
EMULATED = [
    "-Itests/emulator",  # first, so that its kernels/ptx takes the place of the real one
    *CXX,
    "-march=haswell",
    '-DOF_HOST_LIBRARY=""',
    "-DOF_LEAST_ARCHITECTURE=90",
    "-DOF_GREATEST_ARCHITECTURE=90",
    "-DOF_PROBED_ARCHITECTURE=90",
]
AMX = [*CXX, "-march=cooperlake", "-DONEFLASH_ISA=amx"]
CUDA = ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_86", "-nocudainc", "-nocudalib"]


@dataclass
class Unit:
    folder: str
    text: str
    flags: Sequence[str]


def includes(*files: str) -> str:
    return "".join(f'#include "{ROOT / file}"  // NOLINT(*-include)\n' for file in files)


def flags_for(source: str) -> Sequence[str]:
    if source.endswith(".c"):
        return C
    if source.startswith("tests/emulator/"):
        return EMULATED
    if source == "tests/cpp/amx_model.cpp":
        return AMX
    if source.startswith("src/cpu/simd/"):
        return [*AMX, "-DONEFLASH_AMX_UNIT=AmxUnit"]
    return CXX


def source_units(files: Sequence[str]) -> Iterator[Unit]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for file in files:
        if file.endswith((".c", ".cpp", ".cu")):
            alone = file in ALONE or file.endswith(".c")
            key = (file if alone else os.path.dirname(file), *flags_for(file))
            groups.setdefault(key, []).append(file)
    for group in groups.values():
        yield Unit(os.path.dirname(group[0]), includes(*group), flags_for(group[0]))


def kernel_unit(build: Path) -> Unit:
    """One instantiation of each kernel, from the sources that CMake writes for the manifest."""
    chosen: dict[str, str] = {}
    headers = set()
    # Of a kernel's rows, the one with the longest name has the most options.
    for source in sorted(build.glob("kernels/*.cu"), key=lambda path: (len(path.name), path.name)):
        text = source.read_text()
        chosen[re.findall(r"using Kernel = ([\w:]+)", text)[0]] = text
        headers.update(re.findall(r"#include .*\n", text))
    rows = "".join(f"namespace row{n} {{\n{text}}}\n" for n, text in enumerate(chosen.values()))
    generated = f"// NOLINTBEGIN\n{rows}// NOLINTEND\n"
    return Unit("src/kernels", "".join(sorted(headers)) + generated, EMULATED)


def all_units(files: Sequence[str], build: Path) -> list[Unit]:
    ptx = [file for file in files if file.startswith("src/kernels/ptx/")]
    return [
        kernel_unit(build),
        Unit("src/kernels/ptx", includes(".ci/cuda_builtins.h", *ptx), [*CXX, *CUDA]),
        Unit("src/cpu/simd", includes("src/cpu/simd/kernels.cpp"), [*CXX, "-DONEFLASH_ISA=plain"]),
        *source_units(files),
    ]


def check(unit: Unit) -> tuple[bool, set[Path]]:
    """Prints the unit's findings. Returns whether there were none, and the files that it read."""
    with tempfile.TemporaryDirectory() as scratch:
        # The overlay makes the unit seem to lie in its folder.
        seeming = str(ROOT / unit.folder / "all.cpp")
        real, overlay = Path(scratch, "all.cpp"), Path(scratch, "overlay.json")
        real.write_text(unit.text)
        entry = {"type": "file", "name": seeming, "external-contents": str(real)}
        overlay.write_text(json.dumps({"version": 0, "roots": [entry]}))
        command = ["clang-tidy", "--quiet", f"--vfsoverlay={overlay}", seeming, "--", "-H"]
        result = subprocess.run([*command, *unit.flags], cwd=ROOT, capture_output=True, text=True)
    opened = re.compile(r"^\.+ (.*)\n", re.MULTILINE)
    if result.returncode != 0:
        print(result.stdout or opened.sub("", result.stderr), flush=True)
    return result.returncode == 0, {
        (ROOT / path).resolve() for path in opened.findall(result.stderr)
    }


def main(build: str, *folders: str) -> int:
    patterns = ["*.h", "*.c", "*.cpp", "*.cuh", "*.cu", f":!{EXEMPT}"]
    files = subprocess.check_output(["git", "ls-files", *patterns], cwd=ROOT, text=True).split()
    units = all_units(files, Path(build).resolve())
    if folders:
        units = [unit for unit in units if Path(unit.folder) in map(Path, folders)]
        if not units:
            sys.exit(f"There are no sources in {' or '.join(folders)}.")
    with ThreadPoolExecutor(int(os.environ.get("JOBS", os.cpu_count() or 1))) as pool:
        results = list(pool.map(check, units))
    read = set().union(*(paths for _, paths in results))
    missed = [] if folders else [file for file in files if ROOT / file not in read]
    for file in missed:
        print(f"{file}: nothing includes it, so it was not checked")
    return 0 if all(clean for clean, _ in results) and not missed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
