"""Builds the alias wheels: python alias_wheels.py FOLDER

They hold no code. `flash_attn` lets uv and lock files see a requirement on flash-attn as met.
`flash_attn_3` and `flash_attn_4` put oneflash's FA3 and FA4 names on the path.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import zipfile
from pathlib import Path

ALIASES = Path(__file__).resolve().parents[1] / "oneflash" / "_aliases"
# A .pth file's path is relative, so it must land beside oneflash, in platlib.
WHEEL = b"Wheel-Version: 1.0\nGenerator: oneflash\nRoot-Is-Purelib: false\nTag: py3-none-any\n"
# Without a pin an installer takes the highest version on offer, and the original has post-releases.
OUTBIDDING = ".post99"


def write_wheel(wheel: Path, info: str, files: dict[str, bytes]) -> None:
    """`info` is the name of the wheel's own .dist-info folder, whose RECORD is made here."""
    files = {name: content for name, content in files.items() if name != f"{info}/RECORD"}
    record = ""
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        record += f"{name},sha256={digest},{len(content)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)  # dated 1980, so that every build has the same bytes
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def build(alias: str, extra_files: dict[str, bytes], folder: Path, suffix: str = "") -> Path:
    (info,) = (ALIASES / alias).glob("*.dist-info")
    name, version = f"{info.stem}{suffix}.dist-info", f"Version: {info.stem.partition('-')[2]}"
    metadata = {
        f"{name}/{path.name}": path.read_bytes().replace(
            version.encode(), f"{version}{suffix}".encode()
        )
        for path in sorted(info.iterdir())
    }
    wheel = folder / f"{info.stem}{suffix}-py3-none-any.whl"
    write_wheel(wheel, name, {**extra_files, **metadata, f"{name}/WHEEL": WHEEL})
    return wheel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for suffix in ("", OUTBIDDING):
        print(build("fa2", {}, folder, suffix))
    for alias in ("fa3", "fa4"):
        path_file = {f"oneflash_{alias}.pth": f"oneflash/_aliases/{alias}\n".encode()}
        print(build(alias, path_file, folder))


if __name__ == "__main__":
    main()
