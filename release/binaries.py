"""What a shared library exports and needs, read from ELF or PE."""

from __future__ import annotations

import io
from dataclasses import dataclass

import pefile
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from elftools.elf.sections import SymbolTableSection


@dataclass(frozen=True)
class Linkage:
    machine: str
    exports: set[str]
    libraries: set[str]
    symbol_versions: set[str]  # such as GLIBC_2.17


def read_linkage(library: bytes) -> Linkage:
    return _read_pe(library) if library.startswith(b"MZ") else _read_elf(library)


def _read_elf(library: bytes) -> Linkage:
    elf = ELFFile(io.BytesIO(library))
    found = Linkage(elf["e_machine"], set(), set(), set())
    for section in elf.iter_sections():
        if isinstance(section, DynamicSection):
            needed = section.iter_tags("DT_NEEDED")
            found.libraries.update(vars(tag)["needed"] for tag in needed)
        elif isinstance(section, GNUVerNeedSection):
            for _, versions in section.iter_versions():
                found.symbol_versions.update(version.name for version in versions)
        elif isinstance(section, SymbolTableSection) and section.name == ".dynsym":
            found.exports.update(
                symbol.name
                for symbol in section.iter_symbols()
                if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
            )
    return found


def _read_pe(library: bytes) -> Linkage:
    pe = pefile.PE(data=library)
    imports = pe.DIRECTORY_ENTRY_IMPORT + getattr(pe, "DIRECTORY_ENTRY_DELAY_IMPORT", [])
    return Linkage(
        pefile.MACHINE_TYPE[pe.FILE_HEADER.Machine],
        {(symbol.name or b"(unnamed)").decode() for symbol in pe.DIRECTORY_ENTRY_EXPORT.symbols},
        {entry.dll.decode().lower() for entry in imports},
        set(),
    )
