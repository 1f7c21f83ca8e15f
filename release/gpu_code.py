"""Checks of what is inside a fatbin. Each yields the faults that it finds."""

from __future__ import annotations

import itertools
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from release import tools
from release.process import run

# After 16 bytes, a fatbin is a row of images, each with this at the start of its own header.
_IMAGE = struct.Struct("<4xIQ12xI8xQ")  # header bytes, payload bytes, architecture, flags
_LZ4 = 0x2000
_PLAIN = re.compile(r"(mma|decode)_(?!.*(mla|options|bias|indices|tangents)).*")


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


def spill_faults(fatbin: Path) -> Iterator[str]:
    """Hopper's own kernels may not spill at all, which every build checks."""
    if not _PLAIN.fullmatch(fatbin.stem):
        return
    if re.search(r"STACK:[1-9]", _cuobjdump("--dump-resource-usage", fatbin)):  # far quicker
        for architecture, count in spills_in_loops(fatbin).items():
            if count:
                yield f"uses local memory {count} times in its main loop on sm_{architecture}"


def _loops(instructions: dict[int, str]) -> Iterator[set[int]]:
    """The addresses of each outermost loop, with the rare paths that leave it and come back."""
    following = defaultdict(list)
    preceding = defaultdict(list)
    for (address, text), after in itertools.zip_longest(instructions.items(), [*instructions][1:]):
        targets = [int(target, 16) for target in re.findall(r"\bBRA\b.*(0x\w+)", text)]
        if after is not None and not re.fullmatch(r"BRA 0x\w+|EXIT|RET.*", text):
            targets.append(after)
        for target in targets:
            following[address].append(target)
            preceding[target].append(address)

    def reached(start: int, edges: dict[int, list[int]]) -> set[int]:
        found, pending = {start}, [start]
        while pending:
            pending += (new := set(edges[pending.pop()]) - found)
            found |= new
        return found

    seen: set[int] = set()
    for address in instructions:
        if address not in seen and any(source > address for source in preceding[address]):
            loop = reached(address, following) & reached(address, preceding)
            seen |= loop
            yield loop


def spills_in_loops(fatbin: Path) -> dict[str, int]:
    """For each architecture, the instructions for local memory in loops that multiply."""
    counts = {}
    parts = re.split(r"code for sm_(\w+)", _cuobjdump("--dump-sass", fatbin))
    for architecture, listing in zip(parts[1::2], parts[2::2]):
        found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+\{?\s*([^;/]*?)\s*[;/]", listing)
        instructions = {int(address, 16): text for address, text in found}
        bodies = (" ".join(instructions[each] for each in loop) for loop in _loops(instructions))
        counts[architecture] = sum(
            len(re.findall(r"\b(LDL|STL)\b", body))
            for body in bodies
            if re.search(r"\b(HMMA|FFMA)\b", body)
        )
    return counts
