"""Checks of what is inside a fatbin. Each yields the faults that it finds."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path

from release import tools
from release.process import run

# After 16 bytes, a fatbin is a row of images, each with this at the start of its own header.
_IMAGE = struct.Struct("<4xIQ12xI8xQ")  # header bytes, payload bytes, architecture, flags
_LZ4 = 0x2000


def _cuobjdump(*arguments: str | Path) -> str:
    programs = tools.CUDA.prefix() / "bin"
    return run(programs / "cuobjdump", *arguments, env={"NVDISASM_PATH": str(programs)})


def architectures(fatbin: Path) -> set[str]:
    listing = _cuobjdump("--list-elf", "--list-ptx", fatbin)
    found = re.findall(r"\.sm_(\d+)a?\.(cubin|ptx)$", listing, re.MULTILINE)
    return {number + "-ptx" * (kind == "ptx") for number, kind in found}


def compression_faults(fatbin: Path) -> Iterator[str]:
    """Zstandard, which nvcc 13 takes, needs a driver for CUDA 12.4. We promise those for 12.0."""
    content, place = fatbin.read_bytes(), 16
    while place < len(content):
        header_bytes, payload_bytes, architecture, flags = _IMAGE.unpack_from(content, place)
        if not flags & _LZ4:
            yield f"has code for sm_{architecture} that is not compressed with LZ4"
        place += max(header_bytes, _IMAGE.size) + payload_bytes


def cache_hint_faults(fatbin: Path) -> Iterator[str]:
    """ptxas has lost cp.async's cache policy: the copy then traps on an odd descriptor register."""
    if "createpolicy" in _cuobjdump("--dump-ptx", fatbin):
        yield "has a cache policy in its PTX, which a driver may miscompile"
    if fatbin.name.startswith("decode"):  # no other has one, and disassembling all takes too long
        machine_code = _cuobjdump("--dump-sass", fatbin)
        if found := re.search(r"LDGSTS[^;]*desc\[UR\d*[13579]\][^;]*", machine_code):
            yield f"has a miscompiled copy: {found[0].strip()}"
